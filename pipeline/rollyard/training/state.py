"""How far a trial has come, as its checkpoints hold it, and the rules for when it stops."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rollyard.config.schema import Experiment
from rollyard.core.records import Evaluation, StoppedBy
from rollyard.policy.loading import read_policy
from rollyard.storage import migrations

FORMAT_VERSION = 3
# In a checkpoint, beside the trainer's own files.
STATE_FILE, _SELECTION_FILE, _BEST_POLICY = "progress.json", "selection.json", "policy"


@dataclass
class TrialState:
    """The names of its fields are part of the checkpoint's format."""

    format_version: int = FORMAT_VERSION
    env_steps: int = 0
    seconds: float = 0.0  # from the first rollout to the latest update
    trained: bool = False
    judged: list[Any] | None = None  # the latest `Standing`
    evaluations: list[float] = field(default_factory=list)
    lineage: list[list[Any]] = field(default_factory=list)  # as in a `TrialRecord`
    saved_by: str | None = None
    attempt: int = 0  # of the command that saved it: 1, and one more for each resume
    training_return: float | None = None  # the latest mean
    stage: int = 0  # of the curriculum
    has_passed_last_stage: bool = False
    evaluations_without_gain: int = 0
    stopped_by: StoppedBy | None = None  # None where it is `steps` that ends training
    limits: list[Any] | None = None  # those under which it was saved
    # These three are saved apart.
    best: Evaluation | None = None
    below_peak: float = 0.0  # `best` may score less than the highest so far, within its margin
    evaluation_cost: int = 0

    def consider(self, evaluation: Evaluation, is_optimal: bool = False) -> None:
        """Keep the evaluated policy if it is the best so far, or is known to be optimal."""
        self.evaluation_cost += evaluation.cost
        peak = -math.inf if self.best is None else self.best.merit + self.below_peak
        is_gain = self.best is None or evaluation.merit > peak
        self.evaluations_without_gain = 0 if is_gain else self.evaluations_without_gain + 1
        if is_optimal or self.best is None or evaluation.merit + evaluation.margin >= peak:
            self.best = evaluation
            self.below_peak = 0.0 if is_optimal else max(0.0, peak - evaluation.merit)

    def reason_to_stop(self, experiment: Experiment, latest: Evaluation) -> StoppedBy | None:
        target, patience = experiment.target_return, experiment.stop.patience
        if target is not None and latest.return_mean >= target and not latest.violation:
            return "target_return"
        if self.stage < len(experiment.curriculum) - 1:  # a plateau counts only in the last stage
            self.evaluations_without_gain = 0
        if patience is not None and self.evaluations_without_gain >= patience:
            return "stop.patience"
        return None

    def go_on_if_extended(self, experiment: Experiment) -> None:
        """A trial whose limits have changed since its checkpoint trains up to the new ones."""
        target, best, limits = experiment.target_return, self.best, _limits_of(experiment)
        has_target = target is not None and best is not None and best.return_mean >= target
        is_extended = migrations.saved_limits(self.limits, limits, has_target) != limits
        if is_extended and self.trained and self.env_steps < experiment.steps:
            self.trained, self.stopped_by, self.evaluations_without_gain = False, None, 0
        elif self.env_steps >= experiment.steps and self.best is not None:
            self.trained = True

    def save(self, folder: Path, experiment: Experiment, name: str | None, attempt: int) -> None:
        selection: dict[str, Any] = {"best_return": None, "steps_spent": self.evaluation_cost}
        if (best := self.best) is not None:
            best.policy.save_compact(folder / _BEST_POLICY)
            selection["best_return"] = best.return_mean
            selection |= {"objective": best.objective, "violation": best.violation}
            selection["below_peak"] = self.below_peak
        (folder / _SELECTION_FILE).write_text(json.dumps(selection))
        fields = asdict(replace(self, best=None, limits=_limits_of(experiment)))
        del fields["best"], fields["below_peak"], fields["evaluation_cost"]
        fields |= {"format_version": FORMAT_VERSION, "saved_by": name, "attempt": attempt}
        (folder / STATE_FILE).write_text(json.dumps(fields))

    @classmethod
    def load(cls, folder: Path) -> "TrialState":
        fields = json.loads((folder / STATE_FILE).read_bytes())
        migrations.require_known_version(fields["format_version"], FORMAT_VERSION, "The checkpoint")
        selection = json.loads((folder / _SELECTION_FILE).read_bytes())
        state = cls(**fields, evaluation_cost=selection["steps_spent"])
        state.below_peak = selection.get("below_peak", 0.0)
        if (folder / _BEST_POLICY).is_dir():
            state.best = Evaluation(
                read_policy(folder / _BEST_POLICY),
                selection["best_return"],
                objective=selection.get("objective"),
                violation=selection.get("violation", 0.0),
            )
        return state


def _limits_of(experiment: Experiment) -> list[Any]:
    stop = experiment.stop
    return [experiment.steps, experiment.target_return, stop.patience, stop.minutes]
