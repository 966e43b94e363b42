"""The scores of several training seeds as one score, in each scenario too."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rollyard.config.goals import Objective
from rollyard.core.scores import (
    Interval,
    ObjectiveScore,
    Score,
    ScoreOverSeeds,
    baseline_value_of,
    value_of,
)
from rollyard.reports import statistics

BySeed = Mapping[int, Score]


def over_seeds(scores: BySeed, objective: Objective, start: BySeed) -> ScoreOverSeeds:
    """`start` has the scores of a sweep's starting settings on the same seeds, if they differ."""
    known = {seed: score for seed, score in scores.items() if score.return_mean is not None}
    if len(scores) - len(known) > len(scores) // 4:
        first = next(score for score in scores.values() if score.return_mean is None)
        return ScoreOverSeeds(**vars(first))
    scores, scenarios, first = known, {}, next(iter(known.values()))
    for name in dict.fromkeys(name for score in scores.values() for name in score.scenarios):
        scenarios[name] = over_seeds(_in(name, scores), objective, _in(name, start))
    failed = {
        name: why for score in scores.values() for name, why in score.failed_scenarios.items()
    }
    returns = _column(scores, lambda score: score.return_mean)
    baseline = _column(scores, lambda score: score.baseline_return_mean)
    random = _column(scores, lambda score: score.random_return_mean)
    shared = [seed for seed in scores if seed in start]
    chosen, starting = (np.array([value_of(side[s]) for s in shared]) for side in (scores, start))
    return ScoreOverSeeds(
        episodes=sum(score.episodes for score in scores.values()),
        return_mean=statistics.iqm(returns),
        return_ci95=_interval(returns, first.return_ci95),
        random_return_mean=statistics.iqm(random) if len(random) else None,
        episode_length_mean=statistics.iqm(_column(scores, lambda each: each.episode_length_mean)),
        episodes_cut=sum(score.episodes_cut for score in scores.values()),
        baseline_return_mean=statistics.iqm(baseline) if len(baseline) else None,
        lead_over_baseline_ci95=_lead(returns, baseline) or first.lead_over_baseline_ci95,
        sampled=any(score.sampled for score in scores.values()),
        objective=None if first.objective is None else _objective(scores, objective),
        scenarios=scenarios,
        failed_scenarios={name: why for name, why in failed.items() if name not in scenarios},
        grid=first.grid,
        part=first.part.over_seeds([score.part for score in scores.values()]),
        scores={seed: value_of(score) for seed, score in scores.items()},
        lead_over_start_ci95=_lead(chosen, starting),
    )


def _objective(scores: BySeed, objective: Objective) -> ObjectiveScore:
    each = [score.objective for score in scores.values() if score.objective is not None]
    first, values = each[0], _column(scores, value_of)
    baseline = _column(scores, baseline_value_of)
    by_seed = {
        name: np.array([one.constraints[name] for one in each]) for name in first.constraints
    }
    constraints = {name: statistics.iqm(column) for name, column in by_seed.items()}
    is_baseline_feasible = sum(bool(one.baseline_broken) for one in each) <= len(each) // 4
    return replace(
        first,
        mean=objective.sign * statistics.iqm(values),
        ci95=_interval(objective.sign * values, first.ci95),
        constraints=constraints,
        constraints_ci95={
            name: _interval(by_seed[name], ends) for name, ends in first.constraints_ci95.items()
        },
        baseline_constraints={
            name: statistics.iqm(np.array([one.baseline_constraints[name] for one in each]))
            for name in first.baseline_constraints
            if all(one.baseline_constraints for one in each)
        },
        broken=objective.broken(constraints),
        baseline_mean=objective.sign * statistics.iqm(baseline) if len(baseline) else None,
        lead_over_baseline_ci95=_lead(values, baseline) or first.lead_over_baseline_ci95,
        baseline_broken=[] if is_baseline_feasible else max(one.baseline_broken for one in each),
    )


def _in(scenario: str, scores: BySeed) -> BySeed:
    return {seed: s.scenarios[scenario] for seed, s in scores.items() if scenario in s.scenarios}


def _column(scores: BySeed, read: Callable[[Score], float | None]) -> np.ndarray:
    return np.array([value for value in map(read, scores.values()) if value is not None])


def _interval(values: np.ndarray, of_one_seed: Interval | None) -> Interval:
    return statistics.iqm_interval(values) if len(values) > 1 or not of_one_seed else of_one_seed


def _lead(first: np.ndarray, second: np.ndarray) -> Interval | None:
    return (
        statistics.lead_interval(first, second, paired=True)
        if len(first) == len(second) > 1
        else None
    )
