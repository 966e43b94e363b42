"""In place of a dataset, for an env that makes its own episodes from their seeds."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.data.language.layouts import Example
from rollyard.data.language.table import Table
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.policy.language_origin import Seen
from rollyard.storage.migrations import PromptSplit
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.split import Split


class Seeds(LanguageDataset):
    """All its cases are alike. What is held out is the seeds that they are played with."""

    has_rows = False

    @property
    def tables(self) -> dict[str, Table]:
        return {} if self._experiment.dataset is None else super().tables

    @functools.cached_property
    def overlap(self) -> np.ndarray:
        return np.zeros(0, bool)

    @functools.cached_property
    def split(self) -> Split:
        return Split(self._experiment.seed, [], [])

    @functools.cached_property
    def training_rows(self) -> np.ndarray:
        return np.zeros(1, np.int64)

    def training_cases(self, rows_taken: int = 0) -> Iterator[tuple[int, Case]]:
        return zip(itertools.count(rows_taken + 1), itertools.cycle(self._alike(1)))

    @functools.cached_property
    def selection(self) -> list[Case]:
        return self._alike(self._experiment.evaluation.periodic_episodes)

    @functools.cached_property
    def report(self) -> list[Case]:
        return self._alike(self._experiment.evaluation.episodes)

    @functools.cached_property
    def seen_at_start(self) -> Seen:
        return self._seen

    def _alike(self, count: int) -> list[Case]:
        example = self.table.at(0) if self.tables else Example("the env", "")
        return [Case(replace(example, key=key), (), ()) for key in range(count)]


def cases_of(
    experiment: Experiment,
    split: Split | PromptSplit | None = None,
    seen: Seen | None = None,
    tokenizer: Tokenizer | None = None,
) -> LanguageDataset:
    """A dataset whose rows are all the same only gives an env its prompt, as is usual in TRL."""
    dataset = LanguageDataset(experiment, split, seen, tokenizer)
    if experiment.env is None or experiment.evaluation.dataset is not None:
        return dataset
    if experiment.dataset is not None and len(np.unique(dataset.table.groups.keys)) > 1:
        return dataset
    return Seeds(experiment, split, seen, dataset.tokenizer)
