"""Finding the policy or the rule that a command names, and the task that it is to be scored on."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollyard.api import any_model
from rollyard.api.from_logs import experiment_on_logs, named_logs
from rollyard.api.stored_policy import StoredPolicy, stored_policy
from rollyard.config.agents import AgentSettings
from rollyard.config.changes import changed
from rollyard.config.layers import Layer, overlay
from rollyard.config.loading import resolve
from rollyard.config.places import anchored_reference, starting_from
from rollyard.config.schema import Experiment, MetaSettings
from rollyard.config.secrets import HIDDEN
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Task
from rollyard.core.policy import Policy
from rollyard.environment.spaces.marking import Marks
from rollyard.launch.trust import is_trusting, require_own_inputs
from rollyard.policy.logs import LogsPolicy
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.rules import Rule
from rollyard.policy.team import Team
from rollyard.storage.provenance import changed_on_disk, listed, provenance_of
from rollyard.storage.run_folder import RunFolder

Location = str | os.PathLike[str]
Env = Location | Callable[..., Any] | None

_SCORED_SETTINGS = (
    *("env_config", "max_episode_steps", "wrappers", "action_masks", "info_metrics", "seed"),
    *("objective", "evaluation", "resources", "runtime_env", "agents", "meta", "model", "reward"),
)
_SCORED_PARAMS = (
    *("temperature", "max_new_tokens", "stop_strings", "loss_on", "max_length", "too_long"),
    *("layouts", "micro_batch_tokens", "mixed_precision"),
)
# These say how a language model that no run has trained is scored.
_FOR_A_PLAIN_MODEL = "algorithm", "dataset", "chat_template", "chat_template_kwargs"


@contextlib.contextmanager
def opened(
    run: Location | Callable[..., Any], env: Env, overrides: Layer, trust_remote_code: bool
) -> Iterator[tuple[Policy | Rule, Task]]:
    """The policy or the rule and its task, in the task's folder."""
    player: Policy | Rule
    project = Path.cwd()
    if env is None and (on_logs := _on_logs(run, overrides, trust_remote_code)) is not None:
        yield on_logs
        return
    text_env = _text_env_for(run, env, trust_remote_code)
    if text_env is not None:
        env = None
    if env is not None:
        resolved = resolve("python:env" if callable(env) else env, overrides)
        trust_remote_code = trust_remote_code or is_trusting(resolved)
        experiment = resolved.experiment.model_copy(update={"trust_remote_code": trust_remote_code})
    has_data = "dataset" in overrides.values or overrides.locate(("evaluation", "dataset"))
    is_plain_model = any_model.is_plain_model(run, bool(experiment.model if env else has_data))
    allowed = (
        *_SCORED_SETTINGS,
        "params",
        "columns",
        "tools",
        *(_FOR_A_PLAIN_MODEL if is_plain_model else ()),
    )
    if others := [key for key in overrides.values if key not in allowed]:
        raise _has_no_part(others[0])
    if is_plain_model:
        if env is None:
            experiment = any_model.experiment_without_file(str(run), overrides)
            experiment = experiment.model_copy(update={"trust_remote_code": trust_remote_code})
        elif experiment.model is None:
            raise InputError(f"{run} is a language model, and --env names no experiment for one.")
        player, experiment = any_model.as_policy(str(run), experiment)
    elif callable(run) or _names_a_rule(os.fspath(run)):
        if env is None:
            raise InputError(
                "A rule has no env of its own. Name one, or an experiment, with --env, or logs "
                "with --dataset."
            )
        player = Rule(run if callable(run) else anchored_reference(os.fspath(run), project))
    else:
        with stored_policy(run, trust_remote_code) as stored:
            player = stored.read()
            if env is None:
                # An override of a drawn key fixes it for the score alone.
                is_drawn = stored.values.get("randomize")
                own = {
                    k: v for k, v in overrides.values.items() if k != "env_config" or not is_drawn
                }
                own |= {"env": text_env} if text_env else {}
                experiment, project = stored.settings(replace(overrides, values=own))
                if text_env:  # the run's own settings were for another env
                    experiment = _without_env_config(experiment)
                _say_what_has_changed(stored.run, project)
            elif experiment.model is not None:
                experiment = any_model.against_its_model(experiment)
            elif experiment.env is None:
                pass  # the experiment is one on logs
            elif isinstance(player, LogsPolicy):
                player = Rule(player.act)  # which reads the env's observation as a row
            elif isinstance(player, Team):
                experiment = _with_agents_of(stored, experiment)
            else:
                experiment = _observed_as_in_training(stored.values, experiment)
            if env is not None:
                experiment = _with_sets_of(player, experiment)
    for name in overrides.values.get("params", ()):
        if experiment.model is None or name not in _SCORED_PARAMS:
            raise _has_no_part("params" if experiment.model is None else f"params.{name}")
    if changes := overrides.values.get("env_config"):  # also where evaluation has its own
        scored = overlay(experiment.scored_env_config, changes)
        experiment = changed(experiment, {"evaluation.env_config": scored}, overrides.source)
    if not callable(env):
        require_secrets(experiment)
    with starting_from(project):
        if not trust_remote_code:
            require_own_inputs(experiment)
        yield player, experiment.task(env if callable(env) else None)


