"""The learner of every off-policy algorithm: store a short rollout, and learn from the buffer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import numpy as np

from rollyard.algorithms.off_policy.acting import CompiledExplorer, TorchExplorer
from rollyard.algorithms.off_policy.hindsight import Hindsight
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.params import DQNParams, ReplayParams
from rollyard.algorithms.off_policy.update import OffPolicyUpdater
from rollyard.config.params import scheduled
from rollyard.core.policy import Policy
from rollyard.environment.batch.base import close_env
from rollyard.environment.goals import GoalRewards
from rollyard.nn.building import build_as
from rollyard.nn.placement import choose_engine
from rollyard.nn.value_heads import SCALAR, ValueHead
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.starting import starting_tensors
from rollyard.sampling.rollout import Rollout
from rollyard.sampling.sampler import Experience
from rollyard.training.learner import LearnerSettings, NetworkLearner, Spaces

Settings = LearnerSettings[ReplayParams]
_SQUASHED_START = (
    "init_from: that policy's means now pass through a tanh, which shrinks the large ones. So this "
    "run starts from other actions, and may score less than it did."
)


class OffPolicyLearner(NetworkLearner):
    value_head: ClassVar[ValueHead] = SCALAR  # of the critics of DDPG, TD3 and SAC

    def __init__(self, network: Any, settings: Settings) -> None:
        super().__init__(network, settings)
        target: Any = self.fresh_network().move_to(network.weights.device)
        self.updater = OffPolicyUpdater(
            network, target, settings.params, settings.seed, len(settings.bounds)
        )
        self._lr, self._env_steps, self._closing = settings.params.lr, 0, contextlib.ExitStack()

    @classmethod
    def new_network(cls, spaces: Spaces, settings: Settings) -> ReplayNetwork:
        kind, normalized = (
            network_kind(settings, cls.value_head),
            settings.params.normalize_observations,
        )
        return build_as(kind, *spaces, settings.policy, settings.seed, normalized)

    @classmethod
    def new_actor(
        cls, network: ReplayNetwork, num_envs: int, settings: LearnerSettings[Any]
    ) -> TorchExplorer:
        is_compiled = choose_engine(settings.params.engine, network) == "compiled"
        kind = CompiledExplorer if is_compiled else TorchExplorer
        return kind(network, num_envs, functools.partial(epsilon_at, settings))

    def use_hindsight(self, env: Any, make_env: Callable[[], Any]) -> None:
        """The new rewards come from `env` if that is a plain one, and otherwise from a new copy."""
        if not isinstance(env, gymnasium.Env):
            self._closing.callback(close_env, env := make_env())
        limit = self.settings.params.reward_limit
        self.updater.hindsight = Hindsight(GoalRewards(env, self.network.encoder), limit)

    def update(self, batch: list[Experience[Rollout]], env_steps: int) -> None:
        updater, settings, params = self.updater, self.settings, self.settings.params
        lacks_logs = updater.logs is None if params.logged_share else not updater.totals.stored
        if settings.dataset is not None and lacks_logs:
            self._store_dataset(settings.dataset, any(part.is_masked for part in batch))
        self._env_steps = env_steps
        for part in batch:
            updater.store(part.steps, part.envs.start, part.infos, part.costs)
            self._env_steps += part.env_steps
        progress = settings.progress(env_steps)
        self._lr = scheduled(params.lr, params.lr_schedule, progress)
        updater.update(env_steps, self._env_steps, self._lr, progress)

    def store_logged_steps(self, is_masked: bool = False, **columns: np.ndarray) -> None:
        """Fill the buffer from the columns of an `OfflineDataset`."""
        for env, rollout in enumerate(self._rollouts_of(is_masked, columns)):
            self.updater.store(rollout, env)

    def metrics(self) -> dict[str, float]:
        metrics = self.updater.metrics() | {"update/lr": self._lr}
        if isinstance(self.settings.params, DQNParams):
            metrics["update/epsilon"] = epsilon_at(self.settings, self._env_steps)
        return metrics

    def facts(self) -> dict[str, str]:
        return self.updater.facts()

    def start_from(self, policy: Policy) -> dict[str, str]:
        assert isinstance(policy, SingleAgentPolicy)
        self.updater.start_from(starting_tensors(policy, self.settings.policy))
        is_newly_squashed = self.network.head == "squashed" and policy._network.head != "squashed"
        return {"init_from": _SQUASHED_START} if is_newly_squashed else {}

    def get_state(self) -> dict[str, Any]:
        return self.updater.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.updater.set_state(state)

    def close(self) -> None:
        self._closing.close()

    def _store_dataset(self, path: str, is_masked: bool) -> None:
        from rollyard.data.reading import read_dataset  # pyarrow is slow to import

        dataset = read_dataset(path, self.network.encoder, self.network.decoder)
        if self.settings.params.logged_share:
            self.updater.keep_logs(self._rollouts_of(is_masked, vars(dataset)))
        else:
            self.store_logged_steps(is_masked, **vars(dataset))

    def _rollouts_of(self, is_masked: bool, columns: dict[str, np.ndarray]) -> list[Rollout]:
        from rollyard.algorithms.off_policy.logged_steps import rollouts_of
        from rollyard.data.dataset import OfflineDataset

        shape = self.network.decoder.num_options, self.network.settings.frames
        return list(rollouts_of(OfflineDataset(**columns), self.settings.params, *shape, is_masked))


def network_kind(
    settings: LearnerSettings[Any], value_head: ValueHead = SCALAR
) -> Callable[..., ReplayNetwork]:
    """For `build_as`."""

    def network(encoder: Any, decoder: Any, *rest: Any) -> ReplayNetwork:
        variant = settings.params.variant(decoder)
        return ReplayNetwork(encoder, decoder, *rest, variant=variant, value_head=value_head)

    return network


def epsilon_at(settings: LearnerSettings[Any], env_steps: int) -> float:
    starts = settings.has_initial_policy, settings.dataset is not None
    epsilon: float = settings.params.epsilon_at(env_steps, settings.budget, *starts)
    return epsilon
