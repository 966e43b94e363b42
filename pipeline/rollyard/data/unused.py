"""The columns of a sheet that were not read. One that bears on the result is refused."""

import re

import numpy as np

from rollyard.core.errors import InputError
from rollyard.data.columns import stem_of
from rollyard.data.dataset import OfflineDataset
from rollyard.data.sheet import Sheet

_OTHERWISE = "If it means something else, rename it or leave it out."
_END = re.compile(
    r"(^|_)(is)?(dones?|termina\w+|trunc\w*|timed?_?outs?|time_?limits?|game_?over|ended|finished"
    r"|(is_?)?last(_step)?$|(episode|ep|traj)_?(end|over)s?|end_of_\w+|ends?$|cut(_off)?$|absorbing)"
    r"($|_)"
)
_START = re.compile(r"(is_?)?(first(_step)?|reset|new_episode|(episode_?|ep_)?starts?)")
_NEXT = re.compile(
    r"((next|new|final|terminal)_?(obs|observations?|states?)|(obs|states?)_(next|new|prime|tp_1))"
    r"(_.*)?"
)
_MASK = re.compile(
    r"((.*_)?(action|act|legal|valid|loss)_?|infos?_|obs_)?masks?"
    r"|(.*_)?(il|in)?(legal|valid|avail|available|allowed)_?(actions?|moves?)"
)
_WEIGHT = re.compile(
    r"((sample|sampling|importance|is|row|step|loss|episode)_?)?weights?|(is_?)?(valid|padding)"
)
_DISCOUNT = re.compile(r"discounts?(_factor)?|gamma")
_STEP = re.compile(r"t|(time_?|env_|episode_)?steps?(_(id|idx|index|no|number))?|frame_index")


def unused_columns(sheet: Sheet, order: np.ndarray, dataset: OfflineDataset) -> list[str]:
    """Their names, with one for all the numbers of an array. `dataset` has the rows in `order`."""
    names = []
    unused = [(at, name) for at, name in enumerate(sheet.names) if at not in sheet.used]
    for index, name in [*unused, *((None, name) for name in sheet.lists)]:
        if index is not None and sheet.is_blank(index) and not name.strip():
            continue
        if fault := _why_it_matters(sheet, index, stem_of(name), order, dataset):
            raise InputError(f"{sheet.file} has the column {name.strip()}, {fault} {_OTHERWISE}")
        names.append(name.strip() or "one without a name")
    stems = [re.sub(r"_\d+$", "_*", name) for name in names]
    return list(
        dict.fromkeys(s if stems.count(s) > 1 else n for s, n in zip(stems, names, strict=True))
    )


def _why_it_matters(
    sheet: Sheet, index: int | None, key: str, order: np.ndarray, dataset: OfflineDataset
) -> str | None:
    """`index` is None for a column of lists. One that repeats what is known does not matter."""
    ends = dataset.ends

    def varies(rows: np.ndarray | slice, most_values: float = np.inf) -> bool:
        if index is None:
            return most_values == np.inf
        labels, values = sheet.labels_at(index)
        return len(values) <= most_values and len(np.unique(labels[order][rows])) > 1

    if _NEXT.fullmatch(key.removeprefix("infos_").removeprefix("info_")):
        fault = "which seems to hold next observations. Name it as `obs` is, with `next_obs`."
        return None if dataset.has_next.all() else fault
    if _MASK.fullmatch(key) and not dataset.masks.size and varies(~ends):
        return (
            "which seems to be a mask. An action mask is named action_mask, and has a flag for "
            "each option of each discrete action."
        )
    if _WEIGHT.fullmatch(key) and varies(slice(None)):
        return (
            "which seems to weigh the rows, and every row counts alike here. Repeat or drop rows."
        )
    if _DISCOUNT.fullmatch(key) and varies(~ends):
        return "which changes within episodes, and params.gamma discounts every step alike."
    is_flag_of_ends = _END.search(key) and varies(~ends, 2)
    if is_flag_of_ends or (_START.fullmatch(key) and varies(~np.roll(ends, 1), 2)):
        return (
            "which seems to part episodes that the other columns do not. Mark each episode's last "
            "step as terminated, or as truncated for a time limit."
        )
    if _STEP.fullmatch(key) and index is not None and sheet.find("step") is None:
        steps = sheet.numbers_at(index)[order]
        if (steps % 1 == 0).all() and (np.diff(steps) < 0)[~ends[:-1]].any():
            return "which goes back within an episode. If it counts the steps, name it step."
    return None
