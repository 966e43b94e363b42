"""The rows of one sheet as steps, checked against the env's spaces."""

from collections.abc import Callable

import numpy as np

from rollyard.core.errors import InputError
from rollyard.data import columns
from rollyard.data.columns import (
    ACTION,
    MASK,
    NEXT_OBS,
    PROBABILITY,
    REWARD,
    SpaceColumns,
    loosely,
    stem_of,
)
from rollyard.data.dataset import OfflineDataset, jumps
from rollyard.data.episodes import end_flags, in_order
from rollyard.data.served import answered_rows
from rollyard.data.sheet import Sheet
from rollyard.data.unused import unused_columns
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder

# Of the range: a log may have rounded an action that lay on a bound.
_ROUNDING = 1e-3
# In ranges past a bound. No sample gets so far, but a code for a missing value does.
_FARTHEST_SAMPLE = 10
_LARGEST = float(np.finfo(np.float32).max)


def steps_in(
    sheet: Sheet, encoder: ObservationEncoder, decoder: ActionDecoder, has_rewards: bool
) -> tuple[OfflineDataset, list[str]]:
    """The steps in order, and the names of the columns that are not used."""
    seen = columns.observation_columns(encoder)
    for name in seen.names:  # so that no other role takes a field's column, such as `obs.next`
        sheet.find(name)
    acted = _spelled(sheet, ACTION, lambda root: columns.action_columns(decoder, root))
    acted = acted or columns.action_columns(decoder)
    reached = _spelled(sheet, NEXT_OBS, lambda root: columns.observation_columns(encoder, root))
    reward = _reward_column(sheet) if has_rewards else None
    _require_columns(sheet, reward, seen.names + acted.names + (reached.names if reached else []))
    sheet.require_one_decimal_mark()
    sheet.find(PROBABILITY[0])  # `record` writes it for estimates from logs, which an env replaces
    terminated, over = end_flags(sheet)
    rewards = np.zeros(sheet.size)
    if reward is not None:
        rewards = sheet.numbers(reward)
        is_waiting = np.zeros(sheet.size, bool)
        if sheet.declared:
            is_waiting = np.isnan(rewards) & answered_rows(~np.isnan(rewards))
        sheet.require(reward, is_waiting | (np.abs(rewards) < _LARGEST), "a finite number")
    features, gaps = columns.to_features(encoder, _values(sheet, seen)), np.zeros(sheet.size, bool)
    if reached:
        next_features = columns.to_features(encoder, _values(sheet, reached, terminated))
        gaps = jumps(features, next_features)
    order, ends = in_order(sheet, over, gaps)
    raw_actions = decoder.to_raw_actions(_values(sheet, acted)).astype(np.float32)
    masks = _masks(sheet, decoder, raw_actions)
    features = features[order]
    following = np.arange(sheet.size) + ~ends
    next_features = next_features[order] if reached else features[following]
    steps = features, raw_actions[order], rewards[order], next_features
    dataset = OfflineDataset(*steps, ~ends | bool(reached), terminated[order], ends, masks[order])
    return _without_waiting_episodes(sheet, dataset), unused_columns(sheet, order, dataset)


def _without_waiting_episodes(sheet: Sheet, dataset: OfflineDataset) -> OfflineDataset:
    """A served log may have decisions whose rewards have not come."""
    if not (is_waiting := np.isnan(dataset.rewards)).any():
        return dataset
    episodes = np.cumsum(dataset.ends) - dataset.ends
    waiting = np.unique(episodes[is_waiting])
    sheet.notices.append(f"dataset: {len(waiting):,} episodes lack a reward, and are left out.")
    return dataset.at(~np.isin(episodes, waiting))


def _spelled(
    sheet: Sheet, roots: tuple[str, ...], columns_of: Callable[[str], SpaceColumns]
) -> SpaceColumns | None:
    """The columns under the first of `roots` that the sheet has any of."""
    taken = {None, *sheet.used}
    for wanted in map(columns_of, roots):
        if any(sheet.find(name) not in taken for name in wanted.names):
            return wanted
    return None


