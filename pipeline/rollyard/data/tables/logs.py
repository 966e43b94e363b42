"""A table as the episodes that are learned from and estimated on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollyard.config.columns import Columns
from rollyard.core.errors import InputError
from rollyard.data import columns
from rollyard.data.dataset import OfflineDataset
from rollyard.data.reading import MAX_FEATURES
from rollyard.data.served import answered_rows
from rollyard.data.sheet import Cells, Sheet
from rollyard.data.tables import kinds, masks
from rollyard.data.tables.order import mixed, order_of, row_hashes
from rollyard.data.tables.table import Table
from rollyard.environment.spaces.layout import LARGEST, Layout, key_of

_NEIGHBOURS = 32


@dataclass(frozen=True)
class Logs:
    """The episodes are in the order of their keys, whatever the order of the file."""

    layout: Layout
    steps: OfflineDataset
    values: np.ndarray  # [rows, observed columns]
    probabilities: np.ndarray  # of each logged action, or NaN. A continuous one has a density.
    keys: np.ndarray  # of each episode: a hash of its name, which decides what it is used for
    fingerprints: np.ndarray  # of each episode: a hash that tells it again in another file
    notices: tuple[str, ...] = ()

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(np.flatnonzero(self.steps.ends), prepend=-1)

    @property
    def returns(self) -> np.ndarray:
        return self.sums(self.steps.rewards)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Of a number for each row, over each episode."""
        lengths = self.lengths
        return np.add.reduceat(values.astype(float), np.cumsum(lengths) - lengths)

    def times(self) -> np.ndarray:
        """How many rows of its episode come before each."""
        lengths = self.lengths
        return np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)

    def only(self, is_kept: np.ndarray) -> "Logs":
        """`is_kept` has a flag for each episode."""
        rows = is_kept.repeat(self.lengths)
        by_row = self.steps.at(rows), self.values[rows], self.probabilities[rows]
        return Logs(self.layout, *by_row, self.keys[is_kept], self.fingerprints[is_kept])


def read_logs(paths: Sequence[str], settings: Columns, layout: Layout | None = None) -> Logs:
    """With a policy's `layout`, the cells must be such as that policy can read."""
    table = Table(paths, settings)
    observed, acted = (_cells(table, part, layout) for part in ("observation", "action"))
    rewards = np.concatenate([_rewards_in(table, sheet) for sheet in table.sheets])
    for sheet in table.sheets:
        sheet.require_one_decimal_mark([*observed, *acted, *_numeric_names(table, sheet)])
    layout = layout or _layout_for(table, observed, acted)
    if table.size * layout.num_features > MAX_FEATURES:
        raise InputError(
            f"{table.size:,} rows of {layout.num_features:,} features, with one for each category, "
            f"are past the limit of {MAX_FEATURES:,} numbers. Leave some rows or columns out."
        )
    values, actions = _values(table, layout, observed, acted)
    notices, known = list(table.notices), layout.observations + layout.actions
    for column, own in zip(known, [*values.T, *actions.T], strict=True):
        notices += kinds.misspellings(table, column, own)
    for column in layout.observations:
        notices += (
            kinds.merged_with_empty(column, observed[column.name])
            if column.name in observed
            else []
        )
    raw_actions = layout.raw_actions(actions)
    layout, flags = _masks(table, layout, raw_actions)
    chances = np.concatenate([_probabilities_in(table, sheet, layout) for sheet in table.sheets])

    contents = row_hashes(values, actions, rewards[:, None])
    rows, ends, terminated, keys, of_order = order_of(table, contents)
    features = layout.features(values[rows])
    outcomes = rewards[rows], *_next_features(table, layout, features, rows, ends), terminated
    steps = OfflineDataset(features, raw_actions[rows], *outcomes, ends, flags[rows])
    hashes = keys, _fingerprints(contents, rows, ends)
    logs = Logs(layout, steps, values[rows], chances[rows], *hashes)
    logs, of_rewards = _with_rewards(table, logs, rows)

    notices += [*of_order, *of_rewards, *(text for sheet in table.sheets for text in sheet.notices)]
    if unused := ", ".join(table.unused_columns()):
        notices.append(f"dataset: these columns are not used: {unused:.500}.")
    return replace(logs, notices=tuple(notices))


def _cells(table: Table, part: str, layout: Layout | None) -> dict[str, Cells]:
    """By the name in the file. The policy of an env takes the named columns in order."""
    names = given = dict(table.settings)[part]
    if layout is not None:
        known = layout.observations if part == "observation" else layout.actions
        names = [column.name for column in known]
        if layout.env_spaces is not None and len(given) == len(names):
            names = given
        elif given and set(map(columns.loosely, given)) != set(map(columns.loosely, names)):
            raise InputError(
                f"columns.{part} is {', '.join(given):.300}, and the policy's {part} is "
                f"{', '.join(names):.300}. The two must agree."
            )
    return {name: table.cells(name, f"the {part}") for name in names or table.names_for(part)}


def _layout_for(table: Table, observed: dict[str, Cells], acted: dict[str, Cells]) -> Layout:
    used = set(map(columns.loosely, [*observed, *acted]))
    for key in ("categorical", "continuous"):
        for name in dict(table.settings)[key]:
            if columns.loosely(name) not in used:
                raise InputError(f"columns.{key}: {name} is neither observed nor an action.")
    observations = [kinds.column_for(table, *each, is_action=False) for each in observed.items()]
    actions = [kinds.column_for(table, *each, is_action=True) for each in acted.items()]
    if len(actions) == 1:
        actions = [masks.with_masked_actions(table, actions[0])]
    return Layout(tuple(observations), tuple(sorted(actions, key=lambda each: not each.categories)))


