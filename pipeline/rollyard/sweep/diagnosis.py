"""What a finished run's curves say went wrong, in plain words."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollyard.environment.report import never_counted
from rollyard.experiment.changes import changed, scheduled_settings
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import redact
from rollyard.tracking.journal import Event, Frontier, series
from rollyard.tracking.trials import value_text

_WINDOW = 5
_LEAST_EXPLAINED = 0.1
_COLLAPSED_SHARE = 0.02


def diagnose(events: list[Event], experiment: Experiment, is_poor: bool) -> list[str]:
    """A good score needs no explaining, and a solved task looks much like these faults."""
    findings = [_other_env_config(events, experiment)]
    if is_poor and experiment.family == "own":  # the others' metrics and fixes differ
        findings += [_critic(events), _exploration(events, experiment.steps)]
    findings += [
        never_counted(key)
        for key in experiment.info_metrics
        if not series(events, f"info/{key}/mean")
    ]
    return [text for text in findings if text]


def _other_env_config(events: list[Event], experiment: Experiment) -> str | None:
    last_step = min(Frontier(events).env_steps, experiment.steps) - 1
    final = changed(experiment, scheduled_settings(experiment, last_step), "schedule").env_config
    if final in (experiment.env_config, experiment.scored_env_config):
        return None
    scored, trained = (value_text(redact(each)) for each in (experiment.scored_env_config, final))
    return (
        f"The policy is chosen and scored on env_config {scored:.300}, but the schedule ended "
        f"training on {trained:.300}. To score it there, set evaluation.env_config to that."
    )


def _critic(events: list[Event]) -> str | None:
    """By its best stretch: once a task is solved, returns are alike and the ratio is noise."""
    explained = [value for _, value in series(events, "value/explained_variance")]
    if len(explained) < 2 * _WINDOW:
        return None
    best = np.median(sliding_window_view(explained, _WINDOW), axis=1).max()
    if best >= _LEAST_EXPLAINED:
        return None
    return (
        f"The critic did not learn: at best it explained {max(best, 0):.0%} of the variance in "
        "returns. Unless they are mostly luck, the observation may lack something (try "
        "policy.frames or policy.memory), or params.gamma may look too far ahead."
    )


def _exploration(events: list[Event], budget: int) -> str | None:
    # The entropy of a continuous action has no floor, so its deviation is used instead.
    points = series(events, "update/action_std") or series(events, "update/entropy")
    if not points or points[0][1] <= 0:
        return None
    alive = [
        index for index, (_, value) in enumerate(points) if value > _COLLAPSED_SHARE * points[0][1]
    ]
    after = points[alive[-1] + 1 :]
    if not after or after[0][0] > budget / 2:
        return None
    return (
        f"Entropy collapsed by step {after[0][0]:,}, and the policy explored no further. "
        "Raise params.entropy_coef or lower params.lr."
    )
