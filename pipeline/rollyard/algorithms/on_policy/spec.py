"""The params, defaults and capabilities of PPO, A2C, REINFORCE and TRPO."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.algorithms.on_policy.defaults import FOLLOW_THE_ENV, ppo_defaults
from rollyard.algorithms.on_policy.params import (
    A2CParams,
    GradientParams,
    PPOParams,
    ReinforceParams,
    TRPOParams,
)
from rollyard.config.fields import ConflictError
from rollyard.config.params import ENTROPY_COEFS, GAE_LAMBDAS, GAMMAS, Params
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.tasks.env.settings import OPTIONAL_SETTINGS
from rollyard.tasks.env.single.spec import network_memory, rollout_memory
from rollyard.training.spec import SamplingSpec, require_plain_module

if TYPE_CHECKING:
    import torch

    from rollyard.environment.batch.base import EnvBatch
    from rollyard.storage.journal import Event
    from rollyard.training.loop import Loop

_PRESETS = Path(__file__).with_name("presets.yaml")


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSpec(SamplingSpec):
    learner: str = "rollyard.algorithms.on_policy.learner:OnPolicyLearner"
    uses: frozenset[str] = frozenset(OPTIONAL_SETTINGS) - {"dataset"}
    presets: Path | None = _PRESETS
    live_params: tuple[str, ...] = (
        *("lr", "clip", "entropy_coef", "value_coef", "gamma", "gae_lambda", "epochs"),
        *("minibatch_size", "max_grad_norm", "target_kl", "exploration_coef"),
    )

    def build_loop(self, experiment: Experiment, device: "torch.device") -> "Loop":
        from rollyard.algorithms.on_policy.building import OnPolicyLoop

        return OnPolicyLoop(experiment, self.learner_class(), device)

    def check_settings(self, experiment: Experiment) -> None:
        assert isinstance(experiment.params, GradientParams)
        if experiment.params.overlap_sampling and not experiment.resources.env_runners:
            raise ConflictError(
                ["params.overlap_sampling", "resources.env_runners"],
                "only env runners can sample during an update. Add some, or leave this out.",
            )
        if experiment.reward_from is not None and experiment.resources.learners:
            raise ConflictError(
                ["reward_from", "resources.learners"],
                "a recovered reward is computed in the trial's process, which several learners "
                "bypass. Leave the learners out.",
            )
        super().check_settings(experiment)

    def defaults_on(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, Any]:
        return ppo_defaults(experiment, envs)

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        assert isinstance(experiment.params, GradientParams)
        has_cnn = envs.encoder.images and not experiment.policy.custom
        if experiment.params.mixed_precision and not has_cnn:
            raise InputError(
                "params.mixed_precision: this is for the built-in CNN, which needs uint8 images "
                "and no policy.custom. Leave it out."
            )
        return super().check_on(experiment, envs)

    def memory_needs(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, int]:
        assert isinstance(experiment.params, GradientParams)
        rollout = rollout_memory(experiment, envs, experiment.params.batch_size)
        if (policy := experiment.policy).memory == "transformer":  # a row holds two layers' floats
            rows = min(experiment.params.batch_size, experiment.steps)
            rollout["policy.memory_steps"] = rows * 2 * 4 * policy.memory_steps * policy.memory_size
        return network_memory(experiment, envs, networks=2) | rollout

    def default_search(self, params: Params) -> Mapping[str, Sequence[float]]:
        assert isinstance(params, GradientParams)
        return {**self.search, **params.rollout_lengths()}

    def settings_to_start_from(self, policy: Policy, experiment: Experiment) -> dict[str, Any]:
        from rollyard.policy.starting import settings_to_start_from

        return settings_to_start_from(policy, experiment.policy, heads=["distribution"])

    def diagnose(self, events: list["Event"], experiment: Experiment) -> list[str]:
        from rollyard.algorithms.on_policy.diagnosis import diagnose

        starved = experiment.params.about_budget(experiment.steps)
        return starved or diagnose(events, experiment.steps)


@dataclass(frozen=True, kw_only=True)
class TrustRegionSpec(PolicyGradientSpec):
    uses: frozenset[str] = PolicyGradientSpec.uses - {"resources.learners"}

    def check_settings(self, experiment: Experiment) -> None:
        if dict(experiment.params)["mixed_precision"]:
            raise ConflictError(
                ["algorithm", "params.mixed_precision"],
                "bfloat16 is too coarse for a natural gradient. Leave this out.",
            )
        super().check_settings(experiment)

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        require_plain_module(experiment)
        return super().check_on(experiment, envs)


SPECS = [
    PolicyGradientSpec(
        name="ppo",
        params=PPOParams,
        follow_the_env=FOLLOW_THE_ENV,
        search={**GAE_LAMBDAS, **ENTROPY_COEFS, **GAMMAS},
    ),
    PolicyGradientSpec(
        name="a2c", params=A2CParams, search={**GAE_LAMBDAS, **ENTROPY_COEFS, **GAMMAS}
    ),
    PolicyGradientSpec(
        name="reinforce", params=ReinforceParams, search={**ENTROPY_COEFS, **GAMMAS}
    ),
    TrustRegionSpec(
        name="trpo",
        params=TRPOParams,
        search={**GAE_LAMBDAS, **GAMMAS, "target_kl": (0.003, 0.01, 0.03)},
    ),
]
