"""A whole family of RL outside the product: its own task, algorithm and kind of policy.

There is no env. The task is to guess the number in the file that `dataset` names.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from rollyard.config.fields import Positive, Whole
from rollyard.config.params import Params
from rollyard.config.spec import AlgorithmSpec
from rollyard.core.errors import InputError, RunError
from rollyard.core.interfaces import Task, Trainer
from rollyard.core.policy import Policy
from rollyard.core.records import Checked, Evaluation, Progress
from rollyard.core.scores import Score

ENTRY_POINTS = """
[rollyard.algorithms]
toy = tests.toy:SPECS

[rollyard.policies]
guess = tests.toy:Guess
"""


class GuessParams(Params):
    lr: Positive = 0.5
    ballast_bytes: Whole = 0  # of a file that makes the checkpoint large
    fails_at: Whole = 0  # the step before which a trainer that was not restored gives up


@dataclass
class Guess(Policy):
    number: float
    env_steps: int

    kind, algorithm = "guess", "descent"

    def act(self, observation):
        return self.number

    def save(self, folder):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "policy.json").write_text(json.dumps(vars(self) | {"kind": self.kind}))

    @classmethod
    def load(cls, folder):
        stored = json.loads((folder / "policy.json").read_text())
        return cls(stored["number"], stored["env_steps"])


def hidden_number(experiment):
    try:
        return float(Path(experiment.dataset).read_text())
    except (OSError, ValueError):
        raise InputError("dataset: name a file that holds one number.") from None


class Guessing(Task):
    def check(self, plan):
        hidden_number(self.experiment)
        return Checked(self.experiment)

    def evaluate(self, policy, training_return=None):
        return Evaluation(policy, -abs(policy.act(None) - hidden_number(self.experiment)))

    def score(self, policy):
        mean, blind = (self.evaluate(each).return_mean for each in (policy, Guess(0, 0)))
        return Score(1, mean, (mean, mean), blind, 1, 0)


class Descent(Trainer):
    def __init__(self, experiment):
        self.params, self.target = experiment.params, hidden_number(experiment)
        self.number, self.steps, self.is_restored = 0.0, 0, False

    def train_until(self, step):
        if step == self.params.fails_at and not self.is_restored:
            raise RunError("The power went.")
        while self.steps < step:
            self.number += self.params.lr * (self.target - self.number)
            self.steps += 1
        return Progress(self.steps, {"train/return_mean": -abs(self.target - self.number)})

    def export_policy(self):
        return Guess(self.number, self.steps)

    def facts(self):
        return {"engine": "toy", "device": "cpu"}

    def save(self, folder):
        """Its state comes after the ballast, so that only a whole file restores it."""
        with (folder / "state").open("wb") as stream:
            stream.seek(self.params.ballast_bytes)
            stream.write(json.dumps([self.number, self.steps]).encode())

    def load(self, folder):
        with (folder / "state").open("rb") as stream:
            stream.seek(self.params.ballast_bytes)
            self.number, self.steps = json.loads(stream.read())
        self.is_restored = True


@dataclass(frozen=True, kw_only=True)
class DescentSpec(AlgorithmSpec):
    def build_task(self, experiment, factory=None):
        return Guessing(experiment)

    def build_trainer(self, experiment, tune_storage):
        return Descent(experiment)


SPECS = [DescentSpec(name="descent", params=GuessParams, uses=frozenset({"dataset"}))]
