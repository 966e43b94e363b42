"""`rollyard.load_policy`, `evaluate`, `record` and `make_env`."""

import contextlib
import numbers
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.environment.source import EnvSource
from rollyard.errors import InputError
from rollyard.experiment.layers import keyword_layer
from rollyard.experiment.loading import resolve
from rollyard.experiment.places import default_storage, is_address
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import HIDDEN
from rollyard.offline import MLFLOW_OFFLINE
from rollyard.policy.policy import DESCRIPTION_FILE, Policy, read_policy
from rollyard.policy.score import Score, score_as_set
from rollyard.policy.video import record_video
from rollyard.tracking.addresses import sqlite_file, tracking_address
from rollyard.tracking.finding import fetched
from rollyard.tracking.run_folder import EXPERIMENT_FILE, RunFolder, runs_under
from rollyard.variables import variables_set

if TYPE_CHECKING:
    from rollyard.datasets.recording import Recording

Location = str | os.PathLike[str]


def load_policy(run: Location) -> Policy:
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
) -> Score:
    """Score a policy on the plain env, beside a random policy on the same seeds.

    Args:
        run: as for `load_policy`.
        episodes, seed: by default the run's own, which repeats the score that it reported.
        video: an .mp4, .webm or .gif file to film the first episode into.
        env: an experiment file, or an env's name, class or factory, in place of the run's own.
    """
    policy, source, experiment = _opened(run, env, {"evaluation.episodes": episodes, "seed": seed})
    with variables_set(experiment.runtime_env.env_vars):
        if video is not None:
            record_video(policy, source, Path(video), experiment.seed)
        return score_as_set(policy, source, experiment)


def record(
    run: Location,
    *,
    output: Location,
    episodes: int = 100,
    sample: bool = False,
    seed: int | None = None,
    env: Location | Callable[..., Any] | None = None,
) -> "Recording":
    """Write a policy's episodes into the folder `output`, as a `dataset` for offline learning.

    Args:
        run, seed, env: as for `evaluate`, whose episodes these are not.
        sample: whether actions are drawn, in place of the most likely ones.
    """
    from rollyard.datasets.recording import record_episodes

    if not (isinstance(episodes, numbers.Integral) and episodes >= 1):
        raise InputError(f"episodes: expected how many, from 1 up, got {episodes!r:.80}.")
    if is_address(output):
        raise InputError(f"output: {output} is an address. Name a folder, and copy that.")
    policy, source, experiment = _opened(run, env, {"seed": seed})
    with variables_set(experiment.runtime_env.env_vars):
        folder = Path(output).expanduser()
        return record_episodes(policy, source, experiment, int(episodes), folder, sample)


def make_env(run: Location, **env_config: Any) -> Any:
    """The env that a policy was trained on, in its wrappers. Keywords add to its `env_config`."""
    with _policy_folder(run) as folder:
        experiment = resolve(_experiment_beside(folder)).experiment
    with variables_set(experiment.runtime_env.env_vars):
        return _source_of(experiment).with_settings(**env_config).make()


def _opened(
    run: Location, env: Location | Callable[..., Any] | None, settings: dict[str, Any]
) -> tuple[Policy, EnvSource, Experiment]:
    """With the env to play it on. `settings` that are None stay the run's own."""
    overrides = keyword_layer({key: value for key, value in settings.items() if value is not None})
    with _policy_folder(run) as folder:
        policy = read_policy(folder)
        where = "python:env" if callable(env) else env or _experiment_beside(folder)
        experiment = resolve(where, overrides).experiment
    source = EnvSource.of(experiment, env) if callable(env) else _source_of(experiment)
    return policy, source.for_evaluation(experiment), experiment


def _experiment_beside(policy_dir: Path) -> Path:
    """The run's own file comes first, since the policy's copy has its secrets hidden."""
    run = RunFolder(policy_dir.resolve().parent)
    file = run.experiment_file if run.manifest_file.is_file() else policy_dir / EXPERIMENT_FILE
    if not file.is_file():
        raise InputError(f"Nothing in {policy_dir} says which env to use. Name it with --env.")
    return file


def _source_of(experiment: Experiment) -> EnvSource:
    configs = experiment.env_config, experiment.evaluation.env_config
    if HIDDEN in repr((configs, experiment.wrappers, experiment.runtime_env)):
        raise InputError(
            "The env's settings hold a secret, which does not travel with a policy. Evaluate the "
            "run's own folder, or give an experiment file with --env."
        )
    return EnvSource.of(experiment)


@contextlib.contextmanager
def _policy_folder(run: Location) -> Iterator[Path]:
    if not str(run).startswith(("runs:/", "models:/")):
        here = contextlib.nullcontext(Path(run).expanduser())
        with fetched(str(run)) if is_address(run) else here as folder:
            yield _local_policy_folder(folder)
        return
    uri = tracking_address(None, default_storage())
    if (file := sqlite_file(uri)) and not file.is_file():
        raise InputError(f"There is no MLflow store at {file}. Set MLFLOW_TRACKING_URI to yours.")
    with tempfile.TemporaryDirectory() as scratch:
        with variables_set(MLFLOW_OFFLINE):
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
