"""One trial from start to end: train, evaluate, checkpoint, and at last score."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rollyard.config.changes import changed, scheduled_settings
from rollyard.config.schema import Experiment
from rollyard.config.space import Point
from rollyard.core.errors import InputError
from rollyard.core.interfaces import CheckpointStore, Policy, Trainer
from rollyard.core.records import Evaluation, Standing, Summary, TrialReport, TrialRole
from rollyard.policy.loading import read_policy
from rollyard.seeds import Draws, generator
from rollyard.storage.journal import Event

_FORMAT_VERSION = 2
# In a checkpoint, beside the trainer's own files.
_STATE_FILE, _SELECTION_FILE, _BEST_POLICY = "progress.json", "selection.json", "policy"
_SINGLE_RUN = TrialRole()


@dataclass
class _State:
    """The names of its fields are part of the checkpoint's format."""

    format_version: int = _FORMAT_VERSION
    env_steps: int = 0
    seconds: float = 0.0  # from the first rollout to the latest update
    trained: bool = False
    judged: list[Any] | None = None  # the latest `Standing`
    evaluations: list[float] = field(default_factory=list)
    lineage: list[list[Any]] = field(default_factory=list)  # as in a `TrialRecord`
    saved_by: str | None = None
    attempt: int = 0  # of the command that saved it: 1, and one more for each resume
    training_return: float | None = None  # the latest mean


