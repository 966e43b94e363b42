"""`rollyard.train`, `train_seeds`, `tune` and `resume`."""

import numbers
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from rollyard.api.arguments import settings_layer
from rollyard.api.progress import RunProgress, SweepProgress
from rollyard.config.changes import changed, searched, setting_of
from rollyard.config.layers import Layer, keyword_layer
from rollyard.config.loading import Resolved, resolve
from rollyard.config.places import anchored_reference, local_path
from rollyard.config.schema import MAX_SEEDS, Experiment
from rollyard.config.scrubbed_output import prints_scrubbed
from rollyard.config.search import with_search
from rollyard.config.secrets import known_secrets
from rollyard.core.errors import InputError, require_supported_platform

if TYPE_CHECKING:
    from rollyard.api.results import SeedsResult, TrainResult, TuneResult
    from rollyard.core.policy import Policy
    from rollyard.policy.loading import StartingPolicy

ExperimentArgument = str | os.PathLike[str] | Callable[..., Any]
Result: TypeAlias = "TrainResult | SeedsResult | TuneResult"


def train(
    experiment: ExperimentArgument, *, progress: bool = True, debug: bool = False, **settings: Any
) -> "TrainResult":
    """Train one policy, score it, and record the run in MLflow.

    Args:
        experiment: an experiment file, an env's name, or an env class or factory.
        progress: whether to show progress on standard error. Notices are shown either way.
        debug: whether to train in this very process, so that a debugger works.
        settings: keys of the experiment file, such as `steps=100_000` or `params={"lr": 1e-3}`.

    Raises:
        InputError: the settings, the env or a store cannot be used.
        RunError: the run failed. Its folder keeps the best policy so far.
    """
    result = start(experiment, settings_layer(settings), progress, debug=debug)
    return cast("TrainResult", _announced(result, progress))


def train_seeds(
    experiment: ExperimentArgument, seeds: int, *, progress: bool = True, **settings: Any
) -> "SeedsResult":
    """As `train`, on `seeds` seeds from the experiment's own upwards, side by side."""
    result = start(experiment, settings_layer(settings), progress, kind="seeds", seeds=seeds)
    return cast("SeedsResult", _announced(result, progress))


def tune(experiment: ExperimentArgument, *, progress: bool = True, **settings: Any) -> "TuneResult":
    """Search for better settings, and confirm the best beside the starting ones on new seeds.

    The arguments are those of `train`, with such settings as `search={"trials": 20}`. A trial that
    fails ranks last, and RunError is raised only if all do.
    """
    result = start(experiment, settings_layer(settings), progress, kind="tune")
    return cast("TuneResult", _announced(result, progress))


def resume(
    run: str | os.PathLike[str] | None = None,
    *,
    progress: bool = True,
    trust_remote_code: bool = False,
    **settings: Any,
) -> Result:
    """Go on with a run or a sweep that was cut short. For a finished one, update MLflow.

    Args:
        run: its folder or address, or a storage, whose newest run is meant. By default `runs`.
        trust_remote_code: whether to load checkpoints and code that no run of yours has stored.
        settings: `steps`, `stop` or `target_return`, to train a run longer, also a finished one.

    Raises:
        InputError: there is no such run, or it is still running.
    """
    result = resume_with(run, progress, keyword_layer(settings), trust_remote_code)
    return _announced(result, progress)


def resume_with(
    location: str | os.PathLike[str] | None, show: bool, overrides: Layer, trust_remote_code: bool
) -> Result:
    from rollyard.storage.finding import find_run

    require_supported_platform()
    place = find_run(None if location is None else os.fspath(location))

    from rollyard.api.results import result_of
    from rollyard.launch import resuming

    def say(event: dict[str, Any]) -> None:
        print(f"Note: {event['text']}", file=sys.stderr)

    with resuming.taken_up(place, say) as supervisor:
        run = supervisor.run
        kind = RunProgress if run.kind == "train" else SweepProgress
        longer = resuming.extended(run, overrides) if overrides.values else None
        with kind(longer or run.experiment(), show) as display:
            supervisor.listen = display.listen
            resuming.resume(supervisor, longer, trust_remote_code)
    return result_of(run)


def _announced(result: Result, show: bool) -> Result:
    if show:
        if verdict := getattr(result, "verdict", None):
            print(verdict, file=sys.stderr)
        for text in result.warnings:
            print(f"Warning: {text}", file=sys.stderr)
    return result


