"""The learner of PPO, A2C, REINFORCE and TRPO."""

import math
from typing import Any, ClassVar

import numpy as np

from rollyard.algorithms.on_policy.compiled.actor import CompiledActor
from rollyard.algorithms.on_policy.compiled.with_sets import PoolingActor
from rollyard.algorithms.on_policy.engine import Coefficients
from rollyard.algorithms.on_policy.params import GradientParams, PPOParams
from rollyard.algorithms.on_policy.torch_engine import TorchActor
from rollyard.algorithms.on_policy.update import Updater
from rollyard.config.params import scheduled
from rollyard.config.registry import ALGORITHMS
from rollyard.config.schema import PolicySettings
from rollyard.core.policy import Policy
from rollyard.nn.actor_critic import AnyActorCritic
from rollyard.nn.building import build_network
from rollyard.nn.devices import ONE_LEARNER, Learners
from rollyard.nn.network import Network
from rollyard.nn.placement import choose_engine
from rollyard.nn.value_heads import SCALAR, ValueHead
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.starting import starting_tensors
from rollyard.sampling.collector import Actor
from rollyard.sampling.rollout import Rollout
from rollyard.sampling.sampler import Experience
from rollyard.training.learner import LearnerSettings, NetworkLearner, Spaces

Settings = LearnerSettings[GradientParams]
# A clone of a deterministic expert has almost no action noise, so PPO could not explore from it.
_LEAST_CLONED_LOG_STD = -2.0
# MLflow shows the groups in alphabetical order, and these names put the returns first.
_METRIC_NAMES = {
    "value_loss": "value/loss",
    "explained_variance": "value/explained_variance",
    "reward_scale": "value/reward_scale",
    "novelty": "train/novelty",
}


class OnPolicyLearner(NetworkLearner):
    """With several `learners`, this is one of them, and it gets a share of each batch."""

    value_head: ClassVar[ValueHead] = SCALAR

    def __init__(self, network: Any, settings: Settings, learners: Learners = ONE_LEARNER) -> None:
        super().__init__(network, settings)
        params = settings.params
        self.updater = Updater(
            network,
            params.as_ppo(),
            choose_engine(params.engine, network, learners.size),
            settings.seed,
            learners,
            "ppo" if isinstance(params, PPOParams) else settings.algorithm,
            settings.has_second_core,
            params.conjugate_gradient,
        )
        self.diagnostics: dict[str, float] = {}  # of the latest update

    @classmethod
    def new_network(cls, spaces: Spaces, settings: Settings) -> AnyActorCritic:
        normalized = settings.params.normalize_observations
        return build_network(*spaces, settings.policy, settings.seed, normalized, cls.value_head)

    @classmethod
    def new_actor(cls, network: Network, num_envs: int, settings: Settings) -> Actor:
        return actor_for(network, num_envs, choose_engine(settings.params.engine, network))

    def update(self, batch: list[Experience[Rollout]], env_steps: int) -> None:
        rollout = Rollout.side_by_side([part.steps for part in batch])
        self.learn_from(rollout, env_steps, batch[0].inputs_on_gpu)

    def learn_from(self, rollout: Rollout, env_steps: int, inputs_on_gpu: Any = None) -> None:
        coefficients = self.coefficients(env_steps)
        self.diagnostics = self.updater.update(rollout, coefficients, env_steps, inputs_on_gpu)

    def coefficients(self, env_steps: int) -> Coefficients:
        return coefficients_at(self.updater.params, self.settings.progress(env_steps))

    def metrics(self) -> dict[str, float]:
        return metrics_from(self.diagnostics)

    def facts(self) -> dict[str, str]:
        return self.updater.facts()

    def start_from(self, policy: Policy) -> dict[str, str]:
        assert isinstance(policy, SingleAgentPolicy)
        self.updater.start_from(tensors_to_start_from(policy, self.settings.policy))
        return {}

    def get_state(self) -> dict[str, Any]:
        return self.updater.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.updater.set_state(state)


def actor_for(network: Network, num_envs: int, engine: str) -> Actor:
    if engine == "torch":
        return TorchActor(network, num_envs)
    return (PoolingActor if network.encoder.sets else CompiledActor)(network, num_envs)


def tensors_to_start_from(
    policy: SingleAgentPolicy, settings: PolicySettings
) -> dict[str, np.ndarray]:
    tensors, spec = starting_tensors(policy, settings), ALGORITHMS.get(policy.algorithm)
    tensors.pop("log_std_weight", None)
    has_learned_its_noise = spec is not None and issubclass(spec.params, GradientParams)
    if not has_learned_its_noise:
        tensors["log_std"] = np.maximum(tensors["log_std"], _LEAST_CLONED_LOG_STD)
    return tensors


def coefficients_at(params: PPOParams, progress: float) -> Coefficients:
    return Coefficients(
        lr=scheduled(params.lr, params.lr_schedule, progress),
        clip=scheduled(params.clip, params.clip_schedule, progress),
        entropy_coef=scheduled(params.entropy_coef, params.entropy_schedule, progress),
        value_coef=params.value_coef,
        max_grad_norm=params.max_grad_norm or math.inf,
        target_kl=params.target_kl or math.inf,
    )


def metrics_from(diagnostics: dict[str, float]) -> dict[str, float]:
    """A diagnostic that has no value yet is left out."""
    named = {_METRIC_NAMES.get(key, f"update/{key}"): value for key, value in diagnostics.items()}
    return {name: float(value) for name, value in named.items() if math.isfinite(value)}