class Trial:
    """A trial starts from the newest checkpoint in `store`, which may be copied from another.

    So a resume, a restart and the next round of a population are all the same to it.
    """

    def __init__(
        self,
        experiment: Experiment,
        store: CheckpointStore,
        role: TrialRole = _SINGLE_RUN,
        name: str | None = None,
        point: Point | None = None,
        attempt: int = 1,
        tune_storage: Any = None,
    ) -> None:
        import torch  # only here, since the driver names this class but needs no torch

        self._experiment, self._store, self._role = experiment, store, role
        self._name, self._attempt, self._tune_storage = name, attempt, tune_storage
        self._state = _State(lineage=[[0, point]])
        self._best: Evaluation | None = None
        self._reported_policy: Policy | None = None
        self._evaluation_cost = 0
        self._scheduled: dict[str, Any] = {}  # what the experiment's `schedule` has changed
        self._events: list[Event] = []
        self._noticed: set[str] = set()
        self._clock_zero: float | None = None
        self._saved_at = time.monotonic()
        self._task = experiment.task()
        self._trainer: Trainer | None = None
        try:
            self._task_facts = self._task.open()
            # Seed torch for the user's code, or it would inherit the previous trial's RNG state.
            torch.manual_seed(
                int(generator(experiment.seed, Draws.TORCH_GENERATOR).integers(2**63))
            )
            self._build_trainer()
            self.is_restored = self._must_report_standing = self._restore()
        except BaseException:
            self.close()
            raise

    @property
    def trainer(self) -> Trainer:
        assert self._trainer is not None
        return self._trainer

    @property
    def best(self) -> Policy | None:
        return None if self._best is None else self._best.policy

    def start_from(self, policy: Policy) -> None:
        """Load `policy` and evaluate it untrained, so that the run never exports a worse one."""
        self.trainer.start_from(policy)
        first = self.trainer.export_policy().with_sampling(policy.sampled)
        self._log(self._evaluate(first))

    def advance(self) -> TrialReport:
        """Work until there is something to report: a milestone, the final score, or time passed."""
        state = self._state
        if self._must_report_standing:  # a sweep may not yet have acted on it
            self._must_report_standing = False
            report = TrialReport()
        else:
            report = self._score() if state.trained else self._train()
        if self.best is not None and self.best is not self._reported_policy:
            self._reported_policy = self.best
            with tempfile.TemporaryDirectory() as scratch:
                self.best.save(scratch)
                report = replace(report, policy=self._store.put(Path(scratch)))
        if state.evaluations and self._best is not None:
            score = (report.summary or self._best).return_mean
            curve_mean = sum(state.evaluations) / len(state.evaluations)
            report = replace(report, score=score, curve_mean=curve_mean)
        return replace(
            report,
            events=self.take_events(),
            env_steps=state.env_steps,
            standing=Standing(*state.judged) if state.judged and not state.trained else None,
            lineage=tuple(state.lineage),
            restored_from=state.saved_by,
        )

    def take_events(self) -> tuple[Event, ...]:
        events, self._events = self._events, []
        return tuple(events)

    def close(self) -> None:
        try:
            self._close_trainer()
        finally:
            self._task.close()

    def _train(self) -> TrialReport:
        """Train up to the next milestone, or until it is time to report."""
        experiment, state = self._experiment, self._state
        if self._clock_zero is None:
            facts = self.trainer.facts() | self._task_facts
            self._events.append({"kind": "phase", "text": "training", "facts": facts})
            self._clock_zero = time.perf_counter() - state.seconds
        spacing = experiment.milestone_spacing
        milestone = min((state.env_steps // spacing + 1) * spacing, experiment.steps)
        report_at = time.perf_counter() + self._role.report_seconds
        while True:
            if (due := scheduled_settings(experiment, state.env_steps)) != self._scheduled:
                # Through a checkpoint, as in a population, so that a replay of one is the same.
                with self._trainer_closed():
                    self._scheduled = due
            next_point = min(state.env_steps + experiment.point_spacing, experiment.steps)
            progress = self.trainer.train_until(next_point)
            state.env_steps, state.seconds = (
                progress.env_steps,
                time.perf_counter() - self._clock_zero,
            )
            state.training_return = progress.metrics.get("train/return_mean")
            for subject, text in (progress.notices | self._task.notices(progress)).items():
                self._notice(subject, text)
            self._log(
                progress.metrics | {"speed/steps_per_second": state.env_steps / state.seconds}
            )
            if state.env_steps >= milestone or progress.is_optimal:
                return self._at_milestone(progress.is_optimal)
            if time.perf_counter() >= report_at:
                return TrialReport(checkpoint=self._checkpoint(is_due=False))

    def _at_milestone(self, is_optimal: bool) -> TrialReport:
        experiment, state = self._experiment, self._state
        state.trained = state.env_steps >= experiment.steps or is_optimal
        # One comparison at a time, even if a batch passes several, keeps a population in sync.
        passed = state.judged[0] if state.judged else 0
        due = next((at for at in self._role.compared_at if at > passed), None)
        is_compared = due is not None and due <= state.env_steps
        is_asked = experiment.evaluation.every is not None
        is_affordable = self._evaluation_cost < self._task.evaluation_budget(state.env_steps)
        policy = self.trainer.export_policy()
        if state.trained or is_compared or is_asked or is_affordable:
            metrics = self._evaluate(policy, is_optimal)
            self._events[-1]["values"] |= metrics
            state.evaluations.append(metrics["eval/return_mean"])
            target = experiment.target_return
            state.trained |= target is not None and state.evaluations[-1] >= target
        if state.trained:
            self._events.append({"kind": "phase", "text": "scoring"})
        elif is_compared and self._best is not None:
            state.judged = [due, self._best.return_mean, state.evaluations[-1]]
        return TrialReport(
            checkpoint=self._checkpoint(state.trained or is_asked or self._role.saves_milestones),
            is_best_checkpoint=self.best is not None and self.best.env_steps == policy.env_steps,
            is_milestone=True,
        )

    def _evaluate(self, policy: Policy, is_optimal: bool = False) -> dict[str, float]:
        """Evaluate `policy`, and keep it if it is the best so far or known to be optimal."""
        with self._room_to_evaluate():
            found = self._task.evaluate(policy, self._state.training_return)
        self._evaluation_cost += found.cost
        if is_optimal or self._best is None or found.return_mean >= self._best.return_mean:
            self._best = found
        return {"eval/return_mean": found.return_mean} | found.metrics

    def _score(self) -> TrialReport:
        """Compute the final score, in a separate step so that a failure loses no checkpoint."""
        state = self._state
        assert self._best is not None
        self._close_trainer()  # close the training envs before the scoring envs open
        policy = self._task.final_policy(self._best, state.training_return)
        self._best = replace(self._best, policy=policy)
        self._task.close()
        if self._role.is_reported:
            score = self._task.score(policy)
            mean, (low, high) = score.return_mean, score.return_ci95
            metrics = {
                "final/return_mean": mean,
                "final/return_ci95_low": low,
                "final/return_ci95_high": high,
                "final/random_return_mean": score.random_return_mean,
            }
            if score.baseline_return_mean is not None:
                metrics["final/baseline_return_mean"] = score.baseline_return_mean
        else:
            score, mean = None, self._task.quick_score(policy)
            metrics = {"search/score": mean}
        self._log(metrics)
        speed = state.env_steps / state.seconds
        return TrialReport(summary=Summary(state.env_steps, speed, policy.env_steps, mean, score))

    def _checkpoint(self, is_due: bool) -> str | None:
        seconds = self._role.checkpoint_seconds
        if not (is_due or (seconds is not None and time.monotonic() - self._saved_at >= seconds)):
            return None
        state = replace(
            self._state, format_version=_FORMAT_VERSION, saved_by=self._name, attempt=self._attempt
        )
        with tempfile.TemporaryDirectory() as scratch:
            self.trainer.save(folder := Path(scratch))
            best_return = None
            if self._best is not None:
                self._best.policy.save(folder / _BEST_POLICY)
                best_return = self._best.return_mean
            selection = {"best_return": best_return, "steps_spent": self._evaluation_cost}
            (folder / _SELECTION_FILE).write_text(json.dumps(selection))
            (folder / _STATE_FILE).write_text(json.dumps(asdict(state)))
            draft = self._store.put(folder)
        self._saved_at = time.monotonic()
        return draft

    def _restore(self) -> bool:
        """Load the newest checkpoint, keeping this trial's settings. False if there is none."""
        point = self._state.lineage[-1][1]
        with tempfile.TemporaryDirectory() as scratch:
            damaged = self._store.get(folder := Path(scratch))
            is_there = (folder / _STATE_FILE).is_file()
            if damaged:
                instead = "the one before" if is_there else "the beginning"
                text = (
                    f"{self._name or 'The run'} goes on from {instead}: {damaged[-1]} is damaged."
                )
                self._notice(text, text)
            if not is_there:
                return False
            saved = json.loads((folder / _STATE_FILE).read_bytes())
            if saved["format_version"] > _FORMAT_VERSION:
                raise InputError("The checkpoint was saved by a newer Rollyard. Upgrade this one.")
            self._state = state = _State(**saved)
            self.trainer.load(folder)
            selection = json.loads((folder / _SELECTION_FILE).read_bytes())
            self._evaluation_cost = selection["steps_spent"]
            if (folder / _BEST_POLICY).is_dir():
                self._best = Evaluation(
                    read_policy(folder / _BEST_POLICY), selection["best_return"]
                )
        if self._best is not None and state.attempt != self._attempt:
            # The env may have changed since, and the old score would then never be beaten.
            with self._room_to_evaluate():
                self._best = self._task.evaluate(self._best.policy)
        if state.lineage[-1][1] != point:
            state.lineage.append([state.env_steps, point])
        return True

    def _room_to_evaluate(self) -> contextlib.AbstractContextManager[None]:
        if self._experiment.resources.env_copies == "one_at_a_time":
            return self._trainer_closed()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _trainer_closed(self) -> Iterator[None]:
        """Close the trainer for the block, then rebuild it from its state with current settings."""
        with tempfile.TemporaryDirectory() as folder:
            self.trainer.save(Path(folder))
            self._close_trainer()
            yield
            self._build_trainer()
            self.trainer.load(Path(folder))

    def _build_trainer(self) -> None:
        experiment = changed(self._experiment, self._scheduled, "schedule")
        self._trainer = experiment.spec.build_trainer(experiment, self._tune_storage)

    def _close_trainer(self) -> None:
        if self._trainer is not None:
            trainer, self._trainer = self._trainer, None
            trainer.close()

    def _notice(self, subject: str, text: str) -> None:
        if subject not in self._noticed:
            self._noticed.add(subject)
            self._events.append({"kind": "notice", "subject": subject, "text": text})

    def _log(self, values: dict[str, float]) -> None:
        step = self._state.env_steps
        self._events.append(
            {"kind": "metrics", "time": time.time(), "step": step, "values": values}
        )
