"""One run from start to end: train, evaluate, checkpoint, and at last score."""

import contextlib
import json
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rollyard.environment.source import EnvSource
from rollyard.errors import InputError
from rollyard.experiment.schema import Experiment
from rollyard.experiment.space import Point
from rollyard.policy.episodes import DEFAULT_MAX_STEPS
from rollyard.policy.policy import Policy
from rollyard.policy.score import quick_score, score_as_set
from rollyard.sweep.learning import Learning
from rollyard.sweep.selection import Selection
from rollyard.tracking.checkpoints import packed, unpack
from rollyard.tracking.journal import Event

# What a scheduler goes by: the trial's standing at the last of `Duties.judged_at` that it reached.
JUDGED = "judged"

_FORMAT_VERSION = 2
_LONG_EPISODE = 5_000


class Judged(NamedTuple):
    step: int
    best_return: float
    latest_return: float


@dataclass(frozen=True)
class Duties:
    """What a sweep asks of a trial. The clock decides when things are sent, not what they say."""

    is_reported: bool = True  # otherwise its score only ranks it
    judged_at: list[int] = field(default_factory=list)  # env steps
    saves_milestones: bool = True
    checkpoint_seconds: float | None = 60.0  # after this long without one, it saves wherever it is
    report_seconds: float = 0.5


@dataclass
class _Progress:
    format_version: int = _FORMAT_VERSION
    env_steps: int = 0
    seconds: float = 0.0  # from the first rollout to the latest update
    trained: bool = False
    judged: list[Any] | None = None
    evaluations: list[float] = field(default_factory=list)
    lineage: list[list[Any]] = field(default_factory=list)  # as in a `TrialRecord`
    saved_by: str | None = None
    attempt: int = 0  # of the command that saved it: 1, and one more for each resume
    training_return: float | None = None  # the latest mean


