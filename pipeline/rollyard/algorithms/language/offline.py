"""The trainers that learn from a dataset: SFT, reward models, DPO, IPO and ILQL."""

import functools
import hashlib
from pathlib import Path

import numpy as np

from rollyard.algorithms.language.learner import UpdateStep
from rollyard.algorithms.language.objectives import Sample
from rollyard.algorithms.language.trainer import LanguageTrainer, Metrics
from rollyard.config.schema import Experiment
from rollyard.nn.language.packing import Tokens
from rollyard.seeds import Episodes
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.spec import spec_of


class SFTTrainer(LanguageTrainer):
    def learn(self) -> Metrics:
        rows = [row for case in self.next_cases(self.params.batch_size) for row in case.rows]
        weight = 1 / sum(len(row.targets) for row in rows)
        return self.update([[Sample(row, weight)] for row in rows])[1]


class ILQLTrainer(LanguageTrainer):
    """Rewards are standardised over the dataset, so that `beta` means the same at any scale."""

    @functools.cached_property
    def _mean_and_deviation(self) -> tuple[float, float]:
        examples = map(self.dataset.table.at, self.dataset.training_rows)
        rewards = np.array([example.reward for example in examples], np.float64)
        if rewards.min() == rewards.max():
            self.notices["equal"] = "Every row has the same reward, so ILQL can only imitate them."
            return rewards[0], 1.0
        return rewards.mean(), rewards.std()

    def learn(self) -> Metrics:
        cases, (mean, deviation) = self.next_cases(self.params.batch_size), self._mean_and_deviation
        rows = [case.rows[0] for case in cases]
        if not self.steps:
            self.learners.tell("calibrate", rows)
        weight = 1 / sum(len(row.targets) for row in rows)
        rewards = (np.array([case.example.reward for case in cases], np.float64) - mean) / deviation
        each = zip(rows, rewards.tolist(), strict=True)
        return self.update([[Sample(row, weight, reward=reward)] for row, reward in each])[1]


class PreferenceTrainer(LanguageTrainer):
    """What the starting model gives for an example never changes, so it is computed once.

    That is its log-probabilities, and where the reward makes the pairs, the pair itself.
    """

    saved_attributes = "references", "pairs"

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self._needs_reference = not spec_of(experiment).is_reward_model
        # Both are by `_digest_of` a case, so they hold also after the dataset has changed.
        self.references: dict[str, list[float]] = {}  # the sums over the two completions
        self.pairs: dict[str, tuple[Tokens, ...]] = {}  # empty where all completions tied

    def learn(self) -> Metrics:
        cases, metrics = self.next_cases(self.params.batch_size), {}
        names = list(map(_digest_of, cases))
        if self.dataset.makes_pairs:
            both = zip(names, cases, strict=True)
            self._make_pairs({name: case for name, case in both if name not in self.pairs})
            metrics["train/equal_groups"] = float(np.mean([not self.pairs[n] for n in names]))
        pairs = [
            (name, rows)
            for name, case in zip(names, cases, strict=True)
            if (rows := self.pairs.get(name, case.rows))
        ]
        is_new = self._needs_reference and any(name not in self.references for name, _ in pairs)
        units = [[Sample(row, 1 / len(pairs)) for row in rows] for _, rows in pairs]
        if self._needs_reference and not is_new:
            for (name, _), unit in zip(pairs, units, strict=True):
                for sample, total in zip(unit, self.references[name], strict=True):
                    sample.reference = np.array([total])  # only its sum is used
        passed, update_metrics = self.update(units, UpdateStep(computes_reference=is_new))
        for (name, _), each in zip(pairs if is_new else [], passed, strict=False):
            self.references[name] = [float(row.sum()) for row in each.reference or ()]
        return metrics | update_metrics

    def load(self, folder: Path) -> None:
        super().load(folder)  # JSON has made lists of the tuples
        self.pairs = {
            name: tuple(Tokens(tuple(row[0]), tuple(row[1])) for row in rows)
            for name, rows in self.pairs.items()
        }

    def _make_pairs(self, cases: dict[str, Case]) -> None:
        if cases:
            made = self.sampler.pairs(list(cases.values()), Episodes.TRAINING, self.steps)
            for name, case in zip(cases, made, strict=True):
                self.pairs[name] = case.rows if case else ()


def _digest_of(case: Case) -> str:
    """The reward that makes a pair may read any of the row's columns."""
    columns = None if case.rows else case.example.columns
    return hashlib.sha256(repr((case.prompt, case.rows, columns)).encode()).hexdigest()[:16]
