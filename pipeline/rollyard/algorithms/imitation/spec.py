"""The defaults and capabilities of GAIL and AIRL."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.algorithms.imitation.params import AIRLParams, GAILParams
from rollyard.algorithms.on_policy.spec import PolicyGradientSpec
from rollyard.config.fields import ConflictError
from rollyard.config.params import GAMMAS
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.tasks.env.settings import ENV_SETTINGS

if TYPE_CHECKING:
    import torch

    from rollyard.environment.batch.base import EnvBatch
    from rollyard.training.loop import Loop

_SEARCH = {**GAMMAS, "gradient_penalty": (0.01, 0.05, 0.2), "discriminator_updates": (2, 4, 16)}


@dataclass(frozen=True, kw_only=True)
class ImitationSpec(PolicyGradientSpec):
    uses: frozenset[str] = ENV_SETTINGS | {
        *("dataset", "init_from", "info_metrics"),
        *("policy.hidden", "policy.activation", "policy.log_std_init"),
    }
    presets: Path | None = None
    defaults: dict[str, Any] = field(default_factory=lambda: {"steps": 300_000})
    live_params: tuple[str, ...] = (
        *PolicyGradientSpec.live_params,
        *("discriminator_lr", "discriminator_updates", "gradient_penalty"),
    )
    takes_images: bool = False
    learns_its_reward: bool = True

    @property
    def needs_dataset(self) -> bool:
        return True

    def build_loop(self, experiment: Experiment, device: "torch.device") -> "Loop":
        from rollyard.algorithms.imitation.loop import ImitationLoop

        return ImitationLoop(experiment, self.learner_class(), device)

    def check_settings(self, experiment: Experiment) -> None:
        if experiment.dataset is None:
            raise ConflictError(
                ["algorithm"],
                f"{self.name} learns from demonstrations. Name their folder with dataset=DIR; "
                "`rollyard record` writes one.",
            )
        super().check_settings(experiment)

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        from rollyard.data.reading import read_dataset_with_notices  # pyarrow is slow to import

        path, coders = str(experiment.dataset), (envs.encoder, envs.decoder)
        dataset, notices = read_dataset_with_notices(path, *coders, has_rewards=False)
        if not len(dataset.with_next()):
            raise InputError(
                f"dataset: {self.name} needs to know where steps lead, and every episode here is "
                "one step that is cut short. Add the next_obs columns."
            )
        return super().check_on(experiment, envs) + notices

    def settings_to_start_from(self, policy: Policy, experiment: Experiment) -> dict[str, Any]:
        settings = super().settings_to_start_from(policy, experiment)
        if settings["policy.frames"] > 1 or settings["policy.memory"] != "none":
            raise InputError(
                f"init_from: that policy has frames or a memory, and {self.name} has not."
            )
        return settings


SPECS = [
    ImitationSpec(name="gail", params=GAILParams, search=_SEARCH),
    ImitationSpec(name="airl", params=AIRLParams, search=_SEARCH),
]
