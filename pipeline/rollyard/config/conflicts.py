"""Settings that are each valid and cannot hold together, or that nothing would read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rollyard.config.fields import ConflictError, MissingEnvError
from rollyard.config.secrets import secrets_in
from rollyard.core.registry import (
    ALGORITHMS,
    algorithms_for_agents,
    algorithms_for_models,
    algorithms_using,
)

if TYPE_CHECKING:
    from rollyard.config.schema import Experiment

# An algorithm reads only those of these that its spec `uses`.
ENV_SETTINGS = frozenset(
    {"env", "env_config", "max_episode_steps", "wrappers", "action_masks", "objective"}
    | {"evaluation.baseline", "evaluation.scenarios"}
)
POLICY_SETTINGS = frozenset(
    f"policy.{key}"
    for key in (
        *("hidden", "activation", "log_std_init", "frames", "memory", "memory_size"),
        *("memory_steps", "convolutions", "custom", "custom_config"),
    )
)
MODEL_SETTINGS = frozenset(
    {"model", "model_revision", "reward", "evaluation.dataset"}
    | {"chat_template", "chat_template_kwargs", "tools"}
)
ONE_AGENT_SETTINGS = "reward_from", "meta", "options", "option_steps"
OPTIONAL_SETTINGS = (
    *sorted(ENV_SETTINGS | POLICY_SETTINGS),
    *("dataset", "init_from", "info_metrics", "curriculum"),
    *("resources.env_runners", "resources.learners", "resources.gpus"),
    *ONE_AGENT_SETTINGS,
)
_FOR_ENVS = (
    *OPTIONAL_SETTINGS,
    *("agents", "keep_normalizers", "evaluation.max_steps", "evaluation.env_config"),
    *("resources.env_copies", "resources.step_timeout"),
)


def check_conflicts(experiment: Experiment) -> None:
    _require_an_env_or_a_model(experiment)
    _require_use_for_each_setting(experiment)
    _require_parts_to_agree(experiment)
    _require_meta_and_options_to_fit(experiment)


def _require_an_env_or_a_model(experiment: Experiment) -> None:
    if experiment.model is not None and experiment.env is not None:
        raise ConflictError(["env", "model"], "an experiment has one of these, never both.")
    if experiment.model is not None and not experiment.spec.takes_model:
        raise ConflictError(
            ["algorithm", "model"],
            f"{experiment.algorithm} does not train a language model. These do: "
            f"{', '.join(algorithms_for_models())}.",
        )
    if experiment.model is None and experiment.spec.takes_model:
        raise ConflictError(
            ["algorithm"],
            f"{experiment.algorithm} trains a language model. In place of an env, add a line "
            "such as `model: HuggingFaceTB/SmolLM2-135M-Instruct`.",
        )
    if experiment.model is None and (given := _given_among(experiment, sorted(MODEL_SETTINGS))):
        raise ConflictError(
            given[:1], "this is for a language model. Name one as `model`, or leave this out."
        )
    if experiment.model is None and isinstance(experiment.dataset, list):
        raise ConflictError(["dataset"], "a list is for a language model. Name a folder instead.")


def _given_among(experiment: Experiment, keys: Iterable[str]) -> list[str]:
    """Those of the dotted keys that are not at their default."""
    given = []
    for key in keys:
        section, _, setting = key.rpartition(".")
        holder = getattr(experiment, section) if section else experiment
        if getattr(holder, setting) != type(holder).model_fields[setting].default:
            given.append(key)
    return given


def _require_use_for_each_setting(experiment: Experiment) -> None:
    """A setting that would have no effect is refused."""
    name, spec = experiment.algorithm, experiment.spec
    if experiment.env is None and "env" in spec.uses:
        raise MissingEnvError
    if spec.takes_model and (unused := set(_given_among(experiment, _FOR_ENVS)) - spec.uses):
        raise ConflictError([min(unused)], "a language model has no use for this. Leave it out.")
    if experiment.agents is not None and not spec.takes_agents:
        who = f"RLlib's {name}" if name in algorithms_for_agents() else name
        raise ConflictError(
            ["algorithm"],
            f"{who} trains one agent, and this env has several. These take several: "
            f"{', '.join(algorithms_for_agents())}.",
        )
    if experiment.evaluation.opponent is not None and not spec.takes_agents:
        raise ConflictError(
            ["evaluation.opponent"], "this is for an env with several agents. Leave it out."
        )
    if experiment.evaluation.actions == "sampled" and not spec.can_sample:
        raise ConflictError(
            ["algorithm", "evaluation.actions"],
            f"{name} learns no distribution to sample. Use auto.",
        )
    for key in _given_among(experiment, OPTIONAL_SETTINGS):
        if key not in spec.uses:
            if spec.takes_agents:
                raise ConflictError(
                    [key], f"with several agents, {name} has no use for this. Leave it out."
                )
            if key in ALGORITHMS[name].uses:
                raise ConflictError(
                    ["params.engine", key],
                    f"RLlib's {name} has no use for {key}. Leave it out, or set params.engine "
                    "to auto and leave params.rllib out.",
                )
            raise ConflictError(
                ["algorithm", key],
                f"{name} has no use for {key}. Leave it out, or choose from "
                f"{', '.join(algorithms_using(key))}.",
            )
    spec.check_settings(experiment)


def _require_parts_to_agree(experiment: Experiment) -> None:
    if experiment.resources.env_copies == "one_at_a_time" and experiment.num_envs > 1:
        raise ConflictError(
            ["params.num_envs", "resources.env_copies"],
            "only one copy of the env can be open at a time. Set params.num_envs to 1.",
        )
    if experiment.model is None and experiment.num_envs < experiment.resources.env_runners:
        raise ConflictError(
            ["params.num_envs", "resources.env_runners"],
            f"{experiment.num_envs} envs cannot be shared among "
            f"{experiment.resources.env_runners} env runners. Give each runner at least one.",
        )
    if experiment.model is None and experiment.num_envs < experiment.resources.learners:
        raise ConflictError(
            ["params.num_envs", "resources.learners"],
            f"{experiment.num_envs} envs cannot be shared among {experiment.resources.learners} "
            "learners. Give each learner at least one.",
        )
    if experiment.resources.learners > 1 and 0 < experiment.resources.gpus < 1:
        raise ConflictError(
            ["resources.gpus", "resources.learners"],
            "each of several learners needs a card of its own. Set gpus to 1 or 0.",
        )
    if any(stage.until_return is None for stage in experiment.curriculum[:-1]):
        raise ConflictError(
            ["curriculum"], "each stage but the last needs an until_return, or it never ends."
        )
    has_window = experiment.policy.memory_steps != type(experiment.policy)().memory_steps
    if has_window and experiment.policy.memory != "transformer":
        raise ConflictError(
            ["policy.memory_steps", "policy.memory"],
            "only a transformer attends to a number of steps. Leave the first out.",
        )
    if experiment.policy.custom_config and not experiment.policy.custom:
        raise ConflictError(["policy.custom_config"], "this is for a policy.custom; name one.")
    if secrets_in(experiment.policy.custom_config):
        raise ConflictError(
            ["policy.custom_config"],
            "this is saved with the policy, so it must hold no secret. Pass that through "
            "runtime_env.env_vars.",
        )
    if "://" in experiment.storage and not experiment.storage.startswith(("s3://", "gs://")):
        raise ConflictError(["storage"], "this must be a folder, or start with s3:// or gs://.")


def _require_meta_and_options_to_fit(experiment: Experiment) -> None:
    if experiment.meta is not None and experiment.policy.memory == "none":
        raise ConflictError(
            ["meta", "policy.memory"],
            "a policy adapts to its task by remembering. Use gru, lstm or transformer.",
        )
    if not experiment.options:
        if _given_among(experiment, ["option_steps"]):
            raise ConflictError(["option_steps"], "this is for `options`. Name some.")
        return
    if len(experiment.options) < 2:
        raise ConflictError(["options"], "one option leaves nothing to choose. Name another.")
    others = "meta", "dataset", "init_from", "reward_from", "action_masks", "policy.custom"
    if given := _given_among(experiment, others):
        raise ConflictError(
            ["options", given[0]],
            "a policy that chooses among options cannot use this. Leave it out.",
        )
