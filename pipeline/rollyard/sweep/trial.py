"""One training run as a Tune trainable: train, evaluate, checkpoint, and at last score."""

import contextlib
import json
import math
import time
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ray import tune

from rollyard.environment.source import EnvSource
from rollyard.errors import RollyardError, RunError
from rollyard.experiment.loading import from_yaml
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.policy.episodes import DEFAULT_MAX_STEPS
from rollyard.policy.score import score_as_set
from rollyard.sweep.selection import Selection, milestone_spacing
from rollyard.tracking.journal import Event

# Tune keeps the checkpoint where this is highest, and the latest.
BEST_MARK = "best_mark"

_CURVE_POINTS = 100
_MAX_POINT_SPACING = 50_000
# How long points gather before they are sent on. It changes when they arrive, not what they say.
_REPORT_SECONDS = 0.5
_LONG_EPISODE = 5_000


@dataclass
class _Progress:
    env_steps: int = 0
    seconds: float = 0.0  # from the first rollout to the latest update
    trained: bool = False


class Trial(tune.Trainable):
    """Its config is {"experiment": YAML}; each result carries events for the journal.

    Text, because in a mapping Tune would act on any `eval` or `grid_search` key of the user's.
    """

    def __init__(self, config: dict[str, Any], storage: Any = None) -> None:
        self._trial_storage = storage
        super().__init__(config, storage)

    def setup(self, config: dict[str, Any]) -> None:
        self._experiment = experiment = from_yaml(config["experiment"], "the trial's config")
        self._progress = _Progress()
        self._said: set[str] = set()
        self._clock_zero: float | None = None
        self._failure: RunError | None = None
        self._open_parts = contextlib.ExitStack()
        spacing = min(
            math.ceil(experiment.steps / _CURVE_POINTS),
            milestone_spacing(experiment),
            _MAX_POINT_SPACING,
        )
        try:
            with self._plain_errors():
                # Imported here, so that the driver, which only names this class, needs no torch.
                from rollyard.rllib.algorithm import PPO
                from rollyard.rllib.config import config_for

                self._selection = Selection(experiment)
                self._open_parts.callback(self._selection.close)
                # Without the storage, RLlib would make itself a folder under the user's home.
                self._algorithm = PPO(config_for(experiment, spacing), storage=self._trial_storage)
                self._open_parts.callback(self._algorithm.stop)
        except RunError as error:
            self._failure = error  # Tune would report it as the death of an actor

    def step(self) -> dict[str, Any]:
        if self._failure is not None:
            raise self._failure
        with self._plain_errors():
            result = self._score() if self._progress.trained else self._train()
        return result | {"env_steps": self._progress.env_steps}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._algorithm.save_checkpoint(checkpoint_dir)
        self._selection.save(Path(checkpoint_dir))
        (Path(checkpoint_dir) / "progress.json").write_text(json.dumps(asdict(self._progress)))

    def load_checkpoint(self, checkpoint: str) -> None:
        self._algorithm.load_checkpoint(checkpoint)
        self._selection.load(Path(checkpoint))
        self._progress = _Progress(**json.loads((Path(checkpoint) / "progress.json").read_bytes()))
        self._clock_zero = None

    def cleanup(self) -> None:
        self._open_parts.close()

    def _train(self) -> dict[str, Any]:
        """Up to the next milestone, or until it is time to report."""
        from rollyard.rllib.results import env_steps_in, metrics_in

        experiment, progress = self._experiment, self._progress
        events = []
        if self._clock_zero is None:
            events.append({"kind": "phase", "text": "training", "facts": self._facts()})
            self._clock_zero = time.perf_counter() - progress.seconds
        spacing = milestone_spacing(experiment)
        milestone = min((progress.env_steps // spacing + 1) * spacing, experiment.steps)
        report_at = time.perf_counter() + _REPORT_SECONDS
        while True:
            result = self._algorithm.train()
            progress.env_steps = env_steps_in(result)
            progress.seconds = time.perf_counter() - self._clock_zero
            speed = {"speed/steps_per_second": progress.env_steps / progress.seconds}
            info = {
                f"info/{name}": mean for name, mean in self._algorithm.take_info_means().items()
            }
            metrics = metrics_in(result) | speed | info
            events += [*self._new_notices(metrics), self._metrics(metrics)]
            if progress.env_steps >= milestone:
                return self._at_milestone(events)
            if time.perf_counter() >= report_at:
                return {"events": events}

    def _at_milestone(self, events: list[Event]) -> dict[str, Any]:
        experiment, progress, selection = self._experiment, self._progress, self._selection
        progress.trained = progress.env_steps >= experiment.steps
        policy = self._algorithm.to_policy()
        if progress.trained or selection.is_affordable(progress.env_steps):
            evaluation = selection.consider(policy)
            events[-1]["values"] |= evaluation
            target = experiment.target_return
            progress.trained |= target is not None and evaluation["eval/return_mean"] >= target
        if progress.trained:
            events.append({"kind": "phase", "text": "scoring"})
        mark = progress.env_steps if selection.best is policy else 0
        return {"events": events, "should_checkpoint": True, BEST_MARK: mark}

    def _score(self) -> dict[str, Any]:
        """A step of its own, so that the last checkpoint is safe whatever happens here."""
        experiment, progress, policy = self._experiment, self._progress, self._selection.best
        assert policy is not None
        self.cleanup()  # the other envs make way
        final = score_as_set(policy, EnvSource.of(experiment), experiment)
        metrics = {
            "final/return_mean": final.return_mean,
            "final/return_ci95_low": final.return_ci95[0],
            "final/return_ci95_high": final.return_ci95[1],
            "final/random_return_mean": final.random_return_mean,
        }
        if final.baseline_return_mean is not None:
            metrics["final/baseline_return_mean"] = final.baseline_return_mean
        summary = {
            "env_steps": progress.env_steps,
            "steps_per_second": progress.env_steps / progress.seconds,
            "policy_env_steps": policy.env_steps,
            "score": asdict(final),
            "warnings": final.warnings,
        }
        return {"events": [self._metrics(metrics)], "summary": summary, "done": True}

    def _new_notices(self, metrics: dict[str, float]) -> list[Event]:
        notices, experiment = dict(self._algorithm.notices), self._experiment
        each = self._progress.env_steps // experiment.params.num_envs
        is_late = each >= _LONG_EPISODE or self._progress.env_steps >= experiment.steps
        if is_late and not metrics["train/episodes"] and self._selection.time_limit is None:
            notices["endless"] = (
                f"No episode has finished in {each:,} steps of each env. If the env can go on for "
                "ever, set max_episode_steps. Evaluation cuts its episodes at "
                f"{experiment.evaluation.max_steps or DEFAULT_MAX_STEPS:,} steps."
            )
        new = [subject for subject in notices if subject not in self._said]
        self._said.update(new)
        return [{"kind": "notice", "subject": subject, "text": notices[subject]} for subject in new]

    def _metrics(self, values: dict[str, float]) -> Event:
        step = self._progress.env_steps
        return {"kind": "metrics", "time": time.time(), "step": step, "values": values}

    def _facts(self) -> dict[str, str]:
        (reply,) = self._algorithm.learner_group.foreach_learner(lambda learner: learner.facts())
        facts: dict[str, str] = reply.get()
        return facts | {"env_kind": self._selection.env_kind}

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Any failure as a RunError that holds no secret, since Tune writes it to the log."""
        try:
            yield
        except Exception as error:
            text = str(error) if isinstance(error, RollyardError) else traceback.format_exc()
            raise RunError(scrub(text, secrets_in(self._experiment.model_dump()))) from None
