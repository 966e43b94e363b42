"""A folder of logs as one dataset, checked against the env's spaces."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rollyard.datasets import columns
from rollyard.datasets.columns import REQUIRED, Columns, loosely
from rollyard.datasets.dataset import Dataset
from rollyard.datasets.formats import SUFFIXES, read_sheet
from rollyard.datasets.sheet import Sheet
from rollyard.environment.actions import ActionDecoder
from rollyard.environment.observations import ObservationEncoder
from rollyard.errors import InputError
from rollyard.experiment.places import is_address, local_path

# Every trial holds the dataset in memory.
MAX_STEPS, MAX_FEATURES = 10**7, 2**28
# Of the range: a log may have rounded an action that lay on a bound.
_ROUNDING = 1e-3
_NAMES_AN_EPISODE = re.compile(
    r"(.*_)?(id|episodes|eps?|traj|trajectory|env|worker|run|session|game)(_(idx|index|no|number))?"
)
_LARGEST = float(np.finfo(np.float32).max)


def most_steps(encoder: ObservationEncoder) -> int:
    return min(MAX_STEPS, MAX_FEATURES // encoder.num_features)


def read_dataset(
    path: str,
    encoder: ObservationEncoder,
    decoder: ActionDecoder,
    say: Callable[[str], None] = lambda notice: None,
) -> Dataset:
    parts, room = [], most_steps(encoder)
    try:
        for file in files_of(path)[0]:
            if (sheet := read_sheet(file, room)) is None:
                raise InputError(
                    f"{path} is past the limit of {most_steps(encoder):,} steps for this env. "
                    "Leave some episodes out."
                )
            if sheet.size:
                parts.append(vars(_steps_in(sheet, encoder, decoder)).values())
                room -= sheet.size
            for notice in sheet.notices:
                say(notice)
        if not parts:
            raise InputError(f"{path} has no rows. Fill it, as with `rollyard record`.")
    except InputError as error:
        raise InputError(f"dataset: {error}") from None
    return Dataset(*map(np.concatenate, zip(*parts, strict=True)))


def files_of(path: str) -> tuple[list[Path], list[Path]]:
    """Those that are read, and those that are not. Tools leave hidden and marker files around."""
    if is_address(path):
        raise InputError(f"{path} is an address. Copy it to a folder, and name that.")
    if (root := local_path(path)).is_file():
        return [root], []
    if not root.is_dir():
        raise InputError(f"{root} does not exist. Name a folder of Parquet or CSV files, or one.")
    files = [
        file
        for file in sorted(root.rglob("*"))
        if file.is_file()
        and not any(part.startswith((".", "_", "~$")) for part in file.relative_to(root).parts)
    ]
    if not (read := [file for file in files if file.suffix.lower() in SUFFIXES]):
        raise InputError(f"{root} has no .parquet or .csv file. `rollyard record` writes one.")
    return read, [file for file in files if file.suffix.lower() not in SUFFIXES]


def _steps_in(sheet: Sheet, encoder: ObservationEncoder, decoder: ActionDecoder) -> Dataset:
    seen, acted = columns.observation_columns(encoder), columns.action_columns(decoder)
    reached = columns.observation_columns(encoder, "next_obs")
    has_next = any(sheet.find(name) is not None for name in reached.names)
    _require_columns(sheet, [*REQUIRED, *seen.names, *acted.names, *reached.names * has_next])
    terminated = _flags(sheet, "terminated")
    over = terminated | (sheet.find("truncated") is not None and _flags(sheet, "truncated"))
    rewards = sheet.numbers("reward")
    sheet.require("reward", np.abs(rewards) < _LARGEST, "a finite number")
    features, jumps = columns.to_features(encoder, _values(sheet, seen)), np.zeros(sheet.size, bool)
    if has_next:
        next_features = columns.to_features(encoder, _values(sheet, reached, terminated))
        jumps[:-1] = ~np.isclose(next_features[:-1], features[1:], rtol=1e-4).all(axis=1)
    order, ends = _in_order(sheet, over, jumps)
    features = features[order]
    following = np.arange(sheet.size) + ~ends
    next_features = next_features[order] if has_next else features[following]
    decisions = decoder.to_decisions(_values(sheet, acted))[order].astype(np.float32)
    known = ~ends | has_next
    return Dataset(
        features, decisions, rewards[order], next_features, known, terminated[order], ends
    )


def _require_columns(sheet: Sheet, names: list[str]) -> None:
    if missing := [name for name in names if sheet.find(name) is None]:
        raise InputError(
            f"{sheet.file} lacks the columns {', '.join(missing):.300}, which this env needs. "
            f"It has {', '.join(sheet.names):.300}. Add or rename them."
        )
    stems = {re.sub(r"_\d+$", "", loosely(name)) for name in names if name not in REQUIRED}
    for index, name in enumerate(sheet.names):
        if index not in sheet.used and re.sub(r"_\d+$", "", loosely(name)) in stems:
            raise InputError(
                f"{sheet.file} has the column {name}, which this env's spaces have no place for. "
                "Check that it was logged on this env, with these wrappers."
            )


def _flags(sheet: Sheet, name: str) -> np.ndarray:
    values = sheet.numbers(name)
    sheet.require(name, (values == 0) | (values == 1), "true or false, or 1 or 0")
    return values.astype(bool)


def _values(sheet: Sheet, wanted: Columns, unneeded: np.ndarray | None = None) -> np.ndarray:
    """[rows, numbers]. In the `unneeded` rows, a cell may hold anything."""
    values = np.empty((sheet.size, len(wanted.names)))
    for index, (name, low, high, whole) in enumerate(zip(*wanted, strict=True)):
        given = sheet.numbers(name)
        inside = given.clip(max(low, -_LARGEST), min(high, _LARGEST))
        slack = _ROUNDING * (high - low) if np.isfinite(high - low) and not whole else 0
        fits = (np.abs(given - inside) <= slack) & ~(whole & (inside % 1 > 0))
        bounds = f" from {low:g} to {high:g}" * bool(np.isfinite([low, high]).any())
        expected = f"a {'whole' if whole else 'finite'} number{bounds}"
        sheet.require(name, fits if unneeded is None else fits | unneeded, expected)
        values[:, index] = np.where(fits, inside, np.clip(0, low, high))
    return values


def _in_order(sheet: Sheet, over: np.ndarray, jumps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows by episode and step, and which of those end an episode.

    `jumps` marks the rows whose next observation is not the following row's.
    """
    steps = np.arange(sheet.size, dtype=float)
    if is_numbered := sheet.find("step") is not None:
        steps = sheet.numbers("step")
        sheet.require("step", np.isfinite(steps), "a number")
    if sheet.find("episode") is None:
        episodes = _episodes_by_their_ends(sheet, over | jumps, steps)
    else:
        episodes = sheet.labels("episode")
    order = np.lexsort((steps, episodes))
    goes_on = np.diff(episodes[order]) == 0
    for at in np.flatnonzero(goes_on & is_numbered & (np.diff(steps[order]) != 1))[:1]:
        before, row = order[at : at + 2]
        raise sheet.error(
            row,
            f"step {steps[row]:g} comes after its episode's step {steps[before]:g} in "
            f"{sheet.place(before)}. Each step must be there once: mend the rows, or give the "
            "rest of the episode another number.",
        )
    for at in np.flatnonzero(goes_on & over[order][:-1])[:1]:
        raise sheet.error(
            order[at + 1],
            f"its episode has ended in {sheet.place(order[at])}. Give each episode a number of its "
            "own, and put its rows in order or add a step column.",
        )
    return order, np.append(~goes_on, True)


def _episodes_by_their_ends(sheet: Sheet, over: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """An episode starts after a row that is `over`, and wherever the step count starts again."""
    starts = over[:-1] | (np.diff(steps) < 0)
    for name in filter(lambda name: _NAMES_AN_EPISODE.fullmatch(loosely(name)), sheet.names):
        labels = sheet.labels(name, may_be_empty=True)
        is_row_id = labels.max() + 1 == sheet.size
        for row in np.flatnonzero((np.diff(labels) != 0) & ~starts & ~is_row_id)[:1]:
            raise sheet.error(
                row + 1,
                f"{name} changes within an episode, so the rows may not be one episode after the "
                "other. Add a column named episode.",
            )
    sheet.notices.append(
        f"dataset: {sheet.file} has no column episode, so its rows are read in order, as "
        f"{starts.sum() + 1:,} episodes by their ends."
    )
    return np.cumsum(np.append(False, starts))
