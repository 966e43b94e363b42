"""The params, defaults and capabilities of PPO, A2C and REINFORCE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.algorithms.ppo.params import (
    COMPILED_ENGINE_LIMIT,
    A2CParams,
    GradientParams,
    PPOParams,
    ReinforceParams,
)
from rollyard.config.fields import ConflictError
from rollyard.config.params import CLIPS, ENTROPY_COEFS, EPOCH_COUNTS, GAE_LAMBDAS, GAMMAS, Params
from rollyard.config.schema import OPTIONAL_SETTINGS, Experiment
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy, Trainer
from rollyard.tasks.single_agent.spec import EnvAlgorithmSpec, network_memory, rollout_memory

if TYPE_CHECKING:
    from rollyard.environment.batch.base import EnvBatch
    from rollyard.storage.journal import Event

_PRESETS = Path(__file__).with_name("presets.yaml")
_GPU_IS_SLOWER = (
    "resources.gpus: with an MLP and minibatches this small, a GPU is probably several times "
    "slower than the compiled engine on one CPU core. Set resources.gpus to 0."
)


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSpec(EnvAlgorithmSpec):
    uses: frozenset[str] = frozenset(OPTIONAL_SETTINGS) - {"dataset"}
    presets: Path | None = _PRESETS
    live_params: tuple[str, ...] = (
        *("lr", "clip", "entropy_coef", "value_coef", "gamma", "gae_lambda", "epochs"),
        *("minibatch_size", "max_grad_norm", "target_kl"),
    )
    takes_images: bool = True

    def needs_ray(self, experiment: Experiment) -> bool:
        return bool(experiment.resources.env_runners or experiment.resources.learners)

    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        if self.needs_ray(experiment):
            from rollyard.algorithms.ppo.rllib.algorithm import RLlibTrainer

            return RLlibTrainer(experiment, tune_storage)
        from rollyard.algorithms.ppo.trainer import PPOTrainer
        from rollyard.nn.devices import training_device

        return PPOTrainer(experiment, training_device(bool(experiment.resources.gpus)))

    def check_settings(self, experiment: Experiment) -> None:
        assert isinstance(experiment.params, GradientParams)
        if experiment.params.overlap_sampling and not experiment.resources.env_runners:
            raise ConflictError(
                ["params.overlap_sampling", "resources.env_runners"],
                "only env runners can sample during an update. Add some, or leave this out.",
            )
        if not _needs_compiled_engine(experiment):
            return
        if experiment.resources.learners > 1:
            raise ConflictError(["params.engine", "resources.learners"], COMPILED_ENGINE_LIMIT)
        if experiment.resources.gpus:
            raise ConflictError(
                ["params.engine", "resources.gpus"],
                "the compiled engine runs on CPUs only. Set the engine to auto, or gpus to 0.",
            )
        if experiment.policy.needs_torch:
            other = "policy.custom" if experiment.policy.custom else "policy.memory"
            raise ConflictError(["params.engine", other], COMPILED_ENGINE_LIMIT)

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        if envs.encoder.images and _needs_compiled_engine(experiment):
            raise InputError(f"params.engine: {COMPILED_ENGINE_LIMIT}")
        assert isinstance(experiment.params, GradientParams)
        has_cnn = envs.encoder.images and not experiment.policy.custom
        if experiment.params.mixed_precision and not has_cnn:
            raise InputError(
                "params.mixed_precision: this is for the built-in CNN, which needs uint8 images "
                "and no policy.custom. Leave it out."
            )
        if experiment.resources.gpus and _is_faster_on_a_cpu(experiment, envs):
            return [_GPU_IS_SLOWER]
        return []

    def memory_needs(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, int]:
        assert isinstance(experiment.params, GradientParams)
        rollout = rollout_memory(experiment, envs, experiment.params.batch_size)
        return network_memory(experiment, envs, networks=2) | rollout

    def default_search(self, params: Params) -> Mapping[str, Sequence[float]]:
        assert isinstance(params, GradientParams)
        return {**self.search, **params.rollout_lengths()}

    def settings_to_start_from(self, policy: Policy, experiment: Experiment) -> dict[str, Any]:
        from rollyard.algorithms.ppo.fine_tuning import settings_to_start_from

        return settings_to_start_from(policy, experiment.policy)

    def diagnose(self, events: list["Event"], experiment: Experiment) -> list[str]:
        from rollyard.algorithms.ppo.diagnosis import diagnose

        return diagnose(events, experiment.steps)


def _is_faster_on_a_cpu(experiment: Experiment, envs: "EnvBatch") -> bool:
    from rollyard.algorithms.ppo.engine import is_faster_on_a_cpu

    assert isinstance(experiment.params, GradientParams)
    minibatch_size = experiment.params.as_ppo().minibatch_size
    return is_faster_on_a_cpu(experiment.policy, envs.encoder, minibatch_size)


def _needs_compiled_engine(experiment: Experiment) -> bool:
    assert isinstance(experiment.params, GradientParams)
    return experiment.params.engine == "compiled"


SPECS = [
    PolicyGradientSpec(
        name="ppo",
        params=PPOParams,
        search={**GAE_LAMBDAS, **ENTROPY_COEFS, **CLIPS, **EPOCH_COUNTS, **GAMMAS},
    ),
    PolicyGradientSpec(
        name="a2c", params=A2CParams, search={**GAE_LAMBDAS, **ENTROPY_COEFS, **GAMMAS}
    ),
    PolicyGradientSpec(
        name="reinforce", params=ReinforceParams, search={**ENTROPY_COEFS, **GAMMAS}
    ),
]
