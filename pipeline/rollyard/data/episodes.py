"""Where the episodes of a sheet end, and the order of their rows."""

import difflib
import re
import unicodedata

import numpy as np

from rollyard.core.errors import InputError
from rollyard.data.columns import DONE, TERMINATED, TRUNCATED, loosely
from rollyard.data.sheet import Sheet

_NAMES_AN_EPISODE = re.compile(
    r"(.*_)?(id|episodes|eps?|traj|trajectory|env|worker|run|session|game)(_(idx|index|no|number))?"
)


def end_flags(sheet: Sheet, ends: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The rows where the task ended, and those where the episode did, for whatever reason.

    `ends` says whether a row that is only `done` is "terminated" or "truncated".
    """
    terminated = _flag(sheet, TERMINATED)
    truncated, done = _flag(sheet, TRUNCATED, unless=terminated), _flag(sheet, DONE)
    if terminated is None and truncated is None and done is not None and ends is not None:
        terminated = done & (ends == "terminated")
    if terminated is None:
        if done is None or (truncated is None and done.any()):
            why = "" if done is None else " `done` does not tell the task's end from a time limit."
            raise InputError(
                f"{sheet.file} lacks the column terminated. It has "
                f"{', '.join(sheet.names):.300}.{why} Add terminated, or done and truncated."
            )
        terminated = done if truncated is None else done & ~truncated
    if done is not None and (is_odd := terminated & ~done).any():
        raise sheet.error(int(is_odd.argmax()), "it is terminated and not done. Correct one.")
    flags = [flag for flag in (terminated, truncated, done) if flag is not None]
    return terminated, np.any(flags, axis=0)


def _flag(
    sheet: Sheet, names: tuple[str, ...], unless: np.ndarray | None = None
) -> np.ndarray | None:
    """The one flag that all columns of these names hold, apart from the rows in `unless`."""
    # An `info` has its key only at the end of an episode.
    flags = {
        name: sheet.flags(name, may_be_empty=name.endswith(".truncated"))
        for name in names
        if sheet.find(name) is not None
    }
    if not flags:
        return None
    first, *others = flags
    for other in others:
        if (differs := (flags[other] != flags[first]) & (unless is None or ~unless)).any():
            raise sheet.error(int(differs.argmax()), f"{first} and {other} differ. Keep one.")
    return flags[first]


def in_order(sheet: Sheet, over: np.ndarray, jumps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
        episodes, names = _episodes_by_their_names(sheet)
        _require_no_stray_row(sheet, episodes, names, over | jumps, steps)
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


def _episodes_by_their_names(sheet: Sheet) -> tuple[np.ndarray, list[str]]:
    """Each row's episode, as an index into the names."""
    labels, names = sheet.labels("episode")
    first_of: dict[str, int] = {}
    same = np.array(
        [first_of.setdefault(episode_spelling(name), at) for at, name in enumerate(names)]
    )
    if len(others := np.flatnonzero(same != np.arange(len(same)))):
        sheet.notices.append(
            f"dataset: {sheet.file} names an episode in more than one way, such as "
            f"{names[same[others[0]]]!r:.80} and {names[others[0]]!r:.80}. Those are read as one."
        )
    return same[labels], names


def episode_spelling(name: str) -> str:
    """The same for `7`, `07` and `7.0`, and for `Run é 7` and `run_e07`. `1.1` is not `1.10`."""
    if whole := re.fullmatch(r"\+?(-?)0*(\d+)([.,]0*)?", name):
        return whole[1] + whole[2]
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    if not re.search(r"[^\W\d_]", plain):
        return name
    parts = re.split(r"(\d+(?:\.\d+)*)", plain.casefold())  # text, a number, text, ...
    return " ".join(
        part.lstrip("0") or "0" if at % 2 else re.sub(r"[\W_]", "", part)
        for at, part in enumerate(parts)
    )


def _require_no_stray_row(
    sheet: Sheet, episodes: np.ndarray, names: list[str], over: np.ndarray, steps: np.ndarray
) -> None:
    """A mistyped name makes an episode of one row, which runs on from or into its neighbour."""
    is_alone = np.bincount(episodes)[episodes] == 1
    others = episodes[~is_alone]
    if not is_alone.any() or np.count_nonzero(np.diff(others)) >= max(len(np.unique(others)), 1):
        return  # in interleaved episodes, neighbours say nothing
    changes = np.diff(episodes) != 0
    runs_on = changes & ~over[:-1] & (np.diff(steps) == 1)
    is_beside_one = is_alone[:-1] | is_alone[1:]
    suspects = runs_on & is_beside_one
    if (runs_on & ~is_beside_one).any() or suspects.sum() * 2 > changes.sum():
        # Episodes often end unmarked in this file, so it takes a row inside one, or a like name.
        is_inside = np.append(False, episodes[:-2] == episodes[2:]) & is_alone[:-1]
        for row in np.flatnonzero(suspects & ~is_inside).tolist():
            pair = (names[each] for each in episodes[row : row + 2])
            suspects[row] = is_alone[row] != is_alone[row + 1] and _are_alike(*pair)
    if suspects.any():
        row = int(suspects.argmax())
        stray, beside = (row, row + 1) if is_alone[row] else (row + 1, row)
        raise sheet.error(
            stray,
            f"this is the only row of its episode, and it seems to belong with "
            f"{sheet.place(beside)}. Correct its name, or mark {sheet.place(row)} as truncated.",
        )


def _are_alike(one: str, other: str) -> bool:
    """Names that differ in a number are of different episodes."""
    short, long = sorted((one, other), key=len)
    is_part = len(short) > 3 and re.search(rf"{re.escape(short)}(?!\d)", long) is not None
    if is_part and not short[0].isdigit():
        return True
    has_same_numbers = re.findall(r"\d+", one) == re.findall(r"\d+", other)
    return has_same_numbers and difflib.SequenceMatcher(None, one, other).ratio() > 0.8


def _episodes_by_their_ends(sheet: Sheet, over: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """An episode starts after a row that is `over`, and wherever the step count starts again."""
    starts = over[:-1] | (np.diff(steps) < 0)
    for index, name in enumerate(sheet.names):
        if index in sheet.used or not _NAMES_AN_EPISODE.fullmatch(loosely(name)):
            continue
        labels, _ = sheet.labels_at(index)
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
