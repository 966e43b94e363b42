"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import contextlib
import faulthandler
import json
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rollyard.core.errors import InputError, RunError, require_supported_platform

app = typer.Typer(
    help="From a Gymnasium environment to a good policy, on RLlib, Ray Tune and MLflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
ExperimentName = Annotated[
    str, typer.Argument(help="A YAML file, or an env: CartPole-v1, file.py:Name, module:Name.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as steps=2e5 or params.lr=1e-3."),
]
Seeds = Annotated[
    int | None, typer.Option(metavar="N", help="Train on this many seeds, side by side.")
]
Sample = Annotated[
    bool | None,
    typer.Option(
        "--sample/--greedy",
        help="Sample each action, or take the most likely. [default: the run's]",
    ),
]
RunName = Annotated[
    str, typer.Argument(help="A run's folder, a policy folder, or a runs:/ or models:/ address.")
]


@app.command()
def train(
    experiment: ExperimentName,
    overrides: Overrides = None,
    seeds: Seeds = None,
    as_json: AsJson = False,
) -> None:
    """Train one policy, score it, and record the run in MLflow."""
    from rollyard.api.training import train_seeds_with, train_with
    from rollyard.config.layers import command_line_layer

    layer = command_line_layer(overrides or [])
    with _stdout_to_stderr():
        result = (
            train_with(experiment, layer, show=True)
            if seeds is None
            else train_seeds_with(experiment, seeds, layer, show=True)
        )
    _conclude(result, as_json)


@app.command()
def tune(experiment: ExperimentName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Search for better settings, and confirm the best on new seeds."""
    from rollyard.api.training import tune_with
    from rollyard.config.layers import command_line_layer

    with _stdout_to_stderr():
        result = tune_with(experiment, command_line_layer(overrides or []), show=True)
    _conclude(result, as_json)


@app.command()
def resume(
    run: Annotated[
        str | None, typer.Argument(help="A run's folder or address. [default: the newest in runs]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Go on with a run or a sweep that was cut short, or bring MLflow up to date."""
    from rollyard.api.training import resume_with

    with _stdout_to_stderr():
        result = resume_with(run, show=True)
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
    as_json: AsJson = False,
) -> None:
    """Send this folder and Rollyard to a Ray cluster, and run a command there as a job."""
    from rollyard.api import submitting

    if seeds is not None and command != "train":
        raise InputError(f"--seeds is for train. Leave it out of {command}.")
    options = [] if seeds is None else ["--seeds", str(seeds)]
    if as_json:
        options.append("--json")
    job = submitting.submit(command, arguments or [], options, address)
    left = f"Job {job.id} runs on the cluster.\n{job.jobs.how_to_reach(job.id)}"
    if no_wait:
        _answer(left, {"job_id": job.id} if as_json else None)
        return
    print(f"Job {job.id}. Ctrl-C leaves it running.", file=sys.stderr)
    try:
        status, log = job.jobs.follow(job.id, sys.stderr.write)
    except (KeyboardInterrupt, SystemExit):
        print(left, file=sys.stderr)
        raise
    if as_json and status == 0:
        # A job's two streams are one log.
        answer = [line for line in log.splitlines() if line.startswith('{"run_dir"')][-1]
        print(json.dumps(json.loads(answer) | {"job_id": job.id}))
    raise typer.Exit(status)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(help="Folders of runs or sweeps; the first is A.")],
    report: Annotated[
        Path, typer.Option(metavar="FILE", help="The page to write, with the curves.")
    ] = Path("comparison.html"),
    as_json: AsJson = False,
) -> None:
    """Group runs by their settings, and say which group is better over its seeds."""
    from rollyard.api import comparing
    from rollyard.cli import summary

    result = comparing.compare(*runs, report=report)
    _answer(summary.of_comparison(result), asdict(result) if as_json else None)


