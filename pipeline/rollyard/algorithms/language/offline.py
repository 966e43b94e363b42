"""The trainers that learn from a dataset: SFT, reward models, DPO, IPO and ILQL."""

import functools
import hashlib
from typing import Any

import numpy as np

from rollyard.algorithms.language.learner import Step
from rollyard.algorithms.language.objectives import Sample
from rollyard.algorithms.language.trainer import LanguageTrainer, Metrics
from rollyard.config.schema import Experiment
from rollyard.nn.language.packing import Tokens
from rollyard.seeds import Episodes
from rollyard.tasks.language.spec import spec_of


class SFTTrainer(LanguageTrainer):
    def learn(self) -> Metrics:
        rows = [self.cases[index].rows[0] for index in self.next_cases(self.params.batch_size)]
        weight = 1 / sum(len(row.completion) for row in rows)
        return self.update([[Sample(row, weight)] for row in rows])[1]


class ILQLTrainer(LanguageTrainer):
    """Rewards are standardised over the dataset, so that `beta` means the same at any scale."""

    @functools.cached_property
    def _rewards(self) -> np.ndarray:
        rewards = np.array([case.example.reward for case in self.cases], np.float64)
        if rewards.min() == rewards.max():
            self.notices["equal"] = "Every row has the same reward, so ILQL can only imitate them."
            return np.zeros(len(rewards))
        return (rewards - rewards.mean()) / rewards.std()

    def learn(self) -> Metrics:
        indices = self.next_cases(self.params.batch_size)
        rows = [self.cases[index].rows[0] for index in indices]
        if not self.steps:
            self.learners.tell("calibrate", rows)
        weight = 1 / sum(len(row.completion) for row in rows)
        each = zip(rows, self._rewards[indices].tolist(), strict=True)
        return self.update([[Sample(row, weight, reward=reward)] for row, reward in each])[1]


class PreferenceTrainer(LanguageTrainer):
    """What the starting model gives for an example never changes, so it is computed once.

    That is its log-probabilities, and where the reward makes the pairs, the pair itself.
    """

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self._needs_reference = not spec_of(experiment).is_reward_model
        self._references: dict[int, list[float]] = {}  # the sums over the two completions
        self._made: dict[int, tuple[Tokens, ...]] = {}  # empty where all completions tied

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()
        for case in self.cases:
            digest.update(repr((case.prompt, case.rows)).encode())
        return digest.hexdigest()

    def learn(self) -> Metrics:
        indices, metrics = self.next_cases(self.params.batch_size), {}
        if self.dataset.makes_pairs:
            self._make_pairs([index for index in dict.fromkeys(indices) if index not in self._made])
            metrics["train/equal_groups"] = float(np.mean([not self._made[i] for i in indices]))
        pairs = [(i, rows) for i in indices if (rows := self._made.get(i, self.cases[i].rows))]
        is_new = self._needs_reference and any(i not in self._references for i, _ in pairs)
        units = [[Sample(row, 1 / len(pairs)) for row in rows] for _, rows in pairs]
        if self._needs_reference and not is_new:
            for (index, _), unit in zip(pairs, units, strict=True):
                for sample, total in zip(unit, self._references[index], strict=True):
                    sample.reference = np.array([total])  # only its sum is used
        passed, found = self.update(units, Step(computes_reference=is_new))
        for (index, _), each in zip(pairs if is_new else [], passed, strict=False):
            self._references[index] = [float(row.sum()) for row in each.reference or ()]
        return metrics | found

    def own_state(self) -> dict[str, Any]:
        return {"data": self._digest, "references": self._references, "pairs": self._made}

    def restore_own_state(self, state: dict[str, Any]) -> None:
        if state["data"] != self._digest:  # the file has changed, and with it what an index means
            return
        self._references = {int(index): sums for index, sums in state["references"].items()}
        self._made = {
            int(index): tuple(Tokens(*map(tuple, row)) for row in rows)
            for index, rows in state["pairs"].items()
        }

    def _make_pairs(self, indices: list[int]) -> None:
        if indices:
            made = self.sampler.pairs(
                [self.cases[i] for i in indices], Episodes.TRAINING, self.steps
            )
            for index, case in zip(indices, made, strict=True):
                self._made[index] = case.rows if case else ()
