"""What the trainers of language models share: the order of the data, checkpoints and export."""

import abc
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from rollyard.algorithms.language.groups import ModelLearners
from rollyard.algorithms.language.learner import Unit, UnitResult, UpdateStep
from rollyard.config.params import scheduled
from rollyard.config.schema import Experiment
from rollyard.core.interfaces import Trainer
from rollyard.core.policy import Policy
from rollyard.core.records import Progress
from rollyard.policy.language import LanguagePolicy
from rollyard.policy.language_origin import Origin, Seen
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.completions import CompletionSampler
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.models import starting_model, tools_of, tuning_of
from rollyard.tasks.language.seeded import cases_of
from rollyard.tasks.language.spec import REWARD, params_of, spec_of
from rollyard.tasks.language.split import Split, keys_to_remember

_STATE_FILE, _TENSORS_FILE = "trainer.json", "learner.safetensors"
_PLAIN_STEP = UpdateStep()  # with no KL penalty and no reference

Metrics = dict[str, float]


class LanguageTrainer(Trainer):
    """A step is a completion or an episode that is sampled, or an example that is learned from."""

    saved_attributes: tuple[str, ...] = ()  # those that a subclass adds to a checkpoint, as JSON
    _cases: Iterator[tuple[int, Case]]

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.params: Any = experiment.params
        self._use(cases_of(experiment), rows_taken=0)
        self.steps, self.notices = 0, dict[str, str]()
        self.batch_steps = params_of(experiment).batch_size  # those that the latest batch took
        self.samples: list[dict[str, Any]] = []  # of the latest batch
        self._seen, self._new_keys = self.dataset.seen_at_start, set[int]()
        self.tools = tools_of(experiment)  # an env's own are added once it has been played
        self.learners = _learners_of(experiment)
        self._facts: dict[str, str] = self.learners.tell("facts")
        self._origin = Origin(
            str(experiment.model),
            experiment.model_revision,
            self._facts.pop("fingerprint"),
            asdict(tuning_of(experiment)),
            asdict(self.dataset.split),
            self.dataset.tokenizer.source.chat_template,
        )

    @abc.abstractmethod
    def learn(self) -> Metrics:
        """From the next batch."""

    def train_until(self, step: int) -> Progress:
        batches = []
        while self.steps < step:
            batches.append(self.learn())
            self.steps += self.batch_steps
        metrics, notices = mean_of(batches), self.sampler.notices
        if self.dataset.has_rows:
            metrics["train/epochs"] = self._rows_taken / len(self.dataset.training_rows)
        return Progress(self.steps, metrics, self.notices | notices, samples=self.samples)

    def next_cases(self, count: int) -> list[Case]:
        cases = []
        for _ in range(count):
            self._rows_taken, case = next(self._cases)
            cases.append(case)
        if self.dataset.has_rows:
            self._new_keys.update(keys_to_remember(case.example for case in cases).tolist())
        return cases

    def update(
        self, units: Sequence[Unit], step: UpdateStep = _PLAIN_STEP
    ) -> tuple[list[UnitResult], Metrics]:
        """One gradient step, unless there is nothing to learn from."""
        if not units:
            return [], {}
        factor = self._lr_factor()
        passed = self.learners.share("update", list(units), step._replace(lr_factor=factor))
        metrics = mean_of([each.metrics or {} for each in passed])
        loss = sum(each.loss for each in passed)
        return passed, metrics | {"update/loss": loss, "update/lr": factor * self.params.lr}

    def export_policy(self) -> Policy:
        experiment, params, spec = self.experiment, self.params, spec_of(self.experiment)
        # A length that only the report's examples have had must not cut what the model writes.
        is_default = params.max_new_tokens == type(params).model_fields["max_new_tokens"].default
        is_scored_by_reward = spec.measure == REWARD
        has_tools = bool(self.tools) or any(each.has_tools for each in self.dataset.tables.values())
        origin = self._origin
        if has_tools and (template := self.dataset.tokenizer.template.with_tools):
            origin = replace(origin, chat_template=template)
        return LanguagePolicy(
            experiment.algorithm,
            self.steps,
            origin,
            spec.is_reward_model,
            None if is_default and not is_scored_by_reward else params.max_new_tokens,
            params.temperature,
            replace(starting_model(experiment), chat_template=origin.chat_template),
            self.learners.tell("weights"),
            sampled=not spec.is_reward_model and experiment.evaluation.actions != "greedy",
            seen=self._seen_so_far(),
            stop_strings=params.stop_strings,
            tools=self.tools,
            calls_tools=has_tools,
            is_scored_by_reward=is_scored_by_reward,
        )

    def facts(self) -> dict[str, str]:
        return self._facts

    def save(self, folder: Path) -> None:
        state = {
            "fingerprint": self._origin.fingerprint,
            "split": self._origin.split,
            "steps": self.steps,
            "cases_taken": self._rows_taken,
            "tools": self.tools if self.experiment.env else None,
        }
        state |= {name: getattr(self, name) for name in self.saved_attributes}
        (folder / _STATE_FILE).write_text(json.dumps(state))
        self._seen_so_far().save(folder)
        safetensors.torch.save_file(self.learners.tell("state"), folder / _TENSORS_FILE)

    def load(self, folder: Path) -> None:
        state = json.loads((folder / _STATE_FILE).read_bytes())
        self._origin.require_start(state["fingerprint"], str(self.experiment.model))
        # The data may have changed since. What was held out then stays held out.
        split, tokenizer = Split.from_json(state["split"]), self.dataset.tokenizer
        dataset = cases_of(self.experiment, split, Seen.load(folder), tokenizer)
        self._use(dataset, state["cases_taken"])
        self._origin = replace(self._origin, split=asdict(dataset.split))
        self.steps, self._seen, self._new_keys = state["steps"], dataset.seen_at_start, set()
        self.tools = state.get("tools") or self.tools
        vars(self).update({name: state[name] for name in self.saved_attributes})
        self.learners.tell("restore", safetensors.torch.load_file(folder / _TENSORS_FILE))

    def close(self) -> None:
        self.learners.close()

    def _use(self, dataset: LanguageDataset, rows_taken: int) -> None:
        self.dataset, self.sampler = dataset, CompletionSampler(self.experiment, dataset)
        self._rows_taken, self._cases = rows_taken, dataset.training_cases(rows_taken)

    def _seen_so_far(self) -> Seen:
        self._seen |= Seen(np.array(list(self._new_keys), np.uint64))
        self._new_keys.clear()
        return self._seen

    def _lr_factor(self) -> float:
        """It rises through the warm-up, and follows its schedule over the rest of the budget."""
        params, budget = self.params, self.experiment.steps
        warmup = params.warmup * budget
        if self.steps < warmup:
            return float(min((self.steps + params.batch_size) / warmup, 1.0))
        return scheduled(1.0, params.lr_schedule, (self.steps - warmup) / (budget - warmup))


def mean_of(parts: Sequence[Metrics]) -> Metrics:
    """Each metric's mean over the parts that have it."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: float(np.mean([p[name] for p in parts if name in p])) for name in names}


def _learners_of(experiment: Experiment) -> ModelLearners:
    if not experiment.resources.learners:
        return ModelLearners(experiment)
    from rollyard.algorithms.language.remote import RemoteLearners  # imports Ray

    return RemoteLearners(experiment)
