"""A policy's estimated return on some logs, or the reason why those logs cannot tell."""

import math
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from rollyard.core.scores import Interval
from rollyard.data.tables.logs import Logs
from rollyard.reports.statistics import mean_interval
from rollyard.reports.wording import count_of, number
from rollyard.tasks.logs import estimators
from rollyard.tasks.logs.fitted_q import fitted_q
from rollyard.tasks.logs.overlap import FOLDS, Overlap, noise_of, overlap_of

LEAST_EPISODES = 10 * FOLDS
_LEAST_DECISIONS, _ENOUGH_DECISIONS, _MOST_UNSUPPORTED = 30, 300, 0.05
_LEAST_REACH = 0.1  # of an episode's length
_EXPLORE = "`rollyard serve --log FOLDER --explore 0.1` logs such decisions."


@dataclass(frozen=True)
class Estimate:
    """The three estimates have a number for each episode, as `estimators.py` gives them.

    Attributes:
        reach: for how many steps in a row some of the logs follow the policy.
        slack: what an interval adds for the errors that no episode's luck shows.
        doubt: why the logs cannot tell, and what to log next.
    """

    doubly_robust: np.ndarray
    fitted_q: np.ndarray
    importance_sampling: np.ndarray | None  # None if no episode agrees throughout
    overlap: Overlap
    effective_episodes: float
    effective_decisions: float
    window: int
    reach: int
    slack: float
    doubt: str | None = None


def interval(values: np.ndarray, slack: float) -> Interval:
    low, high = mean_interval(values)
    return low - slack, high + slack


class Estimator:
    """For logs of at least `LEAST_EPISODES`."""

    def __init__(self, logs: Logs) -> None:
        self.logs, self._noise = logs, noise_of(logs)

    def __call__(self, actions: np.ndarray) -> Estimate:
        """`actions` are the policy's, in each row."""
        logs = self.logs
        with threadpool_limits(1):  # or a trial would take every core, and depend on their number
            overlap = overlap_of(logs, actions, self._noise)
        values = fitted_q(logs, overlap)
        weights, window = estimators.windowed_weights(logs, overlap.ratios, _ENOUGH_DECISIONS)
        _, reach = estimators.windowed_weights(logs, overlap.ratios, _LEAST_DECISIONS)
        whole = estimators.episode_weights(logs, overlap.ratios)
        robust, direct = (
            estimators.doubly_robust(logs, values, weights),
            estimators.direct(logs, values),
        )
        slack = (logs.sums(~overlap.is_supported) > 0).mean() * np.ptp(logs.returns)
        if window < logs.lengths.max():  # it corrects only a part of the model's error
            slack += 0.5 * abs(robust.mean() - direct.mean()) + 2 * values.error
        else:  # each fold's model depends on the other folds, which their spread does not show
            slack += 0.5 * values.error * min(overlap.ratios.std(), 1)
        # The kernel blurs an amount, and the model may miss some of what that changes.
        slack += 0.25 * abs(logs.sums(overlap.ratios * (values.own - values.logged)).mean())
        estimate = Estimate(
            robust,
            direct,
            estimators.self_normalized(logs, whole) if whole.any() else None,
            overlap,
            estimators.effective_count(whole),
            estimators.effective_count(weights),
            window,
            reach,
            float(slack),
        )
        return replace(estimate, doubt=self._doubt(estimate))

    def _doubt(self, estimate: Estimate) -> str | None:
        overlap = estimate.overlap
        if (unsupported := 1 - overlap.is_supported.mean()) > _MOST_UNSUPPORTED:
            return (
                f"in {unsupported:.0%} of the decisions, the old policy next to never did what "
                f"this one would. Log some decisions in which that is tried. {_EXPLORE}"
            )
        if estimate.effective_decisions < _LEAST_DECISIONS:
            return (
                f"the logged decisions that agree with it are worth only "
                f"{estimate.effective_decisions:.0f} of equal weight. Log more episodes, or "
                "explore more in them."
            )
        mean, error = overlap.ratios.mean(), overlap.ratios.std() / math.sqrt(len(overlap.ratios))
        if abs(mean - 1) > 4 * error + 0.1:
            return (
                f"the logs have its actions {mean:.2f} times as often as their probabilities say. "
                "Check that each is the probability of the action that was taken, that no rows "
                "were filtered out, and that no observed column was filled in after the decision."
            )
        if self.is_too_long(estimate):
            return (
                f"the logs follow it for only {count_of(estimate.reach, 'step')} in a row, and "
                f"their episodes have about {self.logs.lengths.mean():.0f}. Log a policy that is "
                f"closer to this one, on a small share of the cases. {_EXPLORE}"
            )
        return self._disagreement(estimate)

    def is_too_long(self, estimate: Estimate) -> bool:
        """Whether the policy could lead to states that the logs say nothing of, unnoticed."""
        return bool(estimate.reach < _LEAST_REACH * self.logs.lengths.mean())

    def _disagreement(self, estimate: Estimate) -> str | None:
        robust, others = estimate.doubly_robust, {"fitted Q evaluation": estimate.fitted_q}
        if (
            estimate.importance_sampling is not None
            and estimate.effective_episodes >= LEAST_EPISODES
        ):
            others["importance sampling"] = estimate.importance_sampling
        for name, other in others.items():
            differences = other - robust
            luck = 3 * differences.std() / math.sqrt(len(robust))
            if abs(differences.mean()) > luck + 0.25 * self.logs.returns.std() + 1e-9:
                return (
                    f"the doubly robust estimate is {number(robust.mean())}, and {name} gives "
                    f"{number(other.mean())}. Log the probability of each action, and every column "
                    "that the old policy or the outcome depends on."
                )
        return None
