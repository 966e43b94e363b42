"""The reported score: a policy on the plain env, beside a random one on the same seeds."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space

from rollyard.config.goals import INFO, Objective, label_of
from rollyard.config.layers import overlay
from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError, ProcessLostError, RollyardError
from rollyard.core.policy import Policy
from rollyard.core.records import Evaluation
from rollyard.core.scores import EpisodeScore, Interval, ObjectiveScore, Score
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.meta import return_key
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.observations import form_of
from rollyard.policy.options import OptionsPolicy
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.rules import Rule
from rollyard.reports.statistics import mean_interval
from rollyard.seeds import Episodes
from rollyard.tasks.single_agent.episodes import (
    Baseline,
    acting_as_deployed,
    at_random,
)
from rollyard.tasks.single_agent.examples import Examples, best_median_worst
from rollyard.tasks.single_agent.measures import CUT, Measured, check_objective
from rollyard.tasks.single_agent.scoring_envs import (
    MAX_PARALLEL_ENVS,
    THE_RETURN,
    AgentEnvs,
    PlayerFactory,
)

_MAX_COMPILED_ENVS = 256

Spaces = tuple[Space[Any], Space[Any]]  # of observations and of actions


def score(
    policy: SingleAgentPolicy | Rule,
    source: EnvSource,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
    num_envs: int = MAX_PARALLEL_ENVS,
    baseline: str | None = None,
    objective: Objective = THE_RETURN,
    with_all_info: bool = False,
    task_episodes: int = 0,
) -> Score:
    """Its table has the sums of `info` that are plotted, or `with_all_info` of every key.

    `task_episodes` is that of `meta`.
    """
    plotted = [*objective.info_keys, *source.reading.info_keys]
    keys = None if with_all_info or task_episodes else plotted
    examples = {name: Examples(plotted) for name in ("policy", "baseline")[: 2 if baseline else 1]}
    scoring = scoring_envs(policy, source, seed, min(episodes, num_envs), max_steps, baseline)
    with contextlib.closing(scoring):
        player = player_of(policy, scoring, source, seed)
        seeds, rival = scoring.seeds(episodes), None
        played = scoring.measure(player, seeds, objective, keys, examples["policy"])
        random = scoring.measure(partial(at_random, seed=seed), seeds).returns
        if baseline is not None:
            rule = partial(Baseline, baseline)
            rival = scoring.measure(rule, seeds, objective, keys, examples["baseline"])
        # An override has had no check, and a key that the env never gives also sums to zero.
        if with_all_info and not all(played.columns[INFO + k].any() for k in objective.info_keys):
            with scoring.for_a_player() as envs:
                check_objective(envs, objective, max_steps)
    episodes, interval = len(seeds), scoring.interval
    table = {"episode": np.arange(episodes), "seed": np.array(seeds)} | played.columns
    table["random_return"] = random
    if rival is not None:
        table |= {f"baseline_{name}": column for name, column in rival.columns.items()}
    return Score(
        episodes=episodes,
        return_mean=float(played.returns.mean()),
        return_ci95=interval(played.returns),
        random_return_mean=float(random.mean()),
        episode_length_mean=float(played.lengths.mean()),
        episodes_cut=int(played.columns[CUT].sum()),
        baseline_return_mean=None if rival is None else float(rival.returns.mean()),
        lead_over_baseline_ci95=None if rival is None else interval(played.returns - rival.returns),
        sampled=policy.sampled,
        objective=None if objective.is_the_return else objective_score(played, rival, interval),
        adaptation=[_episode_score(played, rival, n + 1) for n in range(task_episodes)] or None,
        remarks=scoring.remarks(episodes),
        _details={
            "table": {name: column.tolist() for name, column in table.items()},
            "examples": best_median_worst(played.values, seeds, examples),
        },
    )


def _episode_score(played: Measured, rival: Measured | None, number: int) -> EpisodeScore:
    """An episode that the step bound left unfinished counts as zero."""
    name, zeros = INFO + return_key(number), np.zeros(len(played.returns))
    returns = played.columns.get(name, zeros)
    baseline = None if rival is None else float(rival.columns.get(name, zeros).mean())
    return EpisodeScore(float(returns.mean()), mean_interval(returns), baseline)


def scoring_envs(
    policy: SingleAgentPolicy | Rule,
    source: EnvSource,
    seed: int,
    size: int,
    max_steps: int | None,
    baseline: str | None = None,
) -> AgentEnvs:
    has_rule = baseline is not None or isinstance(policy, Rule | OptionsPolicy)
    return AgentEnvs.to_report(source, size, seed, max_steps, are_looked_at=has_rule)


def player_of(
    policy: SingleAgentPolicy | Rule, scoring: AgentEnvs, source: EnvSource, seed: int
) -> PlayerFactory:
    if isinstance(policy, Rule):
        return partial(Baseline, policy.given, key="the rule")
    require_same_spaces(policy, scoring.envs, source)
    return partial(acting_as_deployed, policy, seed=seed)


def score_as_set(
    policy: SingleAgentPolicy | Rule,
    source: EnvSource,
    experiment: Experiment,
    with_all_info: bool = False,
) -> Score:
    """The score on `source` and in each scenario, all on the same seeds.

    It takes no more envs at once than training did, since a simulator may allow no more.
    """
    settings = experiment.evaluation

    def score_on(source: EnvSource) -> Score:
        limits = settings.max_steps, experiment.num_envs
        goals = settings.baseline, experiment.objective
        details = with_all_info, experiment.meta.episodes if experiment.meta else 0
        return score(policy, source, settings.episodes, experiment.seed, *limits, *goals, *details)

    main, scenarios, failed = score_on(source), {}, {}
    for name, changes in settings.scenarios.items():
        try:
            scenarios[name] = score_on(replace(source, config=overlay(source.config, changes)))
        except ProcessLostError:
            raise
        except RollyardError as error:  # a failed run would rank last, and so change a choice
            failed[name] = scrub(str(error), known_secrets(experiment.model_dump()))[-1000:]
    return replace(main, scenarios=scenarios, failed_scenarios=failed)


def quick_score(policy: SingleAgentPolicy, source: EnvSource, experiment: Experiment) -> Measured:
    """The policy alone, on the env's fastest version. It ranks trials, and is never reported."""
    episodes = experiment.evaluation.episodes
    size = min(episodes, _MAX_COMPILED_ENVS)
    with contextlib.closing(AgentEnvs.to_choose(source, size, experiment, Episodes.REPORT)) as envs:
        player = partial(acting_as_deployed, policy, seed=experiment.seed)
        return envs.measure(player, envs.seeds(episodes), experiment.objective)


