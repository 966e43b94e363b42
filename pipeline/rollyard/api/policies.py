"""`rollyard.load_policy`, `evaluate`, `record` and `make_env`."""

import contextlib
import numbers
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.api import any_model
from rollyard.api.arguments import settings_layer
from rollyard.api.from_logs import experiment_on_logs, named_logs
from rollyard.api.stored_policy import StoredPolicy, stored_policy
from rollyard.config.agents import AgentSettings
from rollyard.config.changes import changed
from rollyard.config.layers import Layer, keyword_layer, overlay
from rollyard.config.loading import resolve
from rollyard.config.places import anchored_reference, is_address, starting_from
from rollyard.config.schema import Experiment, MetaSettings
from rollyard.config.secrets import HIDDEN, known_secrets, scrub
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Task
from rollyard.core.policy import Policy
from rollyard.core.scores import judged_by
from rollyard.core.variables import expanded, variables_set
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.marking import Marks
from rollyard.launch.trust import is_trusting, require_own_inputs
from rollyard.policy.loading import is_compact
from rollyard.policy.logs import LogsPolicy
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.rules import Rule
from rollyard.policy.team import Team
from rollyard.storage.provenance import changed_on_disk, listed, provenance_of
from rollyard.storage.run_folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.api.scores import Score
    from rollyard.tasks.env.recording import Recording
    from rollyard.tasks.env.task import EnvTask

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


def load_policy(run: Location, *, trust_remote_code: bool = False) -> Any:
    """The policy of a run's folder, a policy folder, or an MLflow `runs:/` or `models:/` address.

    A folder may be in an object store: `s3://...` or `gs://...`.

    Torch is imported only for a language model, a CNN, memory or a custom network. MLflow is
    imported only for an address, and Ray only by a custom RLModule. `trust_remote_code` is needed
    for code that no run of yours has stored, and for any that comes with a language model.
    """
    with stored_policy(run, trust_remote_code) as stored:
        policy: Any = stored.read()
        if policy.kind != "language":
            return policy
        own = stored.run
        if not (is_compact(stored.folder) and own.manifest_file.is_file()):
            return policy.opened(trust_remote_code)
        with starting_from(own.project):  # its starting model may have moved along with it
            trusting = {"trust_remote_code": trust_remote_code}
            policy = own.experiment().model_copy(update=trusting).task().adopt(policy)
            return policy.opened()


def broken_bounds(run: Location) -> list[str]:
    """A sentence, if the run's own score says that its policy breaks a constraint."""
    with stored_policy(run, False) as stored:
        if not (folder := stored.run).manifest_file.is_file():
            return []
        names = (folder.end() or {}).get("result", {}).get("runs")
        scores = [each.score() for each in (map(folder.trial, names) if names else [folder])]
    # Of several runs, one that keeps the bounds would have been exported.
    broken = ["; ".join(judged_by(score).broken) for score in scores if score]
    return [f"This policy breaks a constraint: {min(broken)}."] if broken and all(broken) else []


