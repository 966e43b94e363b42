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

from rollyard.config.layers import Layer, file_layer, keyword_layer
from rollyard.config.loading import FORMAT_1_DEFAULTS, resolve
from rollyard.config.places import Moves, default_storage, is_address, starting_from
from rollyard.config.schema import Experiment
from rollyard.config.secrets import HIDDEN
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy, Task
from rollyard.core.records import Score
from rollyard.core.variables import MLFLOW_NO_TELEMETRY, variables_set
from rollyard.environment.source import EnvSource
from rollyard.policy.loading import DESCRIPTION_FILE, StartingPolicy, read_policy, stored_spaces
from rollyard.policy.policy import require_single_agent
from rollyard.storage.finding import fetched
from rollyard.storage.provenance import changed_on_disk, listed, provenance_of
from rollyard.storage.run_folder import EXPERIMENT_FILE, RunFolder, runs_under
from rollyard.tracking.addresses import sqlite_file, tracking_address

if TYPE_CHECKING:
    from rollyard.tasks.single_agent.recording import Recording

Location = str | os.PathLike[str]


def load_policy(run: Location) -> Any:
    """The policy of a run's folder, a policy folder, or an MLflow `runs:/` or `models:/` address.

    A folder may be in an object store: `s3://...` or `gs://...`.

    Torch is imported only for a CNN, memory or a custom network, whose saved source is run.
    MLflow is imported only for an address, and Ray only by a custom RLModule.
    """
    with _policy_folder(run) as folder:
        return read_policy(folder)


def evaluate(
    run: Location,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    video: Location | None = None,
    env: Location | Callable[..., Any] | None = None,
    sample: bool | None = None,
) -> Score:
    """Score a policy on the plain env, beside a random policy on the same seeds.

    Args:
        run: as for `load_policy`.
        episodes, seed: by default the run's own, which repeats the score that it reported.
        video: an .mp4, .webm or .gif file to record the first episode in.
        env: an experiment file, or an env's name, class or factory, in place of the run's own.
        sample: whether actions are sampled or the most likely ones; by default as in the run.
    """
    file = None if video is None else Path(video).absolute()
    settings = {"evaluation.episodes": episodes, "seed": seed}
    with _opened(run, env, settings) as (policy, task):
        return task.score_stored(policy.with_sampling(sample), file)


def record(
    run: Location,
    *,
    output: Location,
    episodes: int = 100,
    sample: bool | None = None,
    seed: int | None = None,
    env: Location | Callable[..., Any] | None = None,
) -> "Recording":
    """Write a policy's episodes into the folder `output`, as a `dataset` for offline learning.

    Args:
        run, seed, env, sample: as for `evaluate`, whose episodes these are not.
    """
    from rollyard.tasks.single_agent.recording import record_episodes
    from rollyard.tasks.single_agent.task import SingleAgentTask

    if not (isinstance(episodes, numbers.Integral) and episodes >= 1):
        raise InputError(f"episodes: expected how many, from 1 up, got {episodes!r:.80}.")
    if is_address(output):
        raise InputError(f"output: {output} is an address. Name a folder, and copy that.")
    folder = Path(output).expanduser().absolute()
    with _opened(run, env, {"seed": seed}) as (policy, task):
        policy = require_single_agent(policy, "record")
        assert isinstance(task, SingleAgentTask)
        sample = policy.sampled if sample is None else sample
        with task.outside_a_run() as source:
            return record_episodes(policy, source, task.experiment, int(episodes), folder, sample)


def make_env(run: Location, **env_config: Any) -> Any:
    """The env that a policy was trained on, in its wrappers. Keywords add to its `env_config`."""
    with _policy_folder(run) as folder:
        experiment, project = _stored_with(folder, run, keyword_layer({}))
    _require_secrets(experiment)
    with starting_from(project), variables_set(experiment.runtime_env.env_vars):
        return EnvSource.of(experiment).with_settings(**env_config).make()


@contextlib.contextmanager
def _opened(
    run: Location, env: Location | Callable[..., Any] | None, settings: dict[str, Any]
) -> Iterator[tuple[Policy, Task]]:
    """The policy and its task, in the task's folder. `settings` that are None stay the run's."""
    overrides = keyword_layer({key: value for key, value in settings.items() if value is not None})
    with _policy_folder(run) as folder:
        policy = read_policy(folder)
        if env is None:
            experiment, project = _stored_with(folder, run, overrides)
            _say_what_has_changed(RunFolder(folder.resolve().parent), project)
        else:
            experiment = resolve("python:env" if callable(env) else env, overrides).experiment
            project = Path.cwd()
            if _kept_normalizers(folder):  # it takes observations as it did in training
                experiment = experiment.model_copy(update={"keep_normalizers": True})
    if not callable(env):
        _require_secrets(experiment)
    with starting_from(project):
        yield policy, experiment.task(env if callable(env) else None)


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
            changed = changed_on_disk(
                {k: v for k, v in kept.digests.items() if k in kept.env_files}
            )
        if changed:
            print(
                f"Note: {listed(run, changed)} changed after this policy was trained. It plays "
                "the env as that is now.",
                file=sys.stderr,
            )


def _is_in_mlflow(run: Location) -> bool:
    return os.fspath(run).startswith(("runs:/", "models:/"))


def _require_secrets(experiment: Experiment) -> None:
    configs = experiment.env_config, experiment.evaluation.env_config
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
            yield _local_policy_folder(folder)
        return
    uri = tracking_address(None, default_storage())
    if (file := sqlite_file(uri)) and not file.is_file():
        raise InputError(f"There is no MLflow store at {file}. Set MLFLOW_TRACKING_URI to yours.")
    with tempfile.TemporaryDirectory() as scratch:
        with variables_set(MLFLOW_NO_TELEMETRY):
            from rollyard.tracking.mlflow_store import download

            folder = download(str(run), uri, Path(scratch))
        yield folder


def _local_policy_folder(path: Path) -> Path:
    run = RunFolder(path)
    if run.manifest_file.is_file():
        run.manifest()
        if not run.policy_dir.is_dir():
            raise InputError(f"The run {path} has no policy: it has not reached a checkpoint.")
    for folder in (path, run.policy_dir):
        if (folder / DESCRIPTION_FILE).is_file():
            return folder
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that `rollyard train` printed.")
    newest = "".join(f" The newest run in it is {run.path}" for run in runs_under(path)[-1:])
    raise InputError(f"{path} is neither a run's folder nor a policy's.{newest}")
