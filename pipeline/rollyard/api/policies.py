"""`rollyard.load_policy`, `evaluate`, `record` and `make_env`."""

import contextlib
import numbers
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.api.arguments import settings_layer
from rollyard.config.agents import AgentSettings
from rollyard.config.changes import changed
from rollyard.config.layers import Layer, file_layer, keyword_layer, overlay
from rollyard.config.loading import FORMAT_1_DEFAULTS, resolve
from rollyard.config.places import (
    Moves,
    anchored_reference,
    default_storage,
    is_address,
    starting_from,
)
from rollyard.config.schema import Experiment, MetaSettings
from rollyard.config.secrets import HIDDEN
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy, Task
from rollyard.core.scores import Score
from rollyard.core.variables import MLFLOW_NO_TELEMETRY, expanded, variables_set
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.source import EnvSource
from rollyard.policy.loading import StartingPolicy, is_compact, read_policy, stored_spaces
from rollyard.policy.rules import Rule
from rollyard.policy.team import Team
from rollyard.storage.finding import fetched, policy_folder_in
from rollyard.storage.provenance import changed_on_disk, listed, provenance_of
from rollyard.storage.run_folder import EXPERIMENT_FILE, RunFolder
from rollyard.tasks.env_task import EnvTask
from rollyard.tracking.addresses import sqlite_file, tracking_address

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.tasks.recording import Recording

Location = str | os.PathLike[str]
Env = Location | Callable[..., Any] | None

_SCORED_SETTINGS = (
    *("env_config", "max_episode_steps", "wrappers", "action_masks", "info_metrics", "seed"),
    *("objective", "evaluation", "resources", "runtime_env", "agents", "meta", "model", "reward"),
)


def load_policy(run: Location, *, trust_remote_code: bool = False) -> Any:
    """The policy of a run's folder, a policy folder, or an MLflow `runs:/` or `models:/` address.

    A folder may be in an object store: `s3://...` or `gs://...`.

    Torch is imported only for a language model, a CNN, memory or a custom network, whose saved
    source is run.
    MLflow is imported only for an address, and Ray only by a custom RLModule. A language model
    that comes with code of its own needs `trust_remote_code`.
    """
    with _policy_folder(run) as folder:
        policy: Any = read_policy(folder)
        if policy.kind != "language":
            return policy
        own = RunFolder(folder.resolve().parent)
        if not (is_compact(folder) and own.manifest_file.is_file()):
            return policy.opened(trust_remote_code)
        with starting_from(own.project):  # its starting model may have moved along with it
            experiment = own.experiment().model_copy(
                update={"trust_remote_code": trust_remote_code}
            )
            policy = experiment.task().adopt(policy)
            return policy.opened()


def evaluate(
    run: Location | Callable[..., Any],
    *,
    episodes: int | None = None,
    seed: int | None = None,
    video: Location | None = None,
    env: Env = None,
    sample: bool | None = None,
    opponent: Env = None,
    **settings: Any,
) -> Score:
    """Score a policy on the plain env, beside a random policy on the same seeds.

    Args:
        run: as for `load_policy`. With `env` it may also be a rule, or its `file.py:name`.
        episodes, seed: by default the run's own, which repeats the score that it reported.
        video: an .mp4, .webm or .gif file to record the first episode in.
        env: an experiment file, or an env's name, class or factory, in place of the run's own.
        sample: whether actions are sampled or the most likely ones; by default as in the run.
        opponent: where agents compete, who plays the other sides: "random", a rule or a run.
        settings: changes to what is scored, such as `env_config={"wind": 3}`.
    """
    file = None if video is None else Path(video).absolute()
    given = {"evaluation.episodes": episodes, "seed": seed, "evaluation.opponent": opponent}
    given = _if_given(given) | settings
    with opened(run, env, settings_layer(given)) as (player, task):
        if isinstance(player, Policy):
            return task.score_stored(player.with_sampling(sample), file)
        if video is not None or sample is not None:
            raise InputError("video and sample are for a policy. Leave them out for a rule.")
        return _in_an_env(task).score_rule(player)


