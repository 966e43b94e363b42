"""What the specs of the algorithms on the one loop share: engines, devices and exploration."""

from __future__ import annotations

import abc
import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rollyard.config.conflicts import given_among
from rollyard.config.fields import ConflictError
from rollyard.config.spec import AlgorithmSpec
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Trainer
from rollyard.core.variables import RAY_NO_TELEMETRY, variables_set
from rollyard.nn.placement import COMPILED_ENGINE_LIMIT, is_faster_on_a_cpu
from rollyard.tasks.env.settings import ENV_SETTINGS
from rollyard.tasks.env.single.spec import EnvAlgorithmSpec

if TYPE_CHECKING:
    import torch

    from rollyard.config.schema import Experiment
    from rollyard.environment.batch.base import EnvBatch
    from rollyard.training.loop import Loop

# Up to this many continuous actions, an env is explored best by holding each for a while.
FEW_CONTROLS = 2
_WITHOUT_COSTS = "dataset", "reward_from", "options"
_GPU_IS_SLOWER = (
    "resources.gpus: with an MLP and minibatches this small, a GPU is probably several times "
    "slower than the compiled engine on one CPU core. Set resources.gpus to 0."
)


@dataclass(frozen=True, kw_only=True)
class LoopSpec(AlgorithmSpec):
    """`learner` names its class as module:Name, since that module imports torch."""

    learner: str

    @abc.abstractmethod
    def build_loop(self, experiment: Experiment, device: torch.device) -> Loop: ...

    def learner_class(self) -> Any:
        return pkgutil.resolve_name(self.learner)

    def build_trainer(self, experiment: Experiment, tune_storage: Any) -> Trainer:
        from rollyard.nn.devices import training_device

        # Learners in other processes have the GPUs, and this process then has none.
        has_gpu = bool(experiment.resources.gpus) and not experiment.resources.learners
        return self.build_loop(experiment, training_device(has_gpu))

    def needs_ray(self, experiment: Experiment) -> bool:
        return bool(experiment.resources.env_runners or experiment.resources.learners)


@dataclass(frozen=True, kw_only=True)
class LearnerSpec(LoopSpec, EnvAlgorithmSpec):
    """The spec of a `NetworkLearner`. Its params are `CollectorParams`."""

    uses: frozenset[str] = ENV_SETTINGS | {
        *("policy.hidden", "policy.activation", "policy.log_std_init", "policy.frames"),
        *("info_metrics", "curriculum", "resources.env_runners"),
    }
    takes_images: bool = True

    def build_loop(self, experiment: Experiment, device: torch.device) -> Loop:
        from rollyard.training.building import build_loop

        return build_loop(experiment, self.learner_class(), device)

    def check_on(self, experiment: Experiment, envs: EnvBatch) -> list[str]:
        params: Any = experiment.params
        if params.action_smoothness and not envs.decoder.num_continuous:
            raise InputError(
                "params.action_smoothness: this is for continuous actions, and the env has none. "
                "Leave it out."
            )
        usual_noise = type(params).model_fields["action_noise"].default
        if params.action_noise not in ("white", usual_noise) and not envs.decoder.num_continuous:
            raise InputError(
                "params.action_noise: this is for continuous actions, and the env has none. Leave "
                "it out, or try params.exploration."
            )
        return []


@dataclass(frozen=True, kw_only=True)
class SamplingSpec(LearnerSpec):
    """For `SamplingParams`, which add two engines and exploration bonuses."""

    def why_bounds_only_choose(self, experiment: Experiment) -> str | None:
        if given := given_among(experiment, _WITHOUT_COSTS):
            return f"it also learns from `{given[0]}`, which has no costs"
        return "hindsight replaces its rewards" if dict(experiment.params).get("her") else None

    def check_settings(self, experiment: Experiment) -> None:
        params: Any = experiment.params
        if params.action_smoothness and (reason := self.why_bounds_only_choose(experiment)):
            raise ConflictError(
                ["params.action_smoothness"], f"this run cannot pay that cost, since {reason}."
            )
        if params.exploration != "none" and experiment.resources.learners > 1:
            raise ConflictError(
                ["params.exploration", "resources.learners"],
                "what is new is judged in one place, so this needs a single learner.",
            )
        check_engine(experiment)

    def check_on(self, experiment: Experiment, envs: EnvBatch) -> list[str]:
        params: Any = experiment.params
        if envs.encoder.images and params.engine == "compiled":
            raise InputError(f"params.engine: {COMPILED_ENGINE_LIMIT}")
        notices = super().check_on(experiment, envs)
        rows = dict(params).get("minibatch_size", params.batch_size)
        if experiment.resources.gpus and is_faster_on_a_cpu(experiment.policy, envs.encoder, rows):
            notices.append(_GPU_IS_SLOWER)
        return notices


def starts_from_nothing(experiment: Experiment) -> bool:
    """Whether the run has only its own exploration to find the env's rewards with."""
    return not (experiment.init_from or experiment.dataset or experiment.reward_from)


def check_engine(experiment: Experiment) -> None:
    if dict(experiment.params)["engine"] != "compiled":
        return
    if experiment.resources.learners > 1:
        raise ConflictError(["params.engine", "resources.learners"], COMPILED_ENGINE_LIMIT)
    if experiment.resources.gpus:
        raise ConflictError(
            ["params.engine", "resources.gpus"],
            "the compiled engine runs on CPUs only. Set the engine to auto, or gpus to 0.",
        )
    if experiment.policy.needs_torch:
        other, *_ = given_among(
            experiment, ["policy.custom", "policy.memory", "policy.set_encoder"]
        )
        raise ConflictError(["params.engine", other], COMPILED_ENGINE_LIMIT)


def require_plain_module(experiment: Experiment) -> None:
    """For an algorithm that has to put its own layers on top of any `policy.custom`."""
    if (custom := experiment.policy.custom) is None:
        return
    with variables_set(RAY_NO_TELEMETRY):  # an RLModule imports Ray
        from rollyard.environment.loading.references import find_callable
        from rollyard.nn.custom import is_rl_module

        if is_rl_module(find_callable(custom, "policy.custom")):
            raise InputError(
                f"policy.custom: {experiment.algorithm} adds its own layers, so it takes a plain "
                "torch module and no RLModule. Give the part that reads the observation."
            )