def _reward_column(sheet: Sheet) -> str:
    for name in REWARD:
        if (index := sheet.find(name)) is not None:
            if loosely(sheet.names[index]) != name and sheet.find(f"{name}_1") is not None:
                raise InputError(
                    f"{sheet.file} has several rewards for each step, from {sheet.names[index]} "
                    "on. Add their sum as a column named reward."
                )
            return name
    return REWARD[0]


def _require_columns(sheet: Sheet, reward: str | None, names: list[str]) -> None:
    if missing := [name for name in filter(None, [reward, *names]) if sheet.find(name) is None]:
        raise InputError(
            f"{sheet.file} lacks the columns {', '.join(missing):.300}, which this env needs. "
            f"It has {', '.join(sheet.names):.300}. Add or rename them."
        )
    stems = set(map(stem_of, names))
    for index, name in enumerate(sheet.names):
        if index not in sheet.used and stem_of(name) in stems:
            raise InputError(
                f"{sheet.file} has the column {name}, which this env's spaces have no place for. "
                "Check that it was logged on this env, with these wrappers."
            )


def _values(sheet: Sheet, wanted: SpaceColumns, unneeded: np.ndarray | None = None) -> np.ndarray:
    """[rows, numbers]. In the `unneeded` rows, a cell may hold anything."""
    values, clipped = np.empty((sheet.size, len(wanted.names))), np.zeros(sheet.size, bool)
    for index, (name, low, high, whole) in enumerate(zip(*wanted, strict=True)):
        given = sheet.numbers(name)
        inside = given.clip(max(low, -_LARGEST), min(high, _LARGEST))
        slack = _ROUNDING * (high - low) if np.isfinite(high - low) and not whole else 0
        fits = (np.abs(given - inside) <= slack) & ~(whole & (inside % 1 > 0))
        expected = "a whole number" if whole else "a finite number"
        if np.isfinite([low, high]).any():
            expected += f" from {low:g} to {high:g}"
            if not (whole or fits.all()):  # only a continuous action has such bounds
                is_sample = _could_be_samples(given, inside, high - low)
                clipped, fits = clipped | (is_sample & ~fits), fits | is_sample
                expected += ", in the env's units. If the env clipped it, clip it in the logs"
        sheet.require(name, fits if unneeded is None else fits | unneeded, expected)
        values[:, index] = np.where(fits, inside, np.clip(0, low, high))
    if clipped.any():
        sheet.notices.append(
            f"dataset: in {clipped.sum():,} of the {sheet.size:,} rows of {sheet.file}, an action "
            "lies past a bound. It is read as that bound, as the env takes it."
        )
    return values


def _could_be_samples(given: np.ndarray, inside: np.ndarray, span: float) -> np.ndarray:
    """Which actions a noisy policy could have drawn. None could if the units seem to be others."""
    is_number = np.abs(given) < _LARGEST
    if not is_number.all():
        return is_number
    span = span if np.isfinite(span) else float(np.ptp(inside))
    beyond = np.abs(given - inside)
    is_normalized = -1 <= given.min() < -0.9 and 0.9 < given.max() <= 1
    if is_normalized or np.median(beyond) > span:
        return np.zeros(len(given), bool)
    is_near: np.ndarray = beyond <= _FARTHEST_SAMPLE * span
    return is_near


def _masks(sheet: Sheet, decoder: ActionDecoder, raw_actions: np.ndarray) -> np.ndarray:
    """[rows, options], or [rows, 0]. A mask that is a field of the observation is read as that."""
    keys = {loosely(name) for at, name in enumerate(sheet.names) if at not in sheet.used}
    for root in MASK if decoder.num_options else ():
        *names, one_more = (f"{root}_{option}" for option in range(decoder.num_options + 1))
        if keys.issuperset(map(loosely, names)) and loosely(one_more) not in keys:
            masks = np.column_stack([sheet.flags(name) for name in names])
            taken = decoder.options_taken(raw_actions)
            if not (is_allowed := np.take_along_axis(masks, taken, axis=1).all(axis=1)).all():
                raise sheet.error(
                    int(is_allowed.argmin()),
                    f"{root} forbids this row's action. Log the mask that the action was chosen "
                    "under, with true for what is allowed.",
                )
            return masks
    return np.zeros((sheet.size, 0), bool)