def _resolved(argument: ExperimentArgument, overrides: Layer) -> Resolved:
    if not (callable(argument) or isinstance(argument, str | os.PathLike)):
        raise InputError(
            f"Expected an experiment file, an env's name, class or factory, not a "
            f"{type(argument).__name__}. Training makes many envs: pass `lambda: ...` to build one."
        )
    name = getattr(getattr(argument, "func", argument), "__name__", "env").strip("<>")
    return resolve(f"python:{name}" if callable(argument) else argument, overrides)


def start(
    argument: ExperimentArgument,
    overrides: Layer,
    show: bool,
    kind: str = "train",
    seeds: int | None = None,
    debug: bool = False,
) -> Result:
    """Run an experiment to its end. `kind` is as in a `RunFolder`."""
    facts: dict[str, Any] = {"kind": kind}
    if kind == "seeds":
        if not (isinstance(seeds, numbers.Integral) and 1 <= int(seeds) <= MAX_SEEDS):
            most = f"{MAX_SEEDS:,}"
            raise InputError(f"seeds: expected how many, from 1 to {most}, got {seeds!r:.80}.")
        facts["seeds"] = int(seeds)
    resolved = _resolved(argument, overrides)
    resolved = with_search(resolved) if kind == "tune" else resolved
    # A display that redraws itself would write over the debugger's prompt.
    display = (RunProgress if kind == "train" else SweepProgress)(resolved.experiment, show, debug)
    require_supported_platform()
    # Only now that the settings are known to be good is anything slow imported.
    from rollyard.environment.loading.passed_objects import as_passed
    from rollyard.launch.command import launch
    from rollyard.launch.trust import remember_inputs

    resolved, initial = with_initial_policy(resolved, kind == "tune")
    experiment = resolved.experiment
    remember_inputs(experiment)
    factory, notices = None, list(resolved.notices)
    if experiment.env is not None:
        with prints_scrubbed(known_secrets(experiment.model_dump())):  # it imports the env's file
            env, remarks = as_passed(argument if callable(argument) else experiment.env)
        notices += remarks
        if isinstance(env, str):
            experiment = experiment.model_copy(update={"env": anchored_reference(env, Path.cwd())})
        else:
            factory = env
    with display:
        run = launch(experiment, factory, initial, display.listen, notices, debug, **facts)

    from rollyard.api.results import result_of

    return result_of(run)


def with_initial_policy(
    resolved: Resolved, is_sweep: bool = False
) -> tuple[Resolved, "StartingPolicy | None"]:
    """The policy that `init_from` names, and the settings as that policy decides them.

    Code from elsewhere is refused, in that policy and in the other runs that the settings name.
    """
    from rollyard.api.stored_policy import stored_policy
    from rollyard.launch.trust import is_trusting, require_own_inputs

    experiment, notices = resolved.experiment, list(resolved.notices)
    if not (is_trusted := is_trusting(resolved)):
        require_own_inputs(experiment)
    if (named := experiment.init_from) is None:
        return resolved, None
    try:
        with stored_policy(named if ":/" in named else local_path(named), is_trusted) as stored:
            initial = stored.to_start_from()
            kept_normalizers = bool(stored.values.get("keep_normalizers"))
    except InputError as error:
        raise InputError(f"init_from: {error}") from None
    if initial.policy.kind == "multi_agent" and experiment.agents is None:
        experiment = changed(experiment, {"agents": {}}, "init_from")
    fitting = experiment.spec.settings_to_start_from(initial.policy, experiment)
    if others := [f"{k} is {v}" for k, v in fitting.items() if v != setting_of(experiment, k)]:
        notices.append(f"init_from: as in that policy, {' and '.join(others)}.")
    fitting["keep_normalizers"] = experiment.keep_normalizers or kept_normalizers
    experiment = changed(experiment, fitting, "init_from")
    if is_sweep:
        experiment = _with_search_fitted(experiment, initial.policy)
    return replace(resolved, experiment=experiment, notices=notices), initial


def _with_search_fitted(experiment: Experiment, policy: "Policy") -> Experiment:
    """Each algorithm that a sweep tries must also be able to start from that policy."""
    search, fitted = experiment.search or {}, {}
    for name in (experiment.algorithm, *search["per_algorithm"]):
        trial = searched(experiment, {"algorithm": name}, "search")
        in_sweep = trial.model_copy(update={"search": search})
        settings = trial.spec.settings_to_start_from(policy, in_sweep)
        trial = changed(trial, settings, "init_from")
        fitted[name] = trial.model_dump(include={"params", "policy"})
    del fitted[experiment.algorithm]
    return experiment.model_copy(update={"search": search | {"per_algorithm": fitted}})
