"""The defaults and capabilities of the offline algorithms, with an env and without one."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rollyard.algorithms.offline import params as models
from rollyard.config.fields import ConflictError
from rollyard.config.params import GAMMAS
from rollyard.config.schema import Experiment
from rollyard.config.spec import AlgorithmSpec
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Trainer
from rollyard.core.policy import Policy
from rollyard.tasks.env.settings import ENV_SETTINGS
from rollyard.tasks.env.single.spec import EnvAlgorithmSpec, network_memory, refusals_to_squash
from rollyard.tasks.logs.defaults import defaults_from
from rollyard.tasks.logs.settings import LOGS, LOGS_SETTINGS
from rollyard.training.spec import check_engine

if TYPE_CHECKING:
    from rollyard.environment.batch.base import EnvBatch

_FOLLOW_THE_LOGS = "steps", "params.weight_decay"
_USES = frozenset(
    {"dataset", "init_from", "resources.gpus"}
    | {"policy.hidden", "policy.activation", "policy.log_std_init"}
)


@dataclass(frozen=True, kw_only=True)
class OfflineSpec(AlgorithmSpec):
    live_params: tuple[str, ...] = (
        *("lr", "gamma", "minibatch_size", "max_grad_norm", "weight_decay"),
        *("tau", "beta", "expectile", "conservatism"),
    )
    follow_the_env: tuple[str, ...] = (*_FOLLOW_THE_LOGS, "params.beta")

    return_label = "the dataset's return"

    def check_settings(self, experiment: Experiment) -> None:
        check_engine(experiment)

    def settings_to_start_from(self, policy: Policy, experiment: Experiment) -> dict[str, Any]:
        from rollyard.policy.logs import LogsPolicy
        from rollyard.policy.policy import require_single_agent
        from rollyard.policy.starting import settings_to_start_from

        if isinstance(policy, LogsPolicy) and self.task is LOGS:
            policy = policy._inner
        settings = settings_to_start_from(policy, experiment.policy, ["distribution", "squashed"])
        policy = require_single_agent(policy, "init_from")
        if policy.has_memory or policy._network.describe()["kind"] != "mlp":
            raise InputError(
                f"init_from: {self.name} trains a plain MLP, with no frames, memory, images or "
                "custom network. Leave this out."
            )
        return settings | {"params.squash_actions": policy._network.head == "squashed"}


@dataclass(frozen=True, kw_only=True)
class WithEnvSpec(OfflineSpec, EnvAlgorithmSpec):
    """The env gives the spaces and the score."""

    uses: frozenset[str] = ENV_SETTINGS | _USES
    collects_experience: bool = False

    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        from rollyard.algorithms.offline.loop import OfflineLoop
        from rollyard.data.reading import read_dataset
        from rollyard.environment.source import EnvSource
        from rollyard.nn.devices import training_device

        with contextlib.closing(EnvSource.of(experiment).plain_batch(1)) as envs:
            envs.reset([0])
            is_masked = envs.mask_source is not None
        dataset = read_dataset(str(experiment.dataset), envs.encoder, envs.decoder)
        spaces, has_gpu = (envs.encoder.space, envs.decoder.space), bool(experiment.resources.gpus)
        return OfflineLoop(experiment, spaces, dataset, is_masked, training_device(has_gpu))

    def check_settings(self, experiment: Experiment) -> None:
        if experiment.dataset is None:
            raise ConflictError(
                ["algorithm"],
                f"{self.name} learns from logged episodes. Name their folder with dataset=DIR; "
                "`rollyard record` writes one.",
            )
        super().check_settings(experiment)

    def defaults_on(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, Any]:
        from rollyard.data.reading import read_dataset  # pyarrow is slow to import

        steps = read_dataset(str(experiment.dataset), envs.encoder, envs.decoder)
        return defaults_from(steps, envs.decoder.num_continuous > 0, experiment)

    def check_on(self, experiment: Experiment, envs: "EnvBatch") -> list[str]:
        # pyarrow is slow to import
        from rollyard.data.reading import check_masks, read_dataset_with_notices

        path = str(experiment.dataset)
        dataset, notices = read_dataset_with_notices(path, envs.encoder, envs.decoder)
        if isinstance(experiment.params, models.QParams) and not len(dataset.with_next()):
            raise InputError(
                f"dataset: {self.name} needs to know where steps lead, and every episode here is "
                "one step that is cut short. Add the next_obs columns."
            )
        if dict(experiment.params)["squash_actions"]:
            notices += refusals_to_squash(self.name, envs.decoder)
        return notices + check_masks(dataset, envs.mask_source is not None, experiment.action_masks)

    def memory_needs(self, experiment: Experiment, envs: "EnvBatch") -> dict[str, int]:
        return network_memory(
            experiment, envs, 3 if isinstance(experiment.params, models.QParams) else 1
        )


@dataclass(frozen=True, kw_only=True)
class OnLogsSpec(OfflineSpec):
    uses: frozenset[str] = LOGS_SETTINGS | _USES
    measure: str = "an estimate from logs"

    task = LOGS

    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        from rollyard.algorithms.offline.on_logs import LogsTrainer
        from rollyard.nn.devices import training_device

        return LogsTrainer(experiment, training_device(bool(experiment.resources.gpus)))


_DECAYS = {"weight_decay": (0.03, 0.3, 1.0)}
_OF_CRITICS = {**GAMMAS, **_DECAYS, "beta": (3.0, 10.0, 30.0)}
_RELU = {"policy": {"activation": "relu"}}
_ALGORITHMS: list[dict[str, Any]] = [
    {
        "name": "bc",
        "params": models.BCParams,
        "follow_the_env": _FOLLOW_THE_LOGS,
        "search": {**_DECAYS, "minibatch_size": (64, 256, 1024)},
    },
    {"name": "marwil", "params": models.MarwilParams, "search": _OF_CRITICS},
    {
        "name": "cql",
        "params": models.CQLParams,
        "defaults": _RELU,
        "search": {**_OF_CRITICS, "conservatism": (0.005, 0.02, 0.1, 1.0)},
    },
    {
        "name": "iql",
        "params": models.IQLParams,
        "defaults": _RELU,
        "search": {**_OF_CRITICS, "expectile": (0.7, 0.85, 0.95)},
    },
]
SPECS = [kind(**each) for kind in (WithEnvSpec, OnLogsSpec) for each in _ALGORITHMS]