@app.command()
def check(experiment: ExperimentName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Run an env with random actions, and report on it and its faults, without Ray."""
    from rollyard.config.layers import command_line_layer
    from rollyard.config.loading import resolve

    resolved = resolve(experiment, command_line_layer(overrides or []))

    from rollyard.api import checking
    from rollyard.cli import check_report

    with _stdout_to_stderr():
        found = checking.check(resolved)
    _answer(check_report.as_text(found), check_report.as_json(found) if as_json else None)
    raise typer.Exit(0 if found.can_train else 2)


@app.command()
def evaluate(
    run: RunName,
    episodes: Annotated[int | None, typer.Option(min=2, help="[default: the run's]")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="[default: the run's]")] = None,
    video: Annotated[
        Path | None, typer.Option(help="Record one episode: .mp4, .webm, .gif.")
    ] = None,
    env: Annotated[str | None, typer.Option(help="Another env or experiment file.")] = None,
    sample: Sample = None,
    as_json: AsJson = False,
) -> None:
    """Score a policy beside a random one, without Ray."""
    from rollyard.api import policies
    from rollyard.cli import summary

    with _stdout_to_stderr():
        score = policies.evaluate(
            run, episodes=episodes, seed=seed, video=video, env=env, sample=sample
        )
    text = summary.of_score(score, score.warnings) + (f"\nVideo    {video}" if video else "")
    _answer(text, asdict(score) | {"warnings": score.warnings} if as_json else None)


@app.command()
def record(
    run: RunName,
    output: Annotated[Path, typer.Option(metavar="DIR", help="The dataset's folder.")],
    episodes: Annotated[int, typer.Option(min=1, metavar="N")] = 100,
    sample: Sample = None,
    seed: Annotated[int | None, typer.Option(min=0, help="[default: the run's]")] = None,
    env: Annotated[str | None, typer.Option(help="Another env or experiment file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a policy's episodes as Parquet, for bc, marwil, cql and iql to learn from."""
    from rollyard.api import policies
    from rollyard.cli import summary

    with _stdout_to_stderr():
        made = policies.record(
            run, output=output, episodes=episodes, sample=sample, seed=seed, env=env
        )
    _answer(summary.of_recording(made), asdict(made) if as_json else None)


@app.command()
def export(
    run: RunName,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    sample: Sample = None,
    as_json: AsJson = False,
) -> None:
    """Write a policy for use without Python, and check that it acts the same."""
    from rollyard.api.policies import load_policy
    from rollyard.cli import summary

    with _stdout_to_stderr():
        policy = load_policy(run).with_sampling(sample)
        from rollyard.policy.onnx_export import export_onnx
        from rollyard.policy.policy import require_single_agent

        inputs, outputs = export_onnx(require_single_agent(policy, "export"), onnx)
    fields = {"file": str(onnx.resolve()), "inputs": inputs, "outputs": outputs}
    _answer(summary.of_export(onnx, inputs, outputs), fields if as_json else None)


@app.command()
def dashboard(
    run: Annotated[
        str | None, typer.Argument(help="A run's folder, or a storage folder. [default: runs]")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="[default: 5000, or any free one]")
    ] = None,
) -> None:
    """Serve MLflow's dashboard on the store that the runs went to."""
    from rollyard.cli.summary import links_to
    from rollyard.tracking.addresses import is_server
    from rollyard.tracking.dashboard import choose_port, find_store, serving

    uri, found = find_store(run)
    if is_server(uri):
        print(links_to(found))
        return
    port = choose_port(port)
    print("Starting MLflow. Ctrl-C stops it.", file=sys.stderr)
    with serving(uri, port) as server:
        print(links_to(found, port), flush=True)
        raise RunError(f"MLflow's server stopped by itself, with status {server.wait()}.")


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


def _conclude(result: Any, as_json: bool) -> None:
    from rollyard.api.results import SeedsResult, TrainResult
    from rollyard.cli import summary

    fields = {name: value for name, value in asdict(result).items() if not name.startswith("_")}
    if isinstance(result, TrainResult):
        _answer(summary.of_run(result), summary.run_as_json(result) if as_json else None)
    elif isinstance(result, SeedsResult):
        _answer(summary.of_seeds(result), fields if as_json else None)
    else:
        counted = fields | {"trials": len(result.trials)} if as_json else None
        _answer(summary.of_sweep(result), counted)


def _answer(text: str, as_json: dict[str, Any] | None) -> None:
    print(text, file=sys.stdout if as_json is None else sys.stderr)
    if as_json is not None:
        print(json.dumps(as_json, default=os.fspath))


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Envs print, from C as well as from Python; standard output is kept for the answer."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
