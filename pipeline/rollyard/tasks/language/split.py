"""Which rows of a dataset give the score, which choose a checkpoint, and which are trained on."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.config.schema import EvaluationSettings
from rollyard.core.errors import InputError
from rollyard.data.language import grouping
from rollyard.data.language.layouts import Example
from rollyard.data.language.table import Table
from rollyard.policy.language_origin import Seen, has_any
from rollyard.storage.migrations import PromptSplit, prompt_split

# Of the groups, at most these shares are kept from training.
_FOR_REPORT, _FOR_SELECTION = 0.2, 0.1


@dataclass(frozen=True)
class Split:
    """The keys of the groups that are kept from training. Any other row may be trained on.

    A policy keeps its split, so neither a later seed nor added rows change what is held out.
    """

    seed: int
    report: list[int]
    selection: list[int]

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Split | PromptSplit":
        return prompt_split(stored) or Split(**stored)

    def rows_in(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """For each row, whether it is for the report, and whether it is for the selection."""
        keys = table.groups.keys
        report, selection = (np.array(each, np.uint64) for each in (self.report, self.selection))
        return np.isin(keys, report), np.isin(keys, selection)


def new_split(
    table: Table,
    is_usable: np.ndarray,
    seen: Seen,
    seed: int,
    settings: EvaluationSettings,
) -> Split:
    """What the starting model's chain has `seen` is never in the report.

    The selection takes such groups only if there are no others.
    """
    keys, rows = table.groups.keys, np.flatnonzero(is_usable & ~table.groups.is_opening)
    count = len(np.unique(keys[rows]))
    for_selection = min(settings.periodic_episodes, max(int(_FOR_SELECTION * count), 1))
    for_report = min(settings.episodes, max(int(_FOR_REPORT * count), 2))
    if settings.dataset is not None:
        for_report = 0
    if count <= for_report + for_selection:
        others = "" if is_usable.all() else " that evaluation.dataset lacks"
        raise InputError(
            f"dataset: it has {count} distinct prompts{others}, and at least "
            f"{for_report + for_selection + 1} are needed, since some are held out. Add more."
        )
    ranks, report, selection = _ranks(keys, seed), list[int](), list[int]()
    for group in table.by_group(rows[~np.isin(keys[rows], seen.trained_on)], ranks):
        if len(report) == for_report and len(selection) == for_selection:
            break
        if was_met(group, seen.trained_on):
            continue
        if len(report) < for_report and not was_met(group, seen.chosen_by):
            report.append(group[0].key)
        elif len(selection) < for_selection:
            selection.append(group[0].key)
    if len(report) < min(for_report, 2):
        raise InputError(
            "dataset: the starting model, or one before it, was trained on nearly all of it, so "
            "nothing is left for a score. Add new rows, or give an evaluation.dataset."
        )
    if len(selection) < for_selection:
        taken = {*report, *selection}
        rest = (group[0].key for group in table.by_group(rows, ranks) if group[0].key not in taken)
        selection += itertools.islice(rest, for_selection - len(selection))
    return Split(seed, report, selection)


def was_met(group: Sequence[Example], keys: np.ndarray) -> bool:
    return bool(len(keys)) and any(
        has_any(keys, grouping.possible_keys(example)) for example in group
    )


def keys_to_remember(examples: Iterable[Example]) -> np.ndarray:
    return np.unique(np.fromiter(map(grouping.key_to_remember, examples), np.uint64))


def _ranks(keys: np.ndarray, seed: int) -> np.ndarray:
    """Another order of the keys for each seed. Keys are random, so a multiplication mixes them."""
    offset, factor = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    ranks: np.ndarray = (keys ^ offset) * (factor | np.uint64(1))
    return ranks
