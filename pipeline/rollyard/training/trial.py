"""One trial from start to end: train, evaluate, checkpoint, and at last score."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rollyard.config.changes import changed, training_settings
from rollyard.config.schema import Experiment
from rollyard.config.space import Point
from rollyard.core.interfaces import Trainer
from rollyard.core.policy import Policy
from rollyard.core.records import Evaluation, Progress, Standing, Summary, TrialReport, TrialRole
from rollyard.core.scores import final_metrics, value_of
from rollyard.core.scratch import Scratch
from rollyard.seeds import Draws, generator
from rollyard.storage.checkpoints import Checkpoints
from rollyard.storage.journal import Event
from rollyard.training.callbacks import Callbacks
from rollyard.training.state import STATE_FILE, TrialState

_SINGLE_RUN = TrialRole()
# Between two checkpoints that the clock asks for, it trains this many times as long as one takes.
_TRAINING_PER_SAVING = 9


class Trial:
    """A trial starts from the newest checkpoint in `store`, which may be copied from another.

    So a resume, a restart and the next round of a population are all the same to it.
    """

    def __init__(
        self,
        experiment: Experiment,
        store: Checkpoints,
        role: TrialRole = _SINGLE_RUN,
        name: str | None = None,
        point: Point | None = None,
        attempt: int = 1,
        tune_storage: Any = None,
        node: str = "127.0.0.1",
    ) -> None:
        import torch  # only here, since the driver names this class but needs no torch

        self._experiment, self._store, self._role = experiment, store, role
        self._name, self._attempt, self._tune_storage = name, attempt, tune_storage
        self._node = node
        self._state = TrialState(lineage=[[0, point]])
        self._reported_policy: Policy | None = None
        # What the curriculum and the schedule have changed.
        self._changes = training_settings(experiment, env_steps=0, stage=0)
        self._events: list[Event] = []
        self._noticed: set[str] = set()
        self._clock_zero: float | None = None
        self._saved_at, self._pause = time.monotonic(), 0.0
        self._task = experiment.task()
        self._trainer: Trainer | None = None
        try:
            self._task_facts = self._task.open()
            self._callbacks = Callbacks(experiment, self._notice)
            # Seed torch for the user's code, or it would inherit the previous trial's RNG state.
            rng = generator(experiment.seed, Draws.TORCH_GENERATOR)
            torch.manual_seed(int(rng.integers(2**63)))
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
        return None if self._state.best is None else self._state.best.policy

    def start_from(self, policy: Policy) -> None:
        """Load `policy` and evaluate it untrained, so that the run never exports a worse one."""
        self.trainer.start_from(policy)
        evaluation = self._evaluate(self.trainer.export_policy().with_sampling(policy.sampled))
        self._log({"eval/return_mean": evaluation.return_mean} | evaluation.metrics)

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
            with Scratch() as scratch:
                self.best.save_compact(scratch)
                report = replace(report, policy=self._store.put(scratch))
        if state.evaluations and state.best is not None:
            report = replace(report, curve_mean=sum(state.evaluations) / len(state.evaluations))
            if report.summary is None:
                report = replace(report, score=state.best.score, violation=state.best.violation)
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
            facts = {"node": self._node} | self.trainer.facts() | self._task_facts
            self._events.append({"kind": "phase", "text": "training", "facts": facts})
            self._clock_zero = time.perf_counter() - state.seconds
        spacing = experiment.milestone_spacing
        milestone = min((state.env_steps // spacing + 1) * spacing, experiment.steps)
        report_at = time.perf_counter() + self._role.report_seconds
        while True:
            due = training_settings(experiment, state.env_steps, state.stage)
            if due != self._changes:
                # Through a checkpoint, as in a population, so that a replay of one is the same.
                with self._trainer_closed():
                    self._changes = due
            next_point = min(state.env_steps + experiment.point_spacing, experiment.steps)
            progress = self.trainer.train_until(next_point)
            state.seconds = time.perf_counter() - self._clock_zero
            self._note(progress)
            if state.env_steps >= milestone or state.stopped_by is not None:
                return self._at_milestone()
            if time.perf_counter() >= report_at:
                return TrialReport(checkpoint=self._checkpoint(is_due=False))

    def _note(self, progress: Progress) -> None:
        """Record one point of the curve, and see whether training is to stop there."""
        experiment, state, steps = self._experiment, self._state, progress.env_steps
        state.env_steps, state.training_return = steps, progress.metrics.get("train/return_mean")
        for subject, text in (progress.notices | self._task.notices(progress)).items():
            self._notice(text, subject)
        metrics = progress.metrics | {"speed/steps_per_second": steps / state.seconds}
        if experiment.curriculum:
            metrics["curriculum/stage"] = state.stage + 1
        metrics |= self._callbacks.call("on_report", steps, metrics | {"env_steps": steps})
        if progress.samples:
            self._events.append({"kind": "samples", "step": steps, "rows": progress.samples})
        self._log(metrics)
        minutes = experiment.stop.minutes
        if progress.is_optimal:
            state.stopped_by = "optimum"
        elif self._callbacks.has_stopped:
            state.stopped_by = "callback"
        elif minutes is not None and state.seconds >= 60 * minutes and steps < experiment.steps:
            state.stopped_by = "stop.minutes"

    def _at_milestone(self) -> TrialReport:
        experiment, state = self._experiment, self._state
        point, policy = self._events[-1]["values"], self.trainer.export_policy()
        point |= self._advance_curriculum(policy)
        is_last = state.env_steps >= experiment.steps or state.stopped_by is not None
        # One comparison at a time, even if a batch passes several, keeps a population in sync.
        passed = state.judged[0] if state.judged else 0
        due = next((at for at in self._role.compared_at if at > passed), None)
        is_compared = due is not None and due <= state.env_steps
        is_asked = experiment.evaluation.every is not None or experiment.stop.patience is not None
        is_affordable = state.evaluation_cost < self._task.evaluation_budget(state.env_steps)
        if is_last or is_compared or is_asked or is_affordable:
            evaluation, steps = self._evaluate(policy), state.env_steps
            state.evaluations.append(evaluation.score)
            point |= {"eval/return_mean": evaluation.return_mean} | evaluation.metrics
            point |= self._callbacks.call("on_evaluation", steps, evaluation.policy, steps)
            if not is_last and self._callbacks.has_stopped:
                state.stopped_by = "callback"
            elif not is_last:
                state.stopped_by = state.reason_to_stop(experiment, evaluation)
        state.trained = is_last or state.stopped_by is not None
        if state.trained:
            self._events.append({"kind": "phase", "text": "scoring"})
        elif is_compared and state.best is not None:
            state.judged = [due, state.best.merit, evaluation.merit]
        return TrialReport(
            checkpoint=self._checkpoint(state.trained or is_asked or self._role.saves_milestones),
            is_best_checkpoint=self.best is not None and self.best.env_steps == policy.env_steps,
            is_milestone=True,
        )

    def _evaluate(self, policy: Policy) -> Evaluation:
        with self._room_to_evaluate():
            evaluation = self._task.evaluate(policy, self._state.training_return)
        self.trainer.hear(evaluation)
        # An optimal policy has the best return, which need not be the best objective.
        is_optimal = self._state.stopped_by == "optimum" and evaluation.objective is None
        self._state.consider(evaluation, is_optimal)
        return evaluation

    def _advance_curriculum(self, policy: Policy) -> dict[str, float]:
        """Evaluate on the stage's own env, and end the stage if that reaches its goal."""
        experiment, state = self._experiment, self._state
        stages = experiment.curriculum
        goal = stages[state.stage].until_return if stages else None
        if goal is None or state.has_passed_last_stage:
            return {}
        env_config = experiment.with_env_changes(stages[state.stage].env_config)
        self._task.close()  # an env may allow only so many copies
        task = changed(experiment, {"evaluation.env_config": env_config}, "curriculum").task()
        with self._room_to_evaluate(), contextlib.closing(task):
            task.open()
            reached = task.evaluate(policy, state.training_return).return_mean
        if reached >= goal and state.stage == len(stages) - 1:
            state.stopped_by, state.has_passed_last_stage = state.stopped_by or "curriculum", True
        elif reached >= goal:
            # The evaluation that follows is still of the old stage, and uses up no patience.
            state.stage, state.evaluations_without_gain = state.stage + 1, -1
        return {"curriculum/return_mean": reached}

    def _score(self) -> TrialReport:
        """Compute the final score, in a separate step so that a failure loses no checkpoint."""
        state = self._state
        assert state.best is not None
        self._close_trainer()  # close the training envs before the scoring envs open
        policy = self._task.final_policy(state.best, state.training_return)
        state.best = replace(state.best, policy=policy)
        self._task.close()
        if self._role.is_reported:
            score = self._task.score(policy)
            constraints = score.objective.constraints if score.objective else {}
            violation = self._experiment.objective.violation(constraints)
            evaluation = state.best  # which ranks the trial, if its score cannot be told
            if score.return_mean is not None:
                evaluation = Evaluation(
                    policy, score.return_mean, {}, 0, value_of(score), violation
                )
            self._log(final_metrics(score))
        else:
            score, evaluation = None, self._task.quick_score(policy)
            self._log({"search/score": evaluation.score} | evaluation.metrics)
        summary = Summary(
            state.env_steps,
            state.env_steps / state.seconds,
            policy.env_steps,
            evaluation.return_mean,
            score,
            state.stopped_by,
            self._warnings(evaluation),
        )
        return TrialReport(summary=summary, score=evaluation.score, violation=evaluation.violation)

    def _warnings(self, scored: Evaluation) -> tuple[str, ...]:
        state, stages, warnings = self._state, self._experiment.curriculum, []
        # A checkpoint meets a taught bound only by a clear margin, so the score has the last word.
        is_cleared = bool(self._experiment.taught_bounds) and not scored.violation
        if state.best is not None and state.best.violation and not is_cleared:
            warnings.append(
                "No checkpoint met the constraints, so there is no winner. The exported policy is "
                "the one that came closest."
            )
        if state.stage < len(stages) - 1:
            warnings.append(
                f"Training ended in stage {state.stage + 1} of the curriculum's {len(stages)}, "
                f"whose until_return of {stages[state.stage].until_return:g} was not reached."
            )
        if state.stopped_by == "stop.minutes":
            warnings.append(
                "Training was ended by stop.minutes, so this result depends on the clock and the "
                "same seed may give another."
            )
        return tuple(warnings)

    def _checkpoint(self, is_due: bool) -> str | None:
        seconds = self._role.checkpoint_seconds
        started = time.monotonic()
        is_time = seconds is not None and started - self._saved_at >= max(seconds, self._pause)
        if not (is_due or is_time):
            return None
        with Scratch() as folder:
            self.trainer.save(folder)
            self._state.save(folder, self._experiment, self._name, self._attempt)
            self._task.save(folder)
            self._callbacks.save(folder)
            draft = self._store.put(folder)
        self._saved_at = time.monotonic()
        if (spent := self._saved_at - started) > 1:  # as with a large replay buffer
            self._pause = _TRAINING_PER_SAVING * spent
        return draft

    def _restore(self) -> bool:
        """Load the newest checkpoint, keeping this trial's settings. False if there is none."""
        point = self._state.lineage[-1][1]
        with Scratch() as folder:
            damaged = self._store.get(folder)
            is_there = (folder / STATE_FILE).is_file()
            if damaged:
                who = self._name or "The run"
                instead = "the one before" if is_there else "the beginning"
                text = f"{who} goes on from {instead}: {damaged[-1]} is damaged."
                self._notice(text)
            if not is_there:
                return False
            self._state = state = TrialState.load(folder)
            self.trainer.load(folder)
            self._task.load(folder)
            self._callbacks.load(folder)
        state.go_on_if_extended(self._experiment)
        if state.best is not None and state.attempt != self._attempt:
            # The env may have changed since, and the old score would then never be beaten.
            with self._room_to_evaluate():
                state.best = self._task.evaluate(state.best.policy)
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
        with Scratch() as folder:
            self.trainer.save(folder)
            self._close_trainer()
            yield
            self._build_trainer()
            self.trainer.load(folder)

    def _build_trainer(self) -> None:
        experiment = changed(self._experiment, self._changes, "schedule")
        self._trainer = experiment.spec.build_trainer(experiment, self._tune_storage)

    def _close_trainer(self) -> None:
        if self._trainer is not None:
            trainer, self._trainer = self._trainer, None
            trainer.close()

    def _notice(self, text: str, subject: str = "") -> None:
        if (subject := subject or text) not in self._noticed:
            self._noticed.add(subject)
            self._events.append({"kind": "notice", "subject": subject, "text": text})

    def _log(self, values: dict[str, float]) -> None:
        event = {"kind": "metrics", "time": time.time(), "step": self._state.env_steps}
        self._events.append(event | {"values": values})