class Training:
    def __init__(
        self,
        experiment: Experiment,
        duties: Duties,
        name: str | None,
        point: Point | None,
        storage: Any,
        attempt: int = 1,
    ) -> None:
        self._attempt = attempt
        self._experiment, self._duties, self._name = experiment, duties, name
        self._progress = _Progress(lineage=[[0, point]])
        self._events: list[Event] = []
        self._said: set[str] = set()
        self._sent: Policy | None = None
        self._clock_zero: float | None = None
        self._is_just_restored = False
        self._saved_at = time.monotonic()
        with contextlib.ExitStack() as parts:
            self._selection = Selection(experiment)
            parts.callback(self._selection.close)
            self._learning = Learning(experiment, storage)
            parts.callback(self._learning.close)
            self._open_parts = parts.pop_all()

    def advance(self) -> dict[str, Any]:
        """A result for Tune, with events for the journal and the best policy if that is new."""
        progress, result = self._progress, {}
        if not self._is_just_restored:  # a scheduler may not yet have acted on where it stands
            result = self._score() if progress.trained else self._train()
        self._is_just_restored = False
        if (best := self._selection.best) is not None and best is not self._sent:
            self._sent, result["policy"] = best, list(best._files().items())
        if progress.evaluations:
            result.setdefault("score", self._selection.best_return)
            result["curve_mean"] = sum(progress.evaluations) / len(progress.evaluations)
        if progress.judged and not progress.trained:
            result[JUDGED] = progress.judged
        return result | {
            "events": self.take_events(),
            "env_steps": progress.env_steps,
            "lineage": progress.lineage,
            "restored_from": progress.saved_by,
        }

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def restore(self, checkpoint: bytes | None, torn: list[str]) -> None:
        """The checkpoint may be another trial's. The settings stay this one's."""
        if torn:
            instead = "the one before" if checkpoint else "the beginning"
            text = f"{self._name or 'The run'} goes on from {instead}: {torn[-1]} is damaged."
            self._events.append({"kind": "notice", "subject": text, "text": text})
        if checkpoint is None:
            return
        point = self._progress.lineage[-1][1]
        with tempfile.TemporaryDirectory() as scratch:
            unpack(checkpoint, folder := Path(scratch))
            saved = json.loads((folder / "progress.json").read_bytes())
            if saved["format_version"] > _FORMAT_VERSION:
                raise InputError("The checkpoint was saved by a newer Rollyard. Upgrade this one.")
            self._progress = progress = _Progress(**saved)
            self._learning.agent.load(folder)
            self._selection.load(folder)
        if progress.attempt != self._attempt:
            with self._room_to_evaluate():
                self._selection.score_again()
        if progress.lineage[-1][1] != point:
            progress.lineage.append([progress.env_steps, point])
        self._is_just_restored = True

    def start_from(self, policy: Policy) -> None:
        """It is evaluated as it is, so that the run cannot end with one that did worse."""
        agent: Any = self._learning.agent
        agent.start_from(policy)
        first = agent.to_policy()
        with self._room_to_evaluate():
            self._log(self._selection.consider(first._acting(policy.sampled)))

    def close(self) -> None:
        self._open_parts.close()

    def _room_to_evaluate(self) -> contextlib.AbstractContextManager[None]:
        if self._experiment.resources.env_copies == "one_at_a_time":
            return self._learning.paused()
        return contextlib.nullcontext()

    def _checkpoint(self, is_best: bool, is_due: bool) -> dict[str, Any]:
        seconds = self._duties.checkpoint_seconds
        if not (is_due or (seconds is not None and time.monotonic() - self._saved_at >= seconds)):
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            self._learning.agent.save(folder := Path(scratch))
            self._selection.save(folder)
            progress = asdict(self._progress) | {"format_version": _FORMAT_VERSION}
            progress |= {"saved_by": self._name, "attempt": self._attempt}
            (folder / "progress.json").write_text(json.dumps(progress))
            self._saved_at = time.monotonic()
            return {"checkpoint": packed(folder), "is_best": is_best}

    def _train(self) -> dict[str, Any]:
        """Up to the next milestone, or until it is time to report."""
        experiment, progress = self._experiment, self._progress
        if self._clock_zero is None:
            facts = self._learning.agent.facts() | {"env_kind": self._selection.env_kind}
            self._events.append({"kind": "phase", "text": "training", "facts": facts})
            self._clock_zero = time.perf_counter() - progress.seconds
        spacing = experiment.milestone_spacing
        milestone = min((progress.env_steps // spacing + 1) * spacing, experiment.steps)
        report_at = time.perf_counter() + self._duties.report_seconds
        while True:
            progress.env_steps, metrics = self._learning.iterate(progress.env_steps)
            progress.seconds = time.perf_counter() - self._clock_zero
            progress.training_return = metrics.get("train/return_mean")
            self._note_oddities(metrics)
            self._log(metrics | {"speed/steps_per_second": progress.env_steps / progress.seconds})
            if progress.env_steps >= milestone or self._learning.agent.is_finished:
                return self._at_milestone()
            if time.perf_counter() >= report_at:
                return self._checkpoint(is_best=False, is_due=False)

    def _at_milestone(self) -> dict[str, Any]:
        experiment, progress, selection = self._experiment, self._progress, self._selection
        is_exact = self._learning.agent.is_finished
        progress.trained = progress.env_steps >= experiment.steps or is_exact
        # One at a time even if a large batch passes several, or a population would lose step.
        passed = progress.judged[0] if progress.judged else 0
        due = next((at for at in self._duties.judged_at if at > passed), None)
        is_judged = due is not None and due <= progress.env_steps
        policy = self._learning.agent.to_policy()
        if progress.trained or is_judged or selection.is_affordable(progress.env_steps):
            with self._room_to_evaluate():
                evaluation = selection.consider(policy, is_exact, progress.training_return)
            self._events[-1]["values"] |= evaluation
            progress.evaluations.append(evaluation["eval/return_mean"])
            target = experiment.target_return
            progress.trained |= target is not None and progress.evaluations[-1] >= target
        if progress.trained:
            self._events.append({"kind": "phase", "text": "scoring"})
        elif is_judged:
            progress.judged = [due, selection.best_return, progress.evaluations[-1]]
        is_asked = self._duties.saves_milestones or experiment.evaluation.every is not None
        is_due = progress.trained or is_asked
        is_best = selection.best is not None and selection.best.env_steps == policy.env_steps
        return {"is_milestone": True} | self._checkpoint(is_best, is_due)

    def _score(self) -> dict[str, Any]:
        """A step of its own, so that the last checkpoint is safe whatever happens here."""
        experiment, progress = self._experiment, self._progress
        self._learning.close()  # the other envs make way
        self._selection.choose_actions(progress.training_return)
        self.close()
        policy, source = self._selection.best, EnvSource.of(experiment).for_evaluation(experiment)
        assert policy is not None
        summary: dict[str, Any] = {
            "env_steps": progress.env_steps,
            "steps_per_second": progress.env_steps / progress.seconds,
            "policy_env_steps": policy.env_steps,
        }
        if self._duties.is_reported:
            final = score_as_set(policy, source, experiment)
            metrics = {
                "final/return_mean": final.return_mean,
                "final/return_ci95_low": final.return_ci95[0],
                "final/return_ci95_high": final.return_ci95[1],
                "final/random_return_mean": final.random_return_mean,
            }
            if final.baseline_return_mean is not None:
                metrics["final/baseline_return_mean"] = final.baseline_return_mean
            summary |= {"score": asdict(final), "warnings": final.warnings}
        else:
            metrics = {"search/score": quick_score(policy, source, experiment)}
            summary |= {"score": {"return_mean": metrics["search/score"]}, "warnings": []}
        self._log(metrics)
        return {"summary": summary, "score": summary["score"]["return_mean"], "done": True}

    def _note_oddities(self, metrics: dict[str, float]) -> None:
        notices, experiment = dict(self._learning.agent.found.notices), self._experiment
        each = self._progress.env_steps // experiment.params.num_envs
        is_late = each >= _LONG_EPISODE or self._progress.env_steps >= experiment.steps
        if is_late and not metrics["train/episodes"] and self._selection.time_limit is None:
            notices["endless"] = (
                f"No episode has finished in {each:,} steps of each env. If the env can go on for "
                "ever, set max_episode_steps. Evaluation cuts its episodes at "
                f"{experiment.evaluation.max_steps or DEFAULT_MAX_STEPS:,} steps."
            )
        for subject in [subject for subject in notices if subject not in self._said]:
            self._said.add(subject)
            self._events.append({"kind": "notice", "subject": subject, "text": notices[subject]})

    def _log(self, values: dict[str, float]) -> None:
        step = self._progress.env_steps
        self._events.append(
            {"kind": "metrics", "time": time.time(), "step": step, "values": values}
        )
