"""The reported score: an estimate on held-out episodes, beside the logs' own return or a rule's."""

from dataclasses import replace

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.core.policy import Policy
from rollyard.core.scores import Score
from rollyard.data.tables.logs import Logs
from rollyard.policy.rules import Rule
from rollyard.reports.statistics import mean_interval
from rollyard.tasks.logs import differences
from rollyard.tasks.logs.decisions import decisions_of
from rollyard.tasks.logs.estimate import LEAST_EPISODES, Estimate, Estimator, interval
from rollyard.tasks.logs.score_part import EstimatorValue, LogsPart, LogsScore

_SEEN = (
    "these episodes had a part in training it or in choosing it, so any estimate on them would "
    "flatter it. Give an evaluation.dataset of new ones."
)


def score_on(
    logs: Logs, player: Policy | Rule, experiment: Experiment, is_new: bool = True
) -> Score:
    count, rule = len(logs.keys), experiment.evaluation.baseline
    logged = float(logs.returns.mean()) if count else None
    is_logged = ~np.isnan(logs.probabilities)
    source = "logged" if is_logged.all() else "partly estimated" if is_logged.any() else "estimated"
    about = LogsScore(logged, source, None, rule and rule.rpartition("/")[2])
    length = len(is_logged) / max(count, 1)
    unknown = Score(
        count, None, None, None, length, 0, None if rule else logged, sampled=player.sampled
    )
    if count < LEAST_EPISODES or not is_new:
        few = f"{count} episodes are held out, and an estimate needs {LEAST_EPISODES}. Log more."
        return replace(unknown, part=LogsPart(replace(about, cannot_tell=few if is_new else _SEEN)))

    estimator, actions = Estimator(logs), decisions_of(player, logs, experiment.seed, "the rule")
    own = estimator(actions)
    part = LogsPart(_described(about, logs, actions, own))
    table = {"episode": np.arange(count), "length": logs.lengths, "logged_return": logs.returns}
    if own.doubt is not None:
        return replace(unknown, part=part, details={"table": _as_lists(table)})
    table["estimate"], rival, slack, remarks = own.doubly_robust, logs.returns, own.slack, []
    if rule is not None:
        other = estimator(decisions_of(Rule(rule), logs, experiment.seed, "evaluation.baseline"))
        rival, slack = other.doubly_robust, slack + other.slack
        if other.doubt is not None:
            remarks.append(f"The logs cannot tell how good the baseline is: {other.doubt}")
    # The lead of a policy that does just what was logged is zero, and not a rounding error.
    slack += 1e-6 * float(np.abs(logs.returns).max())
    return replace(
        unknown,
        return_mean=float(own.doubly_robust.mean()),
        return_ci95=interval(own.doubly_robust, own.slack),
        baseline_return_mean=None if remarks else float(rival.mean()),
        lead_over_baseline_ci95=None if remarks else interval(own.doubly_robust - rival, slack),
        remarks=remarks,
        part=part,
        details={"table": _as_lists(table)},
    )


def _described(about: LogsScore, logs: Logs, actions: np.ndarray, own: Estimate) -> LogsScore:
    def value(values: np.ndarray | None, has_interval: bool = True) -> EstimatorValue:
        if values is None:
            return EstimatorValue(None, None)
        return EstimatorValue(float(values.mean()), mean_interval(values) if has_interval else None)

    # A kernel biases importance sampling by more than its interval would show.
    has_enough = own.effective_episodes >= LEAST_EPISODES and not logs.layout.decoder.num_continuous
    return replace(
        about,
        cannot_tell=own.doubt,
        estimates={
            "doubly_robust": replace(
                value(own.doubly_robust), ci95=interval(own.doubly_robust, own.slack)
            ),
            "importance_sampling": value(own.importance_sampling, has_enough),
            "fitted_q": value(own.fitted_q),
        },
        effective_episodes=own.effective_episodes,
        effective_decisions=own.effective_decisions,
        window=own.window,
        unsupported_share=float(1 - own.overlap.is_supported.mean()),
        differing_share=float(differences.differs(own.overlap).mean()),
        overlap=differences.overlap_rows(own.overlap),
        actions=differences.action_rows(logs, actions),
        differences=differences.difference_rows(logs, actions, own.overlap),
    )


def _as_lists(table: dict[str, np.ndarray]) -> dict[str, list[float]]:
    return {name: column.tolist() for name, column in table.items()}
