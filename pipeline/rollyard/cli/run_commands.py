"""The commands that look after stored runs."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rollyard.cli.arguments import AsJson, Trust, answer, as_keywords, stdout_to_stderr
from rollyard.core.errors import InputError, RunError


def runs(
    storage: Annotated[
        str | None, typer.Argument(help="A folder or a bucket. [default: runs]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs and the sweeps, oldest first."""
    from rollyard.cli import tables
    from rollyard.config.places import default_storage, is_address
    from rollyard.storage.listing import list_runs

    if storage and not (is_address(storage) or Path(storage).expanduser().is_dir()):
        raise InputError(f"{storage} is not a folder. Give the one that the runs were stored in.")
    rows = list_runs(storage or default_storage())
    print(json.dumps({"runs": rows}) if as_json else tables.runs_text(rows))


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN... [KEY=VALUE]...",
            help="Runs or sweeps, of which the first is A; and any changes to score them again on.",
        ),
    ],
    report: Annotated[
        Path, typer.Option(metavar="FILE", help="The page to write, with the curves.")
    ] = Path("comparison.html"),
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Group runs by their settings, and say which group is better over its seeds."""
    from rollyard.api import comparing
    from rollyard.cli import summary
    from rollyard.config.layers import without_overrides

    folders, overrides = without_overrides(runs)
    with stdout_to_stderr():
        result = comparing.compare(
            *folders, report=report, trust_remote_code=trust, **as_keywords(overrides)
        )
    answer(summary.comparison_text(result), asdict(result) if as_json else None)


def tag(
    run: Annotated[str, typer.Argument(help="A run's folder or address.")],
    pairs: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="KEY= removes one.")],
) -> None:
    """Label a run, in its folder and in MLflow."""
    from rollyard.api import managing
    from rollyard.cli import tables

    print(tables.tags_text(managing.tag(run, pairs)) or "It has no tags.")


def delete(
    run: Annotated[str, typer.Argument(help="A run's folder or address.")],
    yes: Annotated[bool, typer.Option("--yes", help="Also if its policy is registered.")] = False,
) -> None:
    """Delete a run's folder, and move its runs in MLflow to the bin."""
    from rollyard.api import managing

    def confirm(reason: str) -> bool:
        print(reason, file=sys.stderr)
        return yes or (sys.stdin.isatty() and typer.confirm("Delete both?", err=True))

    managing.delete(run, confirm)
    print("Deleted.")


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

    uri, folder = find_store(run)
    if is_server(uri):
        print(links_to(folder))
        return
    port = choose_port(port)
    print("Starting MLflow. Ctrl-C stops it.", file=sys.stderr)
    with serving(uri, port) as server:
        print(links_to(folder, port), flush=True)
        raise RunError(f"MLflow's server stopped by itself, with status {server.wait()}.")
