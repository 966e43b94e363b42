"""What the trainers of language models share: the order of the data, checkpoints and export."""

import abc
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from rollyard.algorithms.language.groups import Group
from rollyard.algorithms.language.learner import Step, Unit, UnitResult
from rollyard.config.params import scheduled
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy, Trainer
from rollyard.core.records import Progress
from rollyard.policy.language import LanguagePolicy, Origin
from rollyard.seeds import Draws, generator
from rollyard.tasks.language.completions import Sampler
from rollyard.tasks.language.dataset import Dataset, Split
from rollyard.tasks.language.models import starting_model, tuning_of
from rollyard.tasks.language.spec import spec_of

FORMAT_VERSION = 1
_STATE_FILE, _TENSORS_FILE = "trainer.json", "learner.safetensors"
_PLAIN_STEP = Step()  # with no KL penalty and no reference

Metrics = dict[str, float]


class LanguageTrainer(Trainer):
    """A step is a completion that is sampled, or an example that is learned from."""

    _order: tuple[int, np.ndarray]  # an epoch, and its order of the cases

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.params: Any = experiment.params
        self._use(Dataset(experiment))
        self.steps, self.notices = 0, dict[str, str]()
        self._cases_taken = 0
        self.learners = _learners_of(experiment)
        self._facts: dict[str, str] = self.learners.tell("facts")
        self._origin = Origin(
            str(experiment.model),
            experiment.model_revision,
            self._facts.pop("fingerprint"),
            asdict(tuning_of(experiment)),
            asdict(self.dataset.split),
        )

    @abc.abstractmethod
    def learn(self) -> Metrics:
        """From the next batch."""

    def train_until(self, step: int) -> Progress:
        batches = []
        while self.steps < step:
            batches.append(self.learn())
            self.steps += self.params.batch_size
        metrics = mean_of(batches) | {"train/epochs": self._cases_taken / len(self.cases)}
        return Progress(self.steps, metrics, self.notices | self.sampler.notices)

    def next_cases(self, count: int) -> list[int]:
        """Indices into `cases`. Each epoch has its own order, which follows from the seed."""
        indices = []
        for taken in range(self._cases_taken, self._cases_taken + count):
            epoch, at = divmod(taken, len(self.cases))
            if self._order[0] != epoch:
                rng = generator(self.experiment.seed, Draws.MINIBATCHES, 0, epoch)
                self._order = epoch, rng.permutation(len(self.cases))
            indices.append(int(self._order[1][at]))
        self._cases_taken += count
        return indices

    def update(
        self, units: Sequence[Unit], step: Step = _PLAIN_STEP
    ) -> tuple[list[UnitResult], Metrics]:
        """One gradient step, unless there is nothing to learn from."""
        if not units:
            return [], {}
        factor = scheduled(1.0, self.params.lr_schedule, self.steps / self.experiment.steps)
        passed: list[UnitResult] = self.learners.share(
            "update", list(units), step._replace(lr_factor=factor)
        )
        metrics = mean_of([each.metrics or {} for each in passed])
        loss = sum(each.loss for each in passed)
        return passed, metrics | {"update/loss": loss, "update/lr": factor * self.params.lr}

    def export_policy(self) -> Policy:
        experiment, is_reward_model = self.experiment, spec_of(self.experiment).is_reward_model
        return LanguagePolicy(
            experiment.algorithm,
            self.steps,
            self._origin,
            is_reward_model,
            self.params.max_new_tokens,
            self.params.temperature,
            starting_model(experiment),
            self.learners.tell("weights"),
            sampled=not is_reward_model and experiment.evaluation.actions != "greedy",
        )

    def facts(self) -> dict[str, str]:
        return self._facts

    def own_state(self) -> dict[str, Any]:
        """What a subclass adds to a checkpoint, as JSON."""
        return {}

    def restore_own_state(self, state: dict[str, Any]) -> None:
        """Take back what `own_state` gave."""

    def save(self, folder: Path) -> None:
        state = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self._origin.fingerprint,
            "split": self._origin.split,
            "steps": self.steps,
            "cases_taken": self._cases_taken,
        }
        (folder / _STATE_FILE).write_text(json.dumps(state | self.own_state()))
        safetensors.torch.save_file(self.learners.tell("state"), folder / _TENSORS_FILE)

    def load(self, folder: Path) -> None:
        state = json.loads((folder / _STATE_FILE).read_bytes())
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("The checkpoint was saved by a newer Rollyard. Upgrade this one.")
        self._origin.require_start(state["fingerprint"], str(self.experiment.model))
        # The data has changed since. What was held out then stays held out.
        if state["split"] != self._origin.split:
            self._use(Dataset(self.experiment, Split(**state["split"])))
            self._origin = replace(self._origin, split=state["split"])
        self.steps, self._cases_taken = state["steps"], state["cases_taken"]
        self.restore_own_state(state)
        self.learners.tell("restore", safetensors.torch.load_file(folder / _TENSORS_FILE))

    def close(self) -> None:
        self.learners.close()

    def _use(self, dataset: Dataset) -> None:
        self.dataset, self.cases = dataset, dataset.training
        self.sampler = Sampler(self.experiment, dataset)
        self._order = -1, np.arange(0)


def mean_of(parts: Sequence[Metrics]) -> Metrics:
    """Each metric's mean over the parts that have it."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: float(np.mean([p[name] for p in parts if name in p])) for name in names}


def _learners_of(experiment: Experiment) -> Group:
    if not experiment.resources.learners:
        return Group(experiment)
    from rollyard.algorithms.language.remote import RemoteLearners  # imports Ray

    return RemoteLearners(experiment)
