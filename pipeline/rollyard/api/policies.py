"""`rollyard.load_policy`, `evaluate`, `record` and `make_env`."""

import numbers
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.api.arguments import settings_layer
from rollyard.api.opening import Env, Location, opened, require_secrets
from rollyard.api.stored_policy import stored_policy
from rollyard.config.layers import keyword_layer
from rollyard.config.places import is_address, starting_from
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Task
from rollyard.core.policy import Policy
from rollyard.core.scores import judged_by
from rollyard.core.variables import expanded, variables_set
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.source import EnvSource
from rollyard.policy.loading import is_compact

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.api.scores import Score
    from rollyard.tasks.env.recording import Recording
    from rollyard.tasks.env.task import EnvTask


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
    require_secrets(experiment)
    with starting_from(project), variables_set(expanded(experiment.runtime_env.env_vars)):
        if experiment.model is not None and experiment.env is not None:
            from rollyard.tasks.language.agents.envs import TextEnv, factory_of

            return TextEnv(factory_of(experiment.env), experiment.env_config | env_config).inner
        source = (EnvSource if experiment.agents is None else GameSource).of(experiment)
        return source.with_settings(**env_config).make()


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
