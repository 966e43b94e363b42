"""The settings of an experiment on an env, and which of them cannot hold together."""

from collections.abc import Mapping
from typing import Any

from rollyard.config.agents import packaged_game
from rollyard.config.changes import UNSET, setting_of
from rollyard.config.conflicts import given_among
from rollyard.config.fields import ConflictError, MissingEnvError
from rollyard.config.layers import section_in
from rollyard.config.registry import names_for
from rollyard.config.schema import Experiment
from rollyard.config.secrets import secrets_in
from rollyard.config.spec import AlgorithmSpec, TaskKind

# An algorithm reads only those of these that its spec `uses`.
ENV_SETTINGS = frozenset(
    {"env", "env_config", "max_episode_steps", "wrappers", "action_masks", "objective"}
    | {"evaluation.baseline", "evaluation.scenarios", "evaluation.grid", "randomize"}
)
SET_SETTINGS = frozenset(f"policy.{key}" for key in ("picks", "sets", "set_encoder", "set_layers"))
POLICY_SETTINGS = SET_SETTINGS | frozenset(
    f"policy.{key}"
    for key in (
        *("hidden", "activation", "log_std_init", "frames", "memory", "memory_size"),
        *("memory_steps", "convolutions", "custom", "custom_config", "critic_only"),
    )
)
ONE_AGENT_SETTINGS = "reward_from", "meta", "options", "option_steps"
OPTIONAL_SETTINGS = (
    *sorted(ENV_SETTINGS | POLICY_SETTINGS),
    *("dataset", "init_from", "info_metrics", "curriculum"),
    *("resources.env_runners", "resources.learners", "resources.gpus"),
    *ONE_AGENT_SETTINGS,
)
# Gradients must reach back from one episode to the ones before.
_META_DEFAULTS = {"policy": {"memory": "gru"}, "params": {"sequence_steps": 128}}

# A cost often comes from a few bad episodes, which the usual numbers would miss.
_BOUNDS_DEFAULTS = {"evaluation": {"periodic_episodes": 30, "episodes": 300}}


class OneAgent(TaskKind):
    task_class = "rollyard.tasks.env.single.task:SingleAgentTask"
    settings = OPTIONAL_SETTINGS

    def defaults(self, asked: Mapping[str, Any], spec: AlgorithmSpec) -> dict[str, Any]:
        is_meta = asked.get("meta") is not None and "meta" in spec.uses
        objective = section_in(asked, ["objective"])
        has_bounds = objective.get("subject_to") and objective.get("teach") is not False
        return (_META_DEFAULTS if is_meta else {}) | (_BOUNDS_DEFAULTS if has_bounds else {})

    def check_choice(self, experiment: Experiment) -> None:
        if isinstance(experiment.dataset, list):
            raise ConflictError(
                ["dataset"], "a list is for a language model. Name a folder instead."
            )
        if experiment.env is None:
            raise MissingEnvError
        if experiment.randomize and self is not ONE_AGENT:
            raise ConflictError(["randomize"], "this is for an env with one agent. Leave it out.")
        if experiment.evaluation.opponent is not None and self is ONE_AGENT:
            raise ConflictError(
                ["evaluation.opponent"], "this is for an env with several agents. Leave it out."
            )

    def check_settings(self, experiment: Experiment) -> None:
        _require_parts_to_agree(experiment)
        _require_draws_to_count(experiment)
        _require_meta_and_options_to_fit(experiment)


class SeveralAgents(OneAgent):
    task_class = "rollyard.tasks.env.multi.task:MultiAgentTask"
    chosen_by = "agents"

    def implied_settings(self, asked: Mapping[str, Any], spec: AlgorithmSpec) -> dict[str, Any]:
        evaluation = asked.get("evaluation")
        has_opponent = isinstance(evaluation, dict) and evaluation.get("opponent")
        is_implied = packaged_game(str(asked.get("env"))) or has_opponent or spec.task is self
        is_chosen = asked.get("agents") is not None
        return {"agents": {}} if (is_implied or is_chosen) and asked.get("model") is None else {}

    def check_choice(self, experiment: Experiment) -> None:
        super().check_choice(experiment)
        if experiment.spec.task is not self:
            raise ConflictError(
                ["algorithm"],
                f"{experiment.algorithm} trains one agent, and this env has several. These take "
                f"several: {names_for(self)}.",
            )

    def why_unused(self, key: str, algorithm: str) -> str | None:
        text = f"with several agents, {algorithm} has no use for this. Leave it out."
        return text if key in self.settings else None


ONE_AGENT, SEVERAL_AGENTS = OneAgent(), SeveralAgents()


def _require_parts_to_agree(experiment: Experiment) -> None:
    if experiment.resources.env_copies == "one_at_a_time" and experiment.num_envs > 1:
        raise ConflictError(
            ["params.num_envs", "resources.env_copies"],
            "only one copy of the env can be open at a time. Set params.num_envs to 1.",
        )
    for key, one in (("env_runners", "runner"), ("learners", "learner")):
        if experiment.num_envs < (count := getattr(experiment.resources, key)):
            raise ConflictError(
                ["params.num_envs", f"resources.{key}"],
                f"{experiment.num_envs} envs cannot be shared among {count} "
                f"{key.replace('_', ' ')}. Give each {one} at least one.",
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
    if experiment.policy.critic_only and (
        given := given_among(experiment, ["policy.custom", "options", "meta", "reward_from"])
    ):
        raise ConflictError(
            ["policy.critic_only", given[0]],
            "the second reads the whole observation, so no field can be kept from the policy. "
            "Leave one of them out.",
        )
    if experiment.policy.custom_config and not experiment.policy.custom:
        raise ConflictError(["policy.custom_config"], "this is for a policy.custom; name one.")
    if secrets_in(experiment.policy.custom_config):
        raise ConflictError(
            ["policy.custom_config"],
            "this is saved with the policy, so it must hold no secret. Pass that through "
            "runtime_env.env_vars.",
        )


def _require_draws_to_count(experiment: Experiment) -> None:
    for key in experiment.randomize:
        if setting_of(experiment, f"env_config.{key}") is not UNSET:
            raise ConflictError(
                [f"randomize.{key}", f"env_config.{key}"],
                "a key is either drawn or fixed. To fix it for the score alone, move that value "
                "to a scenario.",
            )


def _require_meta_and_options_to_fit(experiment: Experiment) -> None:
    if experiment.meta is not None and experiment.policy.memory == "none":
        raise ConflictError(
            ["meta", "policy.memory"],
            "a policy adapts to its task by remembering. Use gru, lstm or transformer.",
        )
    if not experiment.options:
        if given_among(experiment, ["option_steps"]):
            raise ConflictError(["option_steps"], "this is for `options`. Name some.")
        return
    if len(experiment.options) < 2:
        raise ConflictError(["options"], "one option leaves nothing to choose. Name another.")
    others = "meta", "dataset", "init_from", "reward_from", "action_masks", "policy.custom"
    if given := given_among(experiment, others):
        raise ConflictError(
            ["options", given[0]],
            "a policy that chooses among options cannot use this. Leave it out.",
        )