def evaluate(
    run: Location | Callable[..., Any],
    *,
    episodes: int | None = None,
    seed: int | None = None,
    video: Location | None = None,
    env: Env = None,
    sample: bool | None = None,
    opponent: Env = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> "Score":
    """Score a policy on the plain env, beside a random policy on the same seeds.

    Args:
        run: as for `load_policy`. With `env` it may also be a rule, or its `file.py:name`.
            It may be any language model, given `env` or `evaluation.dataset`.
        episodes, seed: by default the run's own, which repeats the score that it reported.
        video: an .mp4, .webm or .gif file to record the first episode in.
        env: an experiment file, or an env's name, class or factory, in place of the run's own.
        sample: whether actions are sampled or the most likely ones; by default as in the run.
        opponent: where agents compete, who plays the other sides: "random", a rule or a run.
        trust_remote_code: whether code may run that no run of yours has stored.
        settings: changes to what is scored, such as `env_config={"wind": 3}`. With
            `dataset=FILE`, the score of any policy or rule is estimated from those logs.
    """
    from rollyard.api.scores import public_score  # a policy loads without SciPy

    file = None if video is None else Path(video).absolute()
    given = {"evaluation.episodes": episodes, "seed": seed, "evaluation.opponent": opponent}
    given = _if_given(given) | settings
    with opened(run, env, settings_layer(given), trust_remote_code) as (player, task):
        if isinstance(player, Policy):
            return public_score(task.score_stored(player.with_sampling(sample), file))
        if video is not None or sample is not None:
            raise InputError("video and sample are for a policy. Leave them out for a rule.")
        return public_score(_for_a_rule(task).score_rule(player))


def trajectories(
    run: Location | Callable[..., Any],
    *,
    episodes: int = 10,
    seed: int | None = None,
    env: Env = None,
    sample: bool | None = None,
    opponent: Env = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> "pd.DataFrame":
    """A row for each step, with the observation, the action, the reward and `info`.

    The arguments are those of `evaluate`, and the episodes have the seeds of its first ones.
    """
    _require_count(episodes)
    given = _if_given({"seed": seed, "evaluation.opponent": opponent}) | settings
    with opened(run, env, settings_layer(given), trust_remote_code) as (player, task):
        if isinstance(player, Policy):
            player = player.with_sampling(sample)
        steps = _in_an_env(task).steps_of(player, int(episodes))
    secrets = known_secrets(task.experiment.model_dump())
    for name in steps.select_dtypes(["object", "string"]):  # what `info` had as text
        texts = {each for each in steps[name] if isinstance(each, str)}
        if hidden := {text: safe for text in texts if (safe := scrub(text, secrets)) != text}:
            steps[name] = steps[name].replace(hidden)
    return steps


def record(
    run: Location,
    *,
    output: Location,
    episodes: int = 100,
    sample: bool | None = None,
    seed: int | None = None,
    env: Env = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> "Recording":
    """Write a policy's episodes into the folder `output`, as a `dataset` for offline learning.

    Args:
        run, seed, env, sample, trust_remote_code, settings: as for `evaluate`, whose episodes
            these are not.
    """
    _require_count(episodes)
    if is_address(output):
        raise InputError(f"output: {output} is an address. Name a folder, and copy that.")
    folder = Path(output).expanduser().absolute()
    overrides = settings_layer(_if_given({"seed": seed}) | settings)
    if overrides.locate(("evaluation", "episodes")):
        raise InputError("evaluation.episodes is for a score. Say how many with --episodes.")
    with opened(run, env, overrides, trust_remote_code) as (player, task):
        if not isinstance(player, Policy):
            raise InputError(
                "record takes a run. For a rule's steps, use `rollyard evaluate --steps`."
            )
        recorder: Any = task if task.experiment.model else _in_an_env(task)
        return recorder.record(player, int(episodes), folder, sample)


def make_env(run: Location, *, trust_remote_code: bool = False, **env_config: Any) -> Any:
    """The env that a policy was trained on, in its wrappers. Keywords add to its `env_config`."""
    with stored_policy(run, trust_remote_code) as stored:
        experiment, project = stored.settings(keyword_layer({}))
    _require_secrets(experiment)
    with starting_from(project), variables_set(expanded(experiment.runtime_env.env_vars)):
        if experiment.model is not None and experiment.env is not None:
            from rollyard.tasks.language.agents.envs import TextEnv, factory_of

            return TextEnv(factory_of(experiment.env), experiment.env_config | env_config).inner
        source = (EnvSource if experiment.agents is None else GameSource).of(experiment)
        return source.with_settings(**env_config).make()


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
        _require_secrets(experiment)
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


def _for_a_rule(task: Task) -> Any:
    return task if task.experiment.spec.task.subject == "dataset" else _in_an_env(task)


def _in_an_env(task: Task) -> "EnvTask[Any]":
    from rollyard.tasks.env.task import EnvTask  # a policy loads without what scoring needs

    if task.experiment.model is not None:
        raise InputError(
            "This is for the policies and rules of other envs. `rollyard record` writes a language "
            "model's episodes."
        )
    if not isinstance(task, EnvTask):
        raise InputError(f"This run of {task.experiment.algorithm} has no env to play in.")
    return task


def _if_given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _require_count(episodes: int) -> None:
    if not (isinstance(episodes, numbers.Integral) and episodes >= 1):
        raise InputError(f"episodes: expected how many, from 1 up, got {episodes!r:.80}.")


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


def _require_secrets(experiment: Experiment) -> None:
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