def _values(
    table: Table, layout: Layout, observed: dict[str, Cells], acted: dict[str, Cells]
) -> list[np.ndarray]:
    both = []
    for known, cells in ((layout.observations, observed), (layout.actions, acted)):
        names = list(cells) if layout.env_spaces else [column.name for column in known]
        read = [
            kinds.values_in(table, replace(column, name=name), cells[name], cells is acted)
            for column, name in zip(known, names, strict=True)
        ]
        both.append(np.column_stack(read))
    return both


def _numeric_names(table: Table, sheet: Sheet) -> list[str]:
    return list(filter(None, (table.name_in(sheet, part) for part in ("reward", "probability"))))


def _rewards_in(table: Table, sheet: Sheet) -> np.ndarray:
    """NaN for an empty cell."""
    name = str(table.name_in(sheet, "reward"))
    rewards, is_empty = _numbers_in(sheet, name)
    sheet.require(name, is_empty | (np.abs(rewards) < LARGEST), "a finite number")
    return rewards


def _probabilities_in(table: Table, sheet: Sheet, layout: Layout) -> np.ndarray:
    if (name := table.name_in(sheet, "probability")) is None:
        return np.full(sheet.size, np.nan)
    probabilities, is_empty = _numbers_in(sheet, name)
    most, expected = 1 + 1e-6, "above 0 and at most 1: the probability of the action that was taken"
    if layout.decoder.num_continuous:
        most, expected = LARGEST, "above 0: the density at the action that was taken"
    sheet.require(name, is_empty | ((probabilities > 0) & (probabilities <= most)), expected)
    return probabilities


def _numbers_in(sheet: Sheet, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Also returns which cells are empty."""
    cells = sheet.cells(name)
    return cells.numbers, np.array([*(key_of(text) == "" for text in cells.texts), False])[
        cells.labels
    ]


def _masks(table: Table, layout: Layout, raw_actions: np.ndarray) -> tuple[Layout, np.ndarray]:
    named = [masks.mask_in(table, sheet, layout) for sheet in table.sheets]
    if not any(named):
        if layout.mask is not None:
            raise InputError(
                "The policy acts under masks, and these logs have none. Set columns.mask."
            )
        return layout, np.zeros((table.size, 0), bool)
    flags = np.concatenate(
        [masks.flags_in(*each, layout) for each in zip(table.sheets, named, strict=True)]
    )
    taken = layout.decoder.options_taken(raw_actions)
    if not (is_allowed := np.take_along_axis(flags, taken, axis=1).all(axis=1)).all():
        raise table.error(
            int(is_allowed.argmin()),
            "the mask forbids this row's action. Log the mask that the action was chosen under, "
            "with true for what is allowed.",
        )
    return replace(layout, mask=layout.mask or next(filter(None, named))), flags


def _next_features(
    table: Table, layout: Layout, features: np.ndarray, rows: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Also returns which are known. After an episode's end they are only if columns hold them."""
    next_features, has_next = features[np.arange(len(rows)) + ~ends], ~ends
    if (reached := _next_values(table, layout)) is not None:
        is_given = ends & np.isfinite(reached[rows]).all(axis=1)
        next_features[is_given] = layout.features(reached[rows[is_given]])
        has_next |= is_given
    return next_features, has_next


def _next_values(table: Table, layout: Layout) -> np.ndarray | None:
    """Where the observation is numbers under the names of `record`, and the next one is too."""
    for root in columns.NEXT_OBS:
        names = [re.sub(r"(?i)^obs(ervations?)?", root, each.name) for each in layout.observations]
        has_all = all(
            name.startswith(root) and sheet.find(name) is not None
            for name in names
            for sheet in table.sheets
        )
        if has_all and not any(column.categories for column in layout.observations):
            return np.column_stack([table.cells(name, "").numbers for name in names])
    return None


def _fingerprints(contents: np.ndarray, rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Where equal episodes are common, only the rows before one in the file can tell it apart."""
    firsts = np.flatnonzero(np.roll(ends, 1))
    fingerprints = np.add.reduceat(contents[rows], firsts)
    if len(np.unique(fingerprints)) < 0.999 * len(fingerprints):
        for distance in range(1, _NEIGHBOURS):
            fingerprints = mixed(fingerprints) + contents[np.maximum(rows[firsts] - distance, 0)]
    return mixed(fingerprints)


def _with_rewards(table: Table, logs: Logs, rows: np.ndarray) -> tuple[Logs, list[str]]:
    """The episodes whose rewards are known. `rows` are those of the table."""
    is_empty, choice = np.isnan(logs.steps.rewards), table.settings.empty_reward
    if not is_empty.any():
        return logs, []
    if choice == "zero":
        logs.steps.rewards[is_empty] = 0
        return logs, []
    if choice == "refuse":
        for sheet in table.sheets:
            _require_rewards(table, sheet)
    is_whole = logs.sums(is_empty) == 0
    if not is_whole.any():
        raise InputError("No episode has all of its rewards yet. Add them to the logs.")
    text = (
        f"{(~is_whole).sum():,} of the {len(is_whole):,} episodes lack a reward, and are left out"
    )
    return logs.only(is_whole), [
        f"dataset: {text}, such as that of {table.place(rows[is_empty].min())}."
    ]


def _require_rewards(table: Table, sheet: Sheet) -> None:
    name = str(table.name_in(sheet, "reward"))
    is_known = ~np.isnan(sheet.numbers(name))
    sheet.require(
        name,
        answered_rows(is_known) if sheet.declared else is_known,
        "a number. If an empty one means no reward, set columns.empty_reward to zero. If it is "
        "unknown, set that to skip, which leaves out its episode",
    )
