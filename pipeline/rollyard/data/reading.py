"""A folder of logs as one dataset of arrays, checked against the env's spaces."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollyard.config.places import is_address, local_path
from rollyard.core.errors import InputError
from rollyard.data import columns
from rollyard.data.columns import REQUIRED, Columns, loosely
from rollyard.data.formats import SUFFIXES, read_sheet
from rollyard.data.minari_datasets import minari_folder, read_minari
from rollyard.data.sheet import Sheet
from rollyard.environment.report import Episode
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder

# Every trial holds the dataset in memory.
MAX_STEPS, MAX_FEATURES = 10**7, 2**28
# Of the range: a log may have rounded an action that lay on a bound.
_ROUNDING = 1e-3
_NAMES_AN_EPISODE = re.compile(
    r"(.*_)?(id|episodes|eps?|traj|trajectory|env|worker|run|session|game)(_(idx|index|no|number))?"
)
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Dataset:
    """One row for each step. Where `has_next` is false, `next_features` repeats `features`."""

    features: np.ndarray
    decisions: np.ndarray
    rewards: np.ndarray
    next_features: np.ndarray
    has_next: np.ndarray
    terminated: np.ndarray
    ends: np.ndarray  # the last row of each episode

    def episodes(self) -> list[Episode]:
        last = np.flatnonzero(self.ends)
        lengths = np.diff(last, prepend=-1)
        returns = np.add.reduceat(self.rewards, last + 1 - lengths)
        return list(zip(returns.tolist(), lengths.tolist(), strict=True))

    def with_next(self) -> np.ndarray:
        """The rows that are a whole transition. What follows a termination is worth nothing."""
        return np.flatnonzero(self.has_next | self.terminated)

    def to_go(self, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row's return is `sum + discount * value(next_features[last])`. Returns those three."""
        found, total, discount, last = [], 0.0, 0.0, 0
        columns = (
            each.tolist() for each in (self.rewards, self.has_next, self.terminated, self.ends)
        )
        for row, (reward, has_next, terminated, ends) in reversed(
            list(enumerate(zip(*columns, strict=True)))
        ):
            if ends:
                total, discount, last = 0.0, float(not terminated), row
            if has_next or terminated:  # otherwise the value of its own state has its reward
                total, discount = reward + gamma * total, gamma * discount
            found.append((total, discount, last))
        sums, discounts, lasts = np.array(found[::-1]).T
        return sums, discounts, lasts.astype(np.int64)

    def digest(self) -> int:
        mark = 0
        for column in vars(self).values():
            mark = zlib.crc32(np.ascontiguousarray(column).data, mark)
        return mark


def most_steps(encoder: ObservationEncoder) -> int:
    return min(MAX_STEPS, MAX_FEATURES // encoder.num_features)


def read_dataset(
    path: str,
    encoder: ObservationEncoder,
    decoder: ActionDecoder,
    say: Callable[[str], None] = lambda notice: None,
    has_rewards: bool = True,
) -> Dataset:
    """Without `has_rewards` they are all zero, and their column is not read."""
    parts, room = [], most_steps(encoder)
    try:
        minari = minari_folder(path, local_path(path))
        for file in [minari] if minari else files_of(path)[0]:
            if (sheet := read_minari(file, room) if minari else read_sheet(file, room)) is None:
                raise InputError(
                    f"{path} is past the limit of {most_steps(encoder):,} steps for this env. "
                    "Leave some episodes out."
                )
            if sheet.size:
                parts.append(vars(_steps_in(sheet, encoder, decoder, has_rewards)).values())
                room -= sheet.size
            for notice in sheet.notices:
                say(notice)
        if not parts:
            raise InputError(f"{path} has no rows. Fill it, as with `rollyard record`.")
    except InputError as error:
        raise InputError(f"dataset: {error}") from None
    return Dataset(*map(np.concatenate, zip(*parts, strict=True)))


def read_dataset_with_notices(
    path: str, encoder: ObservationEncoder, decoder: ActionDecoder, has_rewards: bool = True
) -> tuple[Dataset, list[str]]:
    notices: list[str] = []
    dataset = read_dataset(path, encoder, decoder, notices.append, has_rewards)
    if others := ", ".join(file.name for file in files_of(path)[1]):
        notices.append(f"dataset: only Parquet and CSV are read, so not {others:.200}.")
    return dataset, notices


def files_of(path: str) -> tuple[list[Path], list[Path]]:
    """The files that are read, and those that are not. Hidden and marker files are in neither."""
    if is_address(path):
        raise InputError(f"{path} is an address. Copy it to a folder, and name that.")
    if (minari := minari_folder(path, local_path(path))) is not None:
        return sorted(filter(Path.is_file, minari.rglob("*"))), []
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


def _steps_in(
    sheet: Sheet, encoder: ObservationEncoder, decoder: ActionDecoder, has_rewards: bool
) -> Dataset:
    seen, acted = columns.observation_columns(encoder), columns.action_columns(decoder)
    reached = columns.observation_columns(encoder, "next_obs")
    has_next = any(sheet.find(name) is not None for name in reached.names)
    names = [name for name in REQUIRED if has_rewards or name != "reward"] + [
        *seen.names,
        *acted.names,
    ]
    _require_columns(sheet, names + reached.names if has_next else names)
    sheet.require_one_decimal_mark()
    terminated = _flags(sheet, "terminated")
    over = terminated | (sheet.find("truncated") is not None and _flags(sheet, "truncated"))
    rewards = np.zeros(sheet.size)
    if has_rewards:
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
        expected = "a whole number" if whole else "a finite number"
        if np.isfinite([low, high]).any():
            expected += f" from {low:g} to {high:g}"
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
    if is_numbered and (skips := goes_on & (np.diff(steps[order]) != 1)).any():
        at = int(skips.argmax())
        before, row = order[at : at + 2]
        raise sheet.error(
            row,
            f"step {steps[row]:g} comes after its episode's step {steps[before]:g} in "
            f"{sheet.place(before)}. Each step must be there once: fix the rows, or give the "
            "rest of the episode another number.",
        )
    if (is_past_end := goes_on & over[order][:-1]).any():
        at = int(is_past_end.argmax())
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
        if not is_row_id and (changes := (np.diff(labels) != 0) & ~starts).any():
            raise sheet.error(
                int(changes.argmax()) + 1,
                f"{name} changes within an episode, so the rows may not be one episode after the "
                "other. Add a column named episode.",
            )
    sheet.notices.append(
        f"dataset: {sheet.file} has no column episode, so its rows are read in order, as "
        f"{starts.sum() + 1:,} episodes by their ends."
    )
    return np.cumsum(np.append(False, starts))
