"""An experiment's examples: those that train, those that choose, and those that give the score."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, errors_about
from rollyard.data.language import grouping
from rollyard.data.language.layouts import TRL_COLUMNS, Example, Form, RowOptions
from rollyard.data.language.sources import FOR_SCORING, FOR_TRAINING
from rollyard.data.language.table import Table, read_table
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.policy.language_origin import Seen, has_any
from rollyard.seeds import Draws, generator
from rollyard.storage.migrations import PromptSplit
from rollyard.tasks.language.cases import Case, Encoder
from rollyard.tasks.language.models import starting_model
from rollyard.tasks.language.spec import REWARD, params_of, spec_of
from rollyard.tasks.language.split import Split, keys_to_remember, new_split, was_met

# Of a group of pairs that only begin alike, so many are scored.
_MOST_OF_A_GROUP = 16


class LanguageDataset:
    """Rows stay on the disk, and become tokens when they are needed.

    Args:
        split: by default the one that the experiment's training has.
        seen: what must not give the score, by default all that the starting model has met.
        tokenizer: by default the starting model's.
    """

    has_rows = True

    def __init__(
        self,
        experiment: Experiment,
        split: Split | PromptSplit | None = None,
        seen: Seen | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self._experiment, self._spec, self._split = experiment, spec_of(experiment), split
        self.tokenizer = tokenizer or Tokenizer(starting_model(experiment))
        self._seen = seen or Seen.load(self.tokenizer.source.folder)
        self.encoder = Encoder(experiment, self.tokenizer)
        self.trained_on = 0  # held-out prompts that `report` has left out for that reason
        self.warnings: list[str] = []  # where `report` had to keep those

    @functools.cached_property
    def table(self) -> Table:
        assert self._experiment.dataset is not None
        return self._read("dataset", self._experiment.dataset, FOR_TRAINING, self._spec.form)

    @functools.cached_property
    def held_out(self) -> Table | None:
        """That of `evaluation.dataset`."""
        if (given := self._experiment.evaluation.dataset) is None:
            return None
        form = "prompts" if self._spec.measure == REWARD else self._spec.form
        return self._read("evaluation.dataset", given, FOR_SCORING, form)

    @property
    def tables(self) -> dict[str, Table]:
        held_out = {} if self.held_out is None else {"evaluation.dataset": self.held_out}
        return {"dataset": self.table} | held_out

    @property
    def columns(self) -> list[str]:
        """Those that a reward may read."""
        names = (name for table in self.tables.values() for name in table.columns)
        return [name for name in dict.fromkeys(names) if name != "prompt"]

    @functools.cached_property
    def overlap(self) -> np.ndarray:
        """For each row, whether its conversation is in `evaluation.dataset`. None is trained on."""
        is_shared = np.zeros(len(self.table), bool)
        if self.held_out is not None:
            # What is common in a small file may be one conversation of the dataset.
            examples = (replace(example, depth=0) for example in self.held_out)
            each = itertools.chain.from_iterable(map(grouping.possible_keys, examples))
            keys, groups = np.unique(np.fromiter(each, np.uint64)), self.table.groups
            for index in np.flatnonzero(np.isin(groups.keys, keys)):
                is_shared[index] = has_any(keys, [grouping.key_to_remember(self.table.at(index))])
        return is_shared

    @functools.cached_property
    def split(self) -> Split | PromptSplit:
        seed, settings = self._experiment.seed, self._experiment.evaluation
        # A kept split says nothing of a dataset that has none of its conversations.
        if self._split:
            is_reported, is_selecting = self._split.rows_in(self.table)
            if (is_selecting if self.held_out else is_reported).any():
                return self._split
        return new_split(self.table, ~self.overlap, self._seen, seed, settings)

    @functools.cached_property
    def training_rows(self) -> np.ndarray:
        is_reported, is_selecting = self._parts
        if not len(rows := np.flatnonzero(~(is_reported | is_selecting | self.overlap))):
            raise InputError("dataset: all of its rows are held out. Add rows to train on.")
        return rows

    def training_cases(self, rows_taken: int = 0) -> Iterator[tuple[int, Case]]:
        """Without end, each with the number of rows taken so far. The seed orders each epoch."""
        rows, since_last_case = self.training_rows, 0
        first_epoch, at = divmod(rows_taken, len(rows))
        for epoch in itertools.count(first_epoch):
            rng = generator(self._experiment.seed, Draws.MINIBATCHES, 0, epoch)
            for index in rows[rng.permutation(len(rows))[at:]]:
                rows_taken, since_last_case = rows_taken + 1, since_last_case + 1
                if (case := self.encoder(self.table.at(index))) is not None:
                    since_last_case = 0
                    yield rows_taken, case
                elif since_last_case > 2 * len(rows):
                    raise InputError(
                        "dataset: every row to train on is too long. Raise params.max_length, or "
                        "set params.too_long to cut."
                    )
            at = 0

    @functools.cached_property
    def selection(self) -> list[Case]:
        rows = np.flatnonzero(self._parts[1] & ~self.overlap)
        groups = self.table.by_group(rows, self.table.groups.keys)
        return self._cases(groups, "periodic evaluation", least=1)

    @functools.cached_property
    def report(self) -> list[Case]:
        """In the order of their keys, so that every seed is scored on the same part of one file."""
        table = self.held_out or self.table
        rows = np.arange(len(table)) if self.held_out else np.flatnonzero(self._parts[0])
        met, most = self._met_before_the_score(), self._experiment.evaluation.episodes
        fresh: list[list[Example]] = []
        for group in table.by_group(rows, table.groups.keys):
            if len(fresh) == most:
                break
            if was_met(group, met):
                self.trained_on += 1
            else:
                fresh.append(group)
        if len(fresh) < 2 and isinstance(self._split, PromptSplit) and not self.held_out:
            # Or its run could never finish.
            self.trained_on, self.warnings = 0, [self._split.leak_warning]
            fresh = list(itertools.islice(table.by_group(rows, table.groups.keys), most))
        return self._cases(fresh, "the score", least=2)

    @functools.cached_property
    def seen_at_start(self) -> Seen:
        """What the model has met before its first update."""
        return self._seen | Seen(chosen_by=keys_to_remember([c.example for c in self.selection]))

    @property
    def makes_pairs(self) -> bool:
        """Whether the reward has to make the pairs, from completions of the starting model."""
        return self._spec.form == "pairs" and self.table.form == "prompts"

    @property
    def is_model_labelled(self) -> bool:
        """Whether a judge gives the score, or any model makes the pairs that it is on."""
        rewards = self._experiment.reward
        has_judge = any(reward.judge and reward.weight for reward in rewards)
        if self._spec.measure == REWARD:
            return has_judge
        has_model = any(reward.model_name and reward.weight for reward in rewards)
        return has_model and (self.held_out or self.table).form == "prompts"

    @functools.cached_property
    def _parts(self) -> tuple[np.ndarray, np.ndarray]:
        return self.split.rows_in(self.table)

    def _met_before_the_score(self) -> np.ndarray:
        seen = self._seen
        if isinstance(self._split, PromptSplit) and self.split is self._split:
            is_met = self._split.rows_met(self._parts[0], self.held_out, self.overlap)
            seen |= Seen(keys_to_remember(map(self.table.at, np.flatnonzero(is_met))))
        return np.union1d(seen.trained_on, seen.chosen_by)

    def _read(self, key: str, given: str | list[str], splits: Sequence[str], form: Form) -> Table:
        experiment = self._experiment
        reading = RowOptions(
            form,
            has_template=bool(self.tokenizer.inner.chat_template),
            wraps_plain_text=bool(
                experiment.chat_template or experiment.chat_template_kwargs or experiment.tools
            ),
            columns=TRL_COLUMNS | {"label"} if params_of(experiment).layouts == "trl" else None,
            is_for_an_env=experiment.env is not None,
        )
        with errors_about(key):
            return read_table(given, splits, reading, can_label=bool(experiment.reward))

    def _cases(self, groups: Iterable[list[Example]], use: str, least: int) -> list[Case]:
        examples: list[Example] = []
        for group in groups:
            most = _MOST_OF_A_GROUP if grouping.is_known_by_words(group[0]) else None
            examples += map(grouping.without_common_turns, group[:most])
        cases = [case for case in map(self.encoder, examples) if case is not None]
        if (count := len({case.example.key for case in cases})) < least:
            left_out = " The others are too long." if len(cases) < len(examples) else ""
            if self.trained_on:
                left_out += " The model, or one before it, was trained on the others."
            raise InputError(
                f"dataset: {use} needs {least} or more distinct prompts, and has {count}."
                f"{left_out} Add rows to the dataset or to evaluation.dataset."
            )
        return cases
