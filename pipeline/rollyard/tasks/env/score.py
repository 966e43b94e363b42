"""The evaluation and the reported score that follow from measured episodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollyard.config.goals import Bound, chance_in, label_of
from rollyard.core.policy import Policy
from rollyard.core.records import Evaluation
from rollyard.core.scores import Interval, ObjectiveScore, Score
from rollyard.reports.statistics import share_interval
from rollyard.tasks.env.measures import CUT, RESET, Measured
from rollyard.tasks.env.scoring_envs import ScoringEnvs

_CAUTION = 1.5  # standard errors


def as_evaluation(policy: Policy, played: Measured, prefix: str) -> Evaluation:
    return_mean, objective = float(played.returns.mean()), played.objective
    if objective.is_the_return:
        return Evaluation(policy, return_mean)
    means, value = played.means, float(played.values.mean())
    metrics = {f"{prefix}/objective": means[label_of(objective.measure)]}
    for label in map(label_of, objective.subject_to):
        metrics[f"{prefix}/constraint/{label}"] = means[label]
    return Evaluation(policy, return_mean, metrics, objective=value, violation=played.violation)


def as_periodic_evaluation(
    policy: Policy,
    played: Measured,
    cost: int,
    margin: float,
    metrics: dict[str, float],
    taught: Sequence[Bound],
) -> Evaluation:
    """A `taught` bound counts as met only by a margin, since training keeps the policy near it."""
    metrics["eval/return_std"] = float(played.returns_by_seat.std())
    metrics["eval/episode_length_mean"] = float(played.lengths.mean())
    evaluation = as_evaluation(policy, played, "eval")
    constraints, cautious = {}, played.means
    for bound in taught:
        constraints[bound.label] = mean, error = played.mean_and_error(bound.label)
        cautious[bound.label] = mean + bound.sign * _CAUTION * error
    return replace(
        evaluation,
        metrics=metrics | evaluation.metrics,
        cost=cost,
        violation=played.objective.violation(cautious),
        margin=margin,
        constraints=constraints,
    )


def as_score(
    scoring: ScoringEnvs[Any],
    seeds: Sequence[int],
    played: Measured,
    random: Measured,
    rival: Measured | None,
    **fields: Any,
) -> Score:
    """The policy, random actions and any baseline have `played` the same `seeds` on `scoring`."""
    rounds, details = played.returns_by_round, fields.pop("details", {})
    table = {"episode": np.arange(len(seeds)), "seed": np.array(seeds)} | played.columns
    table["random_return"] = random.returns
    if rival is not None:
        own = (name for name in rival.columns if not name.startswith(RESET))
        table |= {f"baseline_{name}": rival.columns[name] for name in own}
        fields["baseline_return_mean"] = float(rival.returns_by_seat.mean())
        fields["lead_over_baseline_ci95"] = scoring.interval(rounds - rival.returns_by_round)
    if not played.objective.is_the_return:
        fields["objective"] = _objective_score(played, rival, scoring.objective_interval)
    return Score(
        episodes=len(seeds),
        return_mean=float(played.returns_by_seat.mean()),
        return_ci95=scoring.interval(rounds),
        random_return_mean=float(random.returns_by_seat.mean()),
        episode_length_mean=float(played.lengths.mean()),
        episodes_cut=int(played.columns[CUT].sum()),
        remarks=scoring.remarks(len(rounds)),
        details={"table": {name: column.tolist() for name, column in table.items()}} | details,
        **fields,
    )


def _objective_score(
    played: Measured, rival: Measured | None, interval: Callable[[np.ndarray], Interval]
) -> ObjectiveScore:
    objective, means = played.objective, played.means
    label = label_of(objective.measure)

    def interval_of(measure: str) -> Interval:
        column = played.columns[label_of(measure)]
        return (
            share_interval(column.mean(), len(column)) if chance_in(measure) else interval(column)
        )

    score = ObjectiveScore(
        name=label,
        is_minimized=objective.sign < 0,
        mean=means[label],
        ci95=interval_of(objective.measure),
        constraints={name: means[name] for name in map(label_of, objective.subject_to)},
        broken=objective.broken(means),
        bounds={label_of(name): bound for name, bound in objective.subject_to.items()},
        constraints_ci95={label_of(name): interval_of(name) for name in objective.subject_to},
    )
    if rival is None:
        return score
    return replace(
        score,
        baseline_mean=rival.means[label],
        lead_over_baseline_ci95=interval(played.values - rival.values),
        baseline_broken=objective.broken(rival.means),
        baseline_constraints={name: rival.means[name] for name in score.constraints},
    )