def trajectories(
    run: Location | Callable[..., Any],
    *,
    episodes: int = 10,
    seed: int | None = None,
    env: Env = None,
    sample: bool | None = None,
    opponent: Env = None,
    **settings: Any,
) -> "pd.DataFrame":
    """A row for each step, with the observation, the action, the reward and `info`.

    The arguments are those of `evaluate`, and the episodes have the seeds of its first ones.
    """
    _require_count(episodes)
    given = _if_given({"seed": seed, "evaluation.opponent": opponent}) | settings
    with opened(run, env, settings_layer(given)) as (player, task):
        if isinstance(player, Policy):
            player = player.with_sampling(sample)
        return _in_an_env(task).steps_of(player, int(episodes))


def record(
    run: Location,
    *,
    output: Location,
    episodes: int = 100,
    sample: bool | None = None,
    seed: int | None = None,
    env: Env = None,
    **settings: Any,
) -> "Recording":
    """Write a policy's episodes into the folder `output`, as a `dataset` for offline learning.

    Args:
        run, seed, env, sample, settings: as for `evaluate`, whose episodes these are not.
    """
    _require_count(episodes)
    if is_address(output):
        raise InputError(f"output: {output} is an address. Name a folder, and copy that.")
    folder = Path(output).expanduser().absolute()
    overrides = settings_layer(_if_given({"seed": seed}) | settings)
    if overrides.locate(("evaluation", "episodes")):
        raise InputError("evaluation.episodes is for a score. Say how many with --episodes.")
    with opened(run, env, overrides) as (player, task):
        if not isinstance(player, Policy):
            raise InputError(
                "record takes a run. For a rule's steps, use `rollyard evaluate --steps`."
            )
        return _in_an_env(task).record(player, int(episodes), folder, sample)


def make_env(run: Location, **env_config: Any) -> Any:
    """The env that a policy was trained on, in its wrappers. Keywords add to its `env_config`."""
    with _policy_folder(run) as folder:
        experiment, project = _stored_with(folder, run, keyword_layer({}))
    _require_secrets(experiment)
    with starting_from(project), variables_set(expanded(experiment.runtime_env.env_vars)):
        source = (EnvSource if experiment.agents is None else GameSource).of(experiment)
        return source.with_settings(**env_config).make()


@contextlib.contextmanager
def opened(
    run: Location | Callable[..., Any], env: Env, overrides: Layer
) -> Iterator[tuple[Policy | Rule, Task]]:
    """The policy or the rule and its task, in the task's folder."""
    if others := [key for key in overrides.values if key not in _SCORED_SETTINGS]:
        raise InputError(
            f"{others[0]} has no part in playing a policy, so leave it out. These have: "
            f"{', '.join(_SCORED_SETTINGS)}."
        )
    player: Policy | Rule
    project = Path.cwd()
    if env is not None:
        experiment = resolve("python:env" if callable(env) else env, overrides).experiment
    if callable(run) or _names_a_rule(os.fspath(run)):
        if env is None:
            raise InputError(
                "A rule has no env of its own. Name one, or an experiment, with --env."
            )
        player = Rule(run if callable(run) else anchored_reference(os.fspath(run), project))
    else:
        with _policy_folder(run) as folder:
            player = read_policy(folder)
            if env is None:
                experiment, project = _stored_with(folder, run, overrides)
                _say_what_has_changed(RunFolder(folder.resolve().parent), project)
            elif isinstance(player, Team):
                experiment = _with_agents_of(folder, run, experiment)
            else:
                experiment = _observed_as_in_training(folder, experiment)
    if changes := overrides.values.get("env_config"):  # also where evaluation has its own
        scored = overlay(experiment.scored_env_config, changes)
        experiment = changed(experiment, {"evaluation.env_config": scored}, overrides.source)
    if not callable(env):
        _require_secrets(experiment)
    with starting_from(project):
        yield player, experiment.task(env if callable(env) else None)


def _names_a_rule(text: str) -> bool:
    return ":" in text and ":/" not in text and not Path(text).exists()


def _observed_as_in_training(policy_dir: Path, experiment: Experiment) -> Experiment:
    """On another env a policy keeps the settings that shaped its observations."""
    kept: dict[str, Any] = {"keep_normalizers": True} if _kept_normalizers(policy_dir) else {}
    file = policy_dir / EXPERIMENT_FILE
    stored = file_layer(file).values if file.is_file() else {}
    if stored.get("meta") is not None and experiment.meta is None:
        kept["meta"] = MetaSettings.model_validate(stored["meta"])
    if huge_bound := stored.get("policy", {}).get("huge_bound"):
        kept["policy"] = experiment.policy.model_copy(update={"huge_bound": huge_bound})
    return experiment.model_copy(update=kept)


