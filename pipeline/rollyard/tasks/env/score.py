"""The evaluation and the reported score that follow from measured episodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollyard.config.goals import chance_in, label_of
from rollyard.config.schema import Experiment
from rollyard.core.policy import Policy
from rollyard.core.records import Evaluation
from rollyard.core.scores import Interval, ObjectiveScore, Score
from rollyard.reports.statistics import share_interval
from rollyard.tasks.env.measures import CUT, RESET, Measured
from rollyard.tasks.env.scoring_envs import ScoringEnvs

_CAUTION, _CLEAR = 1.5, 3.0  # standard errors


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
    policy: Policy, played: Measured, cost: int, margin: float, metrics: dict[str, float]
) -> Evaluation:
    metrics["eval/return_std"] = float(played.returns_by_seat.std())
    metrics["eval/episode_length_mean"] = float(played.lengths.mean())
    evaluation = as_evaluation(policy, played, "eval")
    return replace(evaluation, metrics=metrics | evaluation.metrics, cost=cost, margin=margin)


def judged_with_caution(
    evaluation: Evaluation,
    played: Measured,
    experiment: Experiment,
    play: Callable[[int], Measured],
) -> Evaluation:
    """Training keeps a policy near a taught bound, so that counts as met only by a margin.

    A few episodes can show that a bound is broken, but not that it holds, since a cost often comes
    from rare ones. So `play` may be asked for more.
    """
    if not (bounds := experiment.taught_bounds):
        return evaluation
    cost, constraints = evaluation.cost, {b.label: played.mean_and_error(b.label) for b in bounds}
    episodes = experiment.episodes_to_judge_bounds(float(played.lengths.mean()))
    is_clearly_broken = any(
        not bound.holds_for(mean - bound.sign * _CLEAR * error)
        for bound, (mean, error) in zip(bounds, constraints.values(), strict=True)
    )
    if episodes > experiment.evaluation.periodic_episodes and not is_clearly_broken:
        played = play(episodes)
        cost += int(played.lengths.sum())
        constraints = {label: played.mean_and_error(label) for label in constraints}
    cautious = {
        bound.label: mean + bound.sign * _CAUTION * error
        for bound, (mean, error) in zip(bounds, constraints.values(), strict=True)
    }
    means = {f"eval/constraint/{label}": mean for label, (mean, _) in constraints.items()}
    return replace(
        evaluation,
        metrics=evaluation.metrics | means,
        cost=cost,
        violation=played.objective.violation(played.means | cautious),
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