def _text_env_for(run: Any, env: Env, trust_remote_code: bool) -> str | None:
    """The reference to `env`, if that is no experiment and is for a run of a language model."""
    if env is None or callable(run) or _names_a_rule(os.fspath(run)):
        return None
    is_file = not callable(env) and os.path.isfile(env)  # noqa: PTH113
    if is_file or any_model.is_plain_model(run, True):
        return None
    with stored_policy(run, trust_remote_code) as stored:
        if stored.kind != "language":
            return None
    from rollyard.environment.loading.passed_objects import as_named

    return as_named(env, "env")[0] if callable(env) else os.fspath(env)


def _without_env_config(experiment: Experiment) -> Experiment:
    evaluation = experiment.evaluation.model_copy(update={"env_config": None})
    return experiment.model_copy(update={"env_config": {}, "evaluation": evaluation})


def _on_logs(
    run: Location | Callable[..., Any], overrides: Layer, trust_remote_code: bool
) -> tuple[Policy | Rule, Task] | None:
    """If the overrides name a dataset, and that is not one of a language model."""
    if not named_logs(overrides):
        return None
    if callable(run) or _names_a_rule(os.fspath(run)):
        rule = Rule(run if callable(run) else anchored_reference(os.fspath(run), Path.cwd()))
        return rule, experiment_on_logs(overrides).task()
    if any_model.is_plain_model(run, True):
        return None
    with stored_policy(run, trust_remote_code) as stored:
        if stored.kind == "language":
            return None
        return stored.read(), experiment_on_logs(overrides, stored).task()


def _has_no_part(key: str) -> InputError:
    return InputError(
        f"{key} has no part in playing a policy, so leave it out. These have: "
        f"{', '.join(_SCORED_SETTINGS)}, and for a language model the params "
        f"{', '.join(_SCORED_PARAMS)}."
    )


def _names_a_rule(text: str) -> bool:
    return ":" in text and ":/" not in text and not Path(text).exists()


def _observed_as_in_training(stored: dict[str, Any], experiment: Experiment) -> Experiment:
    """On another env a policy keeps the settings that shaped its observations."""
    kept: dict[str, Any] = {"keep_normalizers": True} if stored.get("keep_normalizers") else {}
    if stored.get("meta") is not None and experiment.meta is None:
        kept["meta"] = MetaSettings.model_validate(stored["meta"])
    if huge_bound := stored.get("policy", {}).get("huge_bound"):
        kept["policy"] = experiment.policy.model_copy(update={"huge_bound": huge_bound})
    return experiment.model_copy(update=kept)


def _with_sets_of(player: Policy | Rule, experiment: Experiment) -> Experiment:
    """On another env a policy reads the same fields as padded rows, and picks from the same."""
    for policy in player.policies.values() if isinstance(player, Team) else [player]:
        if isinstance(policy, SingleAgentPolicy) and policy._encoder.sets:
            marks = vars(Marks.found_in(policy.observation_space, policy.action_space))
            return experiment.model_copy(
                update={"policy": experiment.policy.model_copy(update=marks)}
            )
    return experiment


def _with_agents_of(stored: StoredPolicy, experiment: Experiment) -> Experiment:
    """On another env a team keeps its fixed agents and its sides, unless that env names its own."""
    if experiment.agents not in (None, AgentSettings()):
        return experiment
    agents = stored.agents().model_dump(include={"fixed", "sides"})
    return changed(experiment, {"agents": agents}, "--env")


def _say_what_has_changed(run: RunFolder, project: Path) -> None:
    if run.manifest_file.is_file() and (kept := provenance_of(run)) is not None:
        with starting_from(project):
            files = changed_on_disk({k: v for k, v in kept.digests.items() if k in kept.env_files})
        if files:
            print(
                f"Note: {listed(run, files)} changed after this policy was trained. It plays "
                "the env as that is now.",
                file=sys.stderr,
            )


def require_secrets(experiment: Experiment) -> None:
    configs = (
        experiment.env_config,
        experiment.scored_env_config,
        experiment.evaluation.all_scenarios,
    )
    if HIDDEN in repr((configs, experiment.wrappers, experiment.runtime_env)):
        raise InputError(
            "The env's settings hold a secret, which does not travel with a policy. Evaluate the "
            "run's own folder, or give an experiment file with --env."
        )