def objective_score(
    played: Measured,
    rival: Measured | None,
    interval: Callable[[np.ndarray], Interval] = mean_interval,
) -> ObjectiveScore:
    objective, means = played.objective, played.means
    label = label_of(objective.measure)
    found = ObjectiveScore(
        name=label,
        is_minimized=objective.sign < 0,
        mean=means[label],
        ci95=interval(played.columns[label]),
        constraints={name: means[name] for name in map(label_of, objective.subject_to)},
        broken=objective.broken(means),
    )
    if rival is None:
        return found
    return replace(
        found,
        baseline_mean=rival.means[label],
        lead_over_baseline_ci95=interval(played.values - rival.values),
        baseline_broken=objective.broken(rival.means),
    )


def as_evaluation(policy: Policy, played: Measured, prefix: str) -> Evaluation:
    found, objective = Evaluation(policy, float(played.returns.mean())), played.objective
    if objective.is_the_return:
        return found
    means = played.means
    metrics = {f"{prefix}/objective": means[label_of(objective.measure)]}
    metrics |= {
        f"{prefix}/constraint/{key}": means[key] for key in map(label_of, objective.subject_to)
    }
    value = float(played.values.mean())
    return replace(found, metrics=metrics, objective=value, violation=played.violation)


def is_clearly_better(played: Measured, other: Measured) -> bool:
    """The constraints come first."""
    if played.violation != other.violation:
        return played.violation < other.violation
    return is_clear(played.values - other.values)


def is_clear(lead: np.ndarray) -> bool:
    """Whether the mean of these differences is significantly above zero (95% interval)."""
    return len(lead) > 1 and mean_interval(lead)[0] > 0


def require_same_spaces(
    trained_on: SingleAgentPolicy | EnvBatch | Spaces, envs: EnvBatch, source: EnvSource
) -> None:
    for kind, trained, given in zip(
        ("observation", "action"), spaces_of(trained_on), spaces_of(envs), strict=True
    ):
        if form_of(trained, kind) != form_of(given, kind):
            raise InputError(
                f"The policy is trained on the {kind} space {trained}, but is evaluated on "
                f"{source.env} with {given}. The two must agree."
            )


def spaces_of(holder: SingleAgentPolicy | EnvBatch | Spaces) -> Spaces:
    if isinstance(holder, tuple):
        return holder
    if isinstance(holder, SingleAgentPolicy):
        return holder.observation_space, holder.action_space
    return holder.encoder.space, holder.decoder.space
