"""`rollyard.train`, `train_seeds`, `tune` and `resume`."""

import numbers
import os
import sys
from typing import TYPE_CHECKING, Any

from rollyard.api.progress import RunProgress
from rollyard.api.starting import ExperimentArgument, resolve_argument, settings_layer, start
from rollyard.api.sweep_progress import SweepProgress
from rollyard.errors import InputError, require_supported_platform
from rollyard.experiment.layers import Layer
from rollyard.experiment.schema import MAX_SEEDS
from rollyard.experiment.search import with_search

if TYPE_CHECKING:
    from rollyard.sweep.outcomes import SeedsResult, TrainResult, TuneResult


def train(
    experiment: ExperimentArgument, *, progress: bool = True, **settings: Any
) -> "TrainResult":
    """Train one policy, score it, and record the run in MLflow.

    Args:
        experiment: an experiment file, an env's name, or an env class or factory.
        progress: whether to show progress on standard error. Notices are shown either way.
        settings: keys of the experiment file, such as `steps=100_000` or `params={"lr": 1e-3}`.

    Raises:
        InputError: the settings, the env or a store cannot be used.
        RunError: the run failed. Its folder keeps the best policy so far.
    """
    result = train_with(experiment, settings_layer(settings), progress)
    _say(progress, result.warnings)
    return result


def train_seeds(
    experiment: ExperimentArgument, seeds: int, *, progress: bool = True, **settings: Any
) -> "SeedsResult":
    """As `train`, on `seeds` seeds from the experiment's own upwards, side by side."""
    result = train_seeds_with(experiment, seeds, settings_layer(settings), progress)
    _say(progress, result.warnings)
    return result


def tune(experiment: ExperimentArgument, *, progress: bool = True, **settings: Any) -> "TuneResult":
    """Search for better settings, and confirm the best beside the starting ones on new seeds.

    The arguments are those of `train`, with such settings as `search={"trials": 20}`. A trial that
    fails ranks last, and RunError is raised only if all do.
    """
    result = tune_with(experiment, settings_layer(settings), progress)
    _say(progress, result.warnings, result.verdict)
    return result


def resume(
    run: str | os.PathLike[str] | None = None, *, progress: bool = True
) -> "TrainResult | SeedsResult | TuneResult":
    """Go on with a run or a sweep that was cut short. For a finished one, update MLflow.

    Args:
        run: its folder or address, or a storage, whose newest run is meant. By default `runs`.

    Raises:
        InputError: there is no such run, or it is still running.
    """
    result = resume_with(run, progress)
    _say(progress, result.warnings, *filter(None, [getattr(result, "verdict", None)]))
    return result


def resume_with(
    location: str | os.PathLike[str] | None, show: bool
) -> "TrainResult | SeedsResult | TuneResult":
    from rollyard.tracking.finding import find_run

    require_supported_platform()
    found = find_run(None if location is None else os.fspath(location))

    from rollyard.sweep import launch
    from rollyard.sweep.outcomes import result_of

    def say(event: dict[str, Any]) -> None:
        print(f"Note: {event['text']}", file=sys.stderr)

    with launch.taken_up(found, say) as supervisor:
        run = supervisor.run
        kind = RunProgress if run.kind == "train" else SweepProgress
        with kind(run.experiment(), show) as display:
            supervisor.listen = display.listen
            launch.resume(supervisor)
    return result_of(run)


def train_with(argument: ExperimentArgument, overrides: Layer, show: bool) -> "TrainResult":
    resolved = resolve_argument(argument, overrides)
    run = start(argument, resolved, RunProgress(resolved.experiment, show))

    from rollyard.sweep.outcomes import train_result

    return train_result(run)


def train_seeds_with(
    argument: ExperimentArgument, seeds: int, overrides: Layer, show: bool
) -> "SeedsResult":
    if not (isinstance(seeds, numbers.Integral) and 1 <= seeds <= MAX_SEEDS):
        raise InputError(f"seeds: expected how many, from 1 to {MAX_SEEDS:,}, got {seeds!r:.80}.")
    resolved = resolve_argument(argument, overrides)
    display = SweepProgress(resolved.experiment, show)
    run = start(argument, resolved, display, kind="seeds", seeds=int(seeds))

    from rollyard.sweep.outcomes import seeds_result

    return seeds_result(run)


def tune_with(argument: ExperimentArgument, overrides: Layer, show: bool) -> "TuneResult":
    resolved = with_search(resolve_argument(argument, overrides))
    run = start(argument, resolved, SweepProgress(resolved.experiment, show), kind="tune")

    from rollyard.sweep.outcomes import tune_result

    return tune_result(run)


def _say(show: bool, warnings: list[str], *lines: str) -> None:
    for line in [*lines, *(f"Warning: {text}" for text in warnings)] if show else []:
        print(line, file=sys.stderr)
