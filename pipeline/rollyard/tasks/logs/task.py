"""The task of logs with no env. Its parts are slow to import, so they wait until needed."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Task
from rollyard.core.policy import Policy
from rollyard.core.records import Checked, Evaluation, Plan
from rollyard.core.scores import Score
from rollyard.environment.checks.survey import Survey
from rollyard.environment.loading.separate_process import call_in_new_process
from rollyard.environment.recipe import users_code
from rollyard.policy.rules import Rule

if TYPE_CHECKING:
    from rollyard.tasks.logs.estimate import Estimator

_MOST_SELECTION_ROWS = 50_000


class LogsTask(Task):
    def __init__(self, experiment: Experiment, factory: None = None) -> None:
        super().__init__(experiment)
        self._selection: Estimator | None = None

    def check(self, plan: Plan) -> Checked:
        from rollyard.tasks.logs.preflight import check_here

        if not self.experiment.own_code:
            return check_here(self.experiment, plan)
        if plan.is_debugged:
            return check_here(self.experiment, plan, True)
        return call_in_new_process("evaluation.baseline", check_here, self.experiment, plan, True)

    def data_files(self) -> list[Path]:
        from rollyard.data.reading import files_of

        return [file for path in self.experiment.datasets for file in files_of(path)[0]]

    def survey(self) -> Survey:
        from rollyard.tasks.logs.coverage import survey_of
        from rollyard.tasks.logs.parts import parts_of, scored_part

        parts = parts_of(self.experiment, None)
        return survey_of(parts, scored_part(self.experiment, parts.whole.layout, ())[0])

    def evaluate(self, policy: Policy, training_return: float | None = None) -> Evaluation:
        """By a cautious estimate: a standard error below the doubly robust one."""
        import numpy as np

        from rollyard.tasks.logs.decisions import decisions_of
        from rollyard.tasks.logs.estimate import LEAST_EPISODES, Estimator
        from rollyard.tasks.logs.parts import layout_of, parts_of

        policy = policy.with_sampling(self.experiment.evaluation.actions == "sampled")
        if self._selection is None:
            parts = parts_of(self.experiment, layout_of(policy))
            logs, lengths = parts.selection, parts.selection.lengths
            if len(lengths) < LEAST_EPISODES:  # nothing can be told, so the latest is kept
                return Evaluation(policy, float(parts.training.returns.mean()), margin=math.inf)
            is_needed = np.arange(len(lengths)) < LEAST_EPISODES
            self._selection = Estimator(
                logs.only(is_needed | (lengths.cumsum() <= _MOST_SELECTION_ROWS))
            )
        estimator, logs = self._selection, self._selection.logs
        estimate = estimator(decisions_of(policy, logs, self.experiment.seed, ""))
        values = estimate.doubly_robust
        error = float((values - logs.returns).std()) / math.sqrt(len(values))
        cautious = float(values.mean()) - error - estimate.slack
        metrics = {"eval/cautious_return": cautious}
        metrics["eval/unsupported_share"] = float(1 - estimate.overlap.is_supported.mean())
        # Among policies that these episodes cannot tell apart, the one that trained longer is kept.
        margin = math.inf if estimator.is_too_long(estimate) else error
        return Evaluation(policy, float(values.mean()), metrics, objective=cautious, margin=margin)

    def quick_score(self, policy: Policy) -> Evaluation:
        """On the episodes that choose, so that a search never sees the held-out ones."""
        evaluation = self.evaluate(policy)
        return Evaluation(policy, evaluation.return_mean, objective=evaluation.score)

    def score(self, policy: Policy | Rule) -> Score:
        from rollyard.tasks.logs.parts import layout_of, scored_part
        from rollyard.tasks.logs.score import score_on

        layout = None if isinstance(policy, Rule) else layout_of(policy)
        logs, is_new = scored_part(self.experiment, layout, getattr(policy, "seen", ()))
        return score_on(logs, policy, self.experiment, is_new)

    def score_stored(self, policy: Policy | Rule, video: Path | None = None) -> Score:
        if video is not None:
            raise InputError("video: logs have nothing to render.")
        from rollyard.tasks.logs.parts import layout_of, logs_in

        if self.experiment.evaluation.dataset is not None:  # no check has shown its notices
            layout = None if isinstance(policy, Rule) else layout_of(policy)
            for text in logs_in(self.experiment, "evaluation.dataset", layout).notices:
                print(f"Note: {text}", file=sys.stderr)
        with users_code(self.experiment):
            return self.score(policy)

    def score_rule(self, rule: Rule) -> Score:
        return self.score_stored(rule)