def _with_agents_of(policy_dir: Path, run: Location, experiment: Experiment) -> Experiment:
    """On another env a team keeps its fixed agents and its sides, unless that env names its own."""
    if experiment.agents not in (None, AgentSettings()):
        return experiment
    agents: dict[str, Any] = {}
    if (policy_dir / EXPERIMENT_FILE).is_file():
        stored = _stored_with(policy_dir, run, keyword_layer({}))[0].agents or AgentSettings()
        agents = stored.model_dump(include={"fixed", "sides"})
    return changed(experiment, {"agents": agents}, "--env")


def _in_an_env(task: Task) -> EnvTask:
    if not isinstance(task, EnvTask):
        raise InputError(f"This run of {task.experiment.algorithm} has no env to play in.")
    return task


def _if_given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _require_count(episodes: int) -> None:
    if not (isinstance(episodes, numbers.Integral) and episodes >= 1):
        raise InputError(f"episodes: expected how many, from 1 up, got {episodes!r:.80}.")


def load_starting_policy(run: Location) -> tuple[StartingPolicy, bool]:
    """Also returns whether it was trained behind the env's own normalising wrappers."""
    with _policy_folder(run) as folder:
        return StartingPolicy(read_policy(folder), stored_spaces(folder)), _kept_normalizers(folder)


def _kept_normalizers(policy_dir: Path) -> bool:
    if not (file := policy_dir / EXPERIMENT_FILE).is_file():
        return False
    return bool((FORMAT_1_DEFAULTS | file_layer(file).values)["keep_normalizers"])


def _stored_with(policy_dir: Path, named: Location, overrides: Layer) -> tuple[Experiment, Path]:
    """The settings that a policy was trained with, and the folder that their paths start from.

    The run's own file comes first, since the policy's copy has its secrets hidden.
    """
    run, project = RunFolder(policy_dir.resolve().parent), Path.cwd()
    file, moves = policy_dir / EXPERIMENT_FILE, Moves()
    if run.manifest_file.is_file():
        file, moves, project = run.experiment_file, run.moves, run.project
        if run.best_file.is_file():
            # The winner's seed scored highest, so a score on its episodes would be biased upwards.
            seed = {"seed": run.experiment().seed}
            file, overrides = run.best_file, replace(overrides, values=seed | overrides.values)
    if not file.is_file():
        raise InputError(f"Nothing in {policy_dir} says which env to use. Name it with --env.")
    resolved = resolve(file, overrides)
    store = sqlite_file(tracking_address(None, default_storage())) if _is_in_mlflow(named) else None
    if store is not None and resolved.experiment.tracking_uri is None:  # it lies in the storage
        moves = Moves.of_storage(resolved.experiment.storage, store.parent)
    values = moves.settings(resolved.experiment.model_dump())
    values |= {k: v for k, v in FORMAT_1_DEFAULTS.items() if k not in resolved.layers[0].values}
    return Experiment.model_validate(values), project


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


def _is_in_mlflow(run: Location) -> bool:
    return os.fspath(run).startswith(("runs:/", "models:/"))


def _require_secrets(experiment: Experiment) -> None:
    configs = experiment.env_config, experiment.scored_env_config, experiment.evaluation.scenarios
    if HIDDEN in repr((configs, experiment.wrappers, experiment.runtime_env)):
        raise InputError(
            "The env's settings hold a secret, which does not travel with a policy. Evaluate the "
            "run's own folder, or give an experiment file with --env."
        )


@contextlib.contextmanager
def _policy_folder(run: Location) -> Iterator[Path]:
    run = os.fspath(run)
    if not _is_in_mlflow(run):
        here = contextlib.nullcontext(Path(run).expanduser())
        with fetched(str(run)) if is_address(run) else here as folder:
            yield policy_folder_in(folder)
        return
    uri = tracking_address(None, default_storage())
    if (file := sqlite_file(uri)) and not file.is_file():
        raise InputError(f"There is no MLflow store at {file}. Set MLFLOW_TRACKING_URI to yours.")
    with tempfile.TemporaryDirectory() as scratch:
        with variables_set(MLFLOW_NO_TELEMETRY):
            from rollyard.tracking.mlflow_store import download

            folder = download(str(run), uri, Path(scratch))
        yield folder
