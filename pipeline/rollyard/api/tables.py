"""`rollyard.runs` and `history`: stored runs as DataFrames."""

import contextlib
import os
from pathlib import Path

import pandas as pd

from rollyard.config.places import default_storage, is_address
from rollyard.core.errors import InputError
from rollyard.storage.finding import fetched_records, find_run
from rollyard.storage.listing import COLUMNS, list_runs
from rollyard.storage.run_folder import RunFolder


def runs(storage: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """A row for each run and sweep in a folder or a bucket, by default `runs`. Oldest first."""
    table = pd.DataFrame(list_runs(os.fspath(storage or default_storage())), columns=list(COLUMNS))
    return table.assign(started=pd.to_datetime(table["started"], unit="s", utc=True))


def history(run: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """A row for each point of a run's curves, with `env_steps` and a column for each metric.

    For a sweep it has the rows of every trial, with its name in `trial`.

    Args:
        run: its folder or address, or a storage, whose newest run is meant. By default `runs`.
    """
    location = None if run is None else os.fspath(run)
    is_trial = location is not None and RunFolder(Path(location)).sweep is not None
    run_path = Path(str(location)) if is_trial else find_run(location)
    here = contextlib.nullcontext(Path(run_path))
    with fetched_records(str(run_path)) if is_address(run_path) else here as path:
        folder = RunFolder(path)
        if folder.kind == "train":
            return _curves_of(folder)
        curves = {each.name: _curves_of(folder.trial(each.name)) for each in folder.trial_records()}
        if not curves:
            raise InputError(f"No trial of {location} has started yet.")
        return pd.concat(curves, names=["trial"]).reset_index("trial").reset_index(drop=True)


def _curves_of(run: RunFolder) -> pd.DataFrame:
    points: dict[int, dict[str, float]] = {}
    for event in run.events():
        if event["kind"] == "metrics":
            points.setdefault(event["step"], {"env_steps": event["step"]}).update(event["values"])
    return pd.DataFrame([points[step] for step in sorted(points)] or {"env_steps": []})
