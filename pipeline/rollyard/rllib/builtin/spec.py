"""The defaults and capabilities of RLlib's algorithms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.config.fields import ConflictError
from rollyard.config.params import (
    CLIPS,
    ENTROPY_COEFS,
    EPOCH_COUNTS,
    GAE_LAMBDAS,
    GAMMAS,
    Params,
    RolloutParams,
)
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Trainer
from rollyard.core.variables import RAY_NO_TELEMETRY, variables_set
from rollyard.rllib.builtin import params as models
from rollyard.tasks.env.settings import ENV_SETTINGS
from rollyard.tasks.env.single.spec import (
    CONTINUOUS,
    ONE_CHOICE,
    EnvAlgorithmSpec,
    network_memory,
    observation_bytes,
    rollout_memory,
)

if TYPE_CHECKING:
    from rollyard.environment.batch.base import EnvBatch

_MLP = frozenset({"policy.hidden", "policy.activation"})
_ONLINE = ENV_SETTINGS | {"info_metrics", "curriculum", "resources.env_runners", "resources.gpus"}

_PRESETS = Path(__file__).with_name("presets.yaml")


@dataclass(frozen=True, kw_only=True)
class RllibSpec(EnvAlgorithmSpec):
    uses: frozenset[str] = _ONLINE | _MLP
    presets: Path | None = _PRESETS
    live_params: tuple[str, ...] = (
        *("lr", "clip", "entropy_coef", "value_coef", "gamma", "gae_lambda", "epochs"),
        *("minibatch_size", "max_grad_norm"),
    )

    def needs_ray(self, experiment: Experiment) -> bool:
        return True

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        assert isinstance(experiment.params, models.RllibParams)
        if experiment.params.rllib:  # only then is RLlib worth importing
            with variables_set(RAY_NO_TELEMETRY):
                from rollyard.rllib.builtin.configs import build_config
                from rollyard.rllib.builtin.hooks import require_exportable

                config = build_config(experiment, envs.decoder)
                if "env_to_module_connector" in experiment.params.rllib:
                    require_exportable(config, envs)
        return []

    def memory_needs(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, int]:
        params, needs = experiment.params, network_memory(experiment, envs, networks=2)
        if isinstance(params, RolloutParams):
            needs |= rollout_memory(experiment, envs, params.batch_size)
        return needs

    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        from rollyard.rllib.builtin.online import RllibOnlineTrainer

        return RllibOnlineTrainer(experiment, tune_storage)

    def check_settings(self, experiment: Experiment) -> None:
        if not experiment.policy.hidden:
            raise ConflictError(
                ["algorithm", "policy.hidden"], f"{self.name} needs a hidden layer, as in [64]."
            )
        if experiment.num_envs % max(experiment.resources.env_runners, 1):
            raise ConflictError(
                ["params.num_envs", "resources.env_runners"],
                f"{self.name} gives each env runner as many envs. Make the first a multiple of the "
                "second.",
            )

    def default_search(self, params: Params) -> Mapping[str, Sequence[float]]:
        if isinstance(params, models.ImpalaParams):  # the on-policy ones
            return {**self.search, **params.rollout_lengths()}
        return self.search

    def why_it_cannot_learn(self, experiment: Experiment, envs: "EnvBatch") -> str | None:
        from rollyard.rllib.builtin.flat_envs import can_wait

        if reason := super().why_it_cannot_learn(experiment, envs):
            return reason
        if envs.mask_source is not None:
            return f"cannot keep to the env's {envs.mask_source}; action_masks=false ignores it"
        if not can_wait(envs):
            return "takes a vector env only if its autoreset mode is NEXT_STEP"
        return None


@dataclass(frozen=True, kw_only=True)
class DreamerSpec(RllibSpec):
    takes_images: bool = True

    def why_it_cannot_learn(self, experiment: Experiment, envs: "EnvBatch") -> str | None:
        from rollyard.environment.spaces.pictures import is_one_picture

        if envs.encoder.images and not is_one_picture(envs.encoder):
            return "takes one grey or RGB image with nothing beside it, or no image"
        return super().why_it_cannot_learn(experiment, envs)

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        if envs.encoder.images and "env_to_module_connector" in dict(experiment.params)["rllib"]:
            raise InputError(
                "params.rllib.env_to_module_connector: this takes no images. Use `wrappers`."
            )
        return super().check_on(experiment, envs)

    def memory_needs(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, int]:
        from rollyard.environment.spaces.pictures import CHANNELS, SIDE

        rows = min(dict(experiment.params)["buffer_size"], experiment.steps)
        row = 4 * SIDE * SIDE * CHANNELS if envs.encoder.images else observation_bytes(envs)
        return super().memory_needs(experiment, envs) | {"params.buffer_size": rows * row}


SPECS = [
    RllibSpec(
        name="rllib_ppo",
        params=models.RllibPPOParams,
        defaults={"steps": 200_000},
        search={**GAE_LAMBDAS, **ENTROPY_COEFS, **CLIPS, **EPOCH_COUNTS, **GAMMAS},
    ),
    RllibSpec(
        name="appo",
        params=models.AppoParams,
        defaults={"steps": 400_000},
        search={**ENTROPY_COEFS, **CLIPS, **GAMMAS},
    ),
    RllibSpec(
        name="impala",
        params=models.ImpalaParams,
        defaults={"steps": 400_000},
        search={**ENTROPY_COEFS, **GAMMAS},
    ),
    DreamerSpec(
        name="dreamerv3",
        params=models.DreamerParams,
        uses=_ONLINE,
        defaults={"steps": 10_000},
        search={"training_ratio": (16, 32, 128), "entropy_coef": (3e-4, 3e-3)},
        actions=(ONE_CHOICE, CONTINUOUS),
    ),
]
