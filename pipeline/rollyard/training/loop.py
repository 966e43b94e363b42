"""The one training loop: sample, change the rewards, learn, and repeat."""

import abc
import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollyard.core.interfaces import Trainer
from rollyard.core.policy import Policy
from rollyard.core.records import Evaluation, Progress
from rollyard.environment.report import EnvReport, Episode, RecentEpisodes
from rollyard.sampling.sampler import Experience, Sampler
from rollyard.storage import migrations
from rollyard.training.checkpoint import read_state, write_state
from rollyard.training.learner import BatchLostError, Learner
from rollyard.training.multipliers import Multipliers


class RewardStep(abc.ABC):
    """A change of the rewards between the sampler and the learner. No reported return has it."""

    @abc.abstractmethod
    def apply(self, experience: Experience[Any], env_steps: int) -> Experience[Any]: ...

    def metrics(self) -> dict[str, float]:
        return {}

    def get_state(self) -> Any:
        return None

    def set_state(self, state: Any) -> None:
        """A step that learns nothing has no state."""


class Loop(Trainer):
    def __init__(
        self,
        sampler: Sampler,
        learner: Learner,
        reward_steps: Sequence[RewardStep] = (),
        multipliers: Multipliers | None = None,
    ) -> None:
        self.sampler, self.learner, self.reward_steps = sampler, learner, reward_steps
        self.multipliers = multipliers
        self.env_steps, self.episodes, self.env_report = 0, RecentEpisodes(), EnvReport()
        self.sampling_seconds = 0.0  # since the last point of the curve

    def train_until(self, step: int) -> Progress:
        goal, started = max(step, self.env_steps + 1), time.perf_counter()
        self.sampling_seconds = 0.0
        while self.env_steps < goal:
            self.learn(self.sample())
        self.env_report.absorb(self.sampler.take_report())
        share = self.sampling_seconds / (time.perf_counter() - started)
        metrics = self.episodes.metrics() | {"speed/sampling_share": share}
        if self.multipliers is not None:
            metrics |= self.multipliers.metrics()
        progress = self.env_report.progress(self.env_steps, metrics | self.learner.metrics())
        for reward_step in self.reward_steps:
            progress = replace(progress, metrics=progress.metrics | reward_step.metrics())
        return progress

    def sample(self) -> list[Experience[Any]]:
        started = time.perf_counter()
        weights = self.learner.weights(self.env_steps) if self.sampler.needs_weights else None
        if self.multipliers is not None:
            self.sampler.prices = self.multipliers.prices
        batch = self.sampler.collect(weights, self.env_steps)
        self.sampling_seconds += time.perf_counter() - started
        return batch

    def learn(self, batch: list[Experience[Any]]) -> None:
        if not (env_steps := sum(part.env_steps for part in batch)):
            return  # a vector env may spend a whole rollout on resets
        for reward_step in self.reward_steps:
            batch = [reward_step.apply(part, self.env_steps) for part in batch]
        try:
            self.learner.update(batch, self.env_steps)
        except BatchLostError:
            return
        self.env_steps += env_steps
        self.episodes.extend(_episodes_in_order(batch))
        if self.multipliers is not None:
            self.multipliers.update([part.costs for part in batch if part.costs], env_steps)

    def hear(self, evaluation: Evaluation) -> None:
        if self.multipliers is not None:
            self.multipliers.correct(evaluation.constraints)

    def export_policy(self) -> Policy:
        return self.learner.export_policy(self.env_steps, self.env_report.masked)

    def start_from(self, policy: Policy) -> None:
        self.env_report.notices |= self.learner.start_from(policy)
        self.env_report.masked = policy.masked

    def facts(self) -> dict[str, str]:
        return self.learner.facts() | self.sampler.facts()

    def get_state(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "episodes": self.episodes.arguments(),
            "masked": self.env_report.masked,
            "sampler": self.sampler.get_state(),
            "learner": self.learner.get_state(),
            "reward_steps": [reward_step.get_state() for reward_step in self.reward_steps],
            "multipliers": self.multipliers and self.multipliers.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.env_steps, self.env_report.masked = state["env_steps"], state["masked"]
        self.episodes = RecentEpisodes(**state["episodes"], window=self.episodes.window)
        self.learner.set_state(state["learner"])
        self.sampler.set_state(state["sampler"])
        for reward_step, saved in zip(self.reward_steps, state["reward_steps"], strict=False):
            reward_step.set_state(saved)
        if self.multipliers is not None:
            self.multipliers.set_state(state["multipliers"])

    def save(self, folder: Path) -> None:
        write_state(folder, {"loop": self.get_state()})

    def load(self, folder: Path) -> None:
        earlier = migrations.earlier_loop_state(folder, self.learner)
        self.set_state(state := earlier or read_state(folder)["loop"])
        self.env_report.notices |= state.get("notices", {})

    def close(self) -> None:
        with contextlib.closing(self.learner):
            self.sampler.close()


def _episodes_in_order(batch: list[Experience[Any]]) -> list[Episode]:
    """In the order that one process with all the envs would have given."""
    if len(batch) == 1:
        return batch[0].episodes
    timed = [each for part in batch for each in zip(part.ending_times, part.episodes, strict=True)]
    return [episode for _, episode in sorted(timed, key=lambda each: each[0])]
