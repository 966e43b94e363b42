"""The program, and the commands that train.

Each command imports what it needs when it runs, so that `--help` answers at once.
"""

import faulthandler
import gc
import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rollyard import __version__
from rollyard.cli import policy_commands, run_commands
from rollyard.cli.arguments import (
    AsJson,
    ExperimentName,
    Overrides,
    Seeds,
    Trust,
    answer,
    layer_to_train,
    stdout_to_stderr,
)
from rollyard.core.errors import InputError, RunError, require_supported_platform

app = typer.Typer(
    help="From a Gymnasium environment to a good policy, on RLlib, Ray Tune and MLflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"rollyard {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Typer takes the options of the whole program from this signature."""


@app.command()
def init(folder: Annotated[Path, typer.Argument()] = Path()) -> None:
    """Write a small env, a heuristic and an experiment that train as they are."""
    from rollyard.api import managing
    from rollyard.cli import summary

    print(summary.init_text(managing.init(folder)))


@app.command()
def check(
    experiment: ExperimentName,
    overrides: Overrides = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Run an env with random actions, and report on it and its faults, without Ray."""
    from rollyard.config.loading import resolve

    resolved = resolve(experiment, layer_to_train(overrides, trust))

    from rollyard.api import checking
    from rollyard.cli import check_report

    with stdout_to_stderr():
        survey = checking.check(resolved)
    answer(check_report.as_text(survey), check_report.as_json(survey) if as_json else None)
    raise typer.Exit(0 if survey.can_train else 2)


@app.command()
def train(
    experiment: ExperimentName,
    overrides: Overrides = None,
    seeds: Seeds = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Train in this process, so that breakpoint() works.")
    ] = False,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Train one policy, score it, and record the run in MLflow."""
    from rollyard.api.training import start

    if debug and seeds is not None:
        raise InputError("--debug trains one seed. Leave --seeds out, and choose it with seed=N.")
    layer = layer_to_train(overrides, trust)
    kind = "train" if seeds is None else "seeds"
    with stdout_to_stderr():
        result = start(experiment, layer, show=True, kind=kind, seeds=seeds, debug=debug)
    _conclude(result, as_json)


@app.command()
def tune(
    experiment: ExperimentName,
    overrides: Overrides = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Search for better settings, and confirm the best on new seeds."""
    from rollyard.api.training import start

    with stdout_to_stderr():
        result = start(experiment, layer_to_train(overrides, trust), show=True, kind="tune")
    _conclude(result, as_json)


@app.command()
def resume(
    run: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN] [KEY=VALUE]...",
            help="A run's folder or address, by default the newest in runs; and such as steps=2e6.",
        ),
    ] = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Go on with a run or a sweep that was cut short, or train a run longer."""
    from rollyard.api.training import resume_with
    from rollyard.config.layers import without_overrides

    runs, overrides = without_overrides(run or [])
    if len(runs) > 1:
        raise InputError(f"resume takes one run, and was given {len(runs)}. Choose one.")
    with stdout_to_stderr():
        result = resume_with(runs[0] if runs else None, True, overrides, trust)
    _conclude(result, as_json)


@app.command()
def submit(
    command: Annotated[Literal["train", "tune", "resume"], typer.Argument()],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGUMENT]...", help="Those of the command.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Of Ray's dashboard. [default: http://127.0.0.1:8265]"),
    ] = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Leave the job running.")] = False,
    seeds: Seeds = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Send this folder and Rollyard to a Ray cluster, and run a command there as a job."""
    from rollyard.api import submitting

    if seeds is not None and command != "train":
        raise InputError(f"--seeds is for train. Leave it out of {command}.")
    options = [] if seeds is None else ["--seeds", str(seeds)]
    if trust:
        options.append("--trust-remote-code")
    if as_json:
        options.append("--json")
    jobs, job_id = submitting.submit(command, arguments or [], options, address)
    left = f"Job {job_id} runs on the cluster.\n{jobs.how_to_reach(job_id)}"
    if no_wait:
        answer(left, {"job_id": job_id} if as_json else None)
        return
    print(f"Job {job_id}. Ctrl-C leaves it running.", file=sys.stderr)
    try:
        status, log = jobs.follow(job_id, sys.stderr.write)
    except (KeyboardInterrupt, SystemExit):
        print(left, file=sys.stderr)
        raise
    if as_json and status == 0:
        # A job's two streams are one log.
        result = [line for line in log.splitlines() if line.startswith('{"run_dir"')][-1]
        print(json.dumps(json.loads(result) | {"job_id": job_id}))
    raise typer.Exit(status)


app.command()(policy_commands.evaluate)
app.command()(policy_commands.record)
app.command()(policy_commands.export)
app.command()(policy_commands.serve)
app.command("import")(policy_commands.import_file)
app.command()(run_commands.runs)
app.command()(run_commands.compare)
app.command()(run_commands.tag)
app.command()(run_commands.delete)
app.command()(run_commands.dashboard)


def main() -> None:
    faulthandler.enable()  # so that an env's crash in native code shows where
    try:
        require_supported_platform()
        for ending in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(ending) is not signal.SIG_IGN:  # as under nohup
                signal.signal(ending, lambda number, frame: sys.exit(128 + number))
        app(prog_name="rollyard")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()  # or Python spends a while collecting its modules on the way out


def _conclude(result: Any, as_json: bool) -> None:
    from rollyard.api.results import SeedsResult, TrainResult
    from rollyard.cli import summary

    fields = {name: value for name, value in asdict(result).items() if not name.startswith("_")}
    fields["scenarios"] = summary.scenarios_as_json(result.scenarios)
    if result.agent_return_means is None:
        fields.pop("agent_return_means", None)
    if isinstance(result, TrainResult):
        answer(summary.run_text(result), summary.run_as_json(result) if as_json else None)
    elif isinstance(result, SeedsResult):
        answer(summary.seeds_text(result), fields if as_json else None)
    else:
        counted = fields | {"trials": len(result.trials)} if as_json else None
        answer(summary.sweep_text(result), counted)
