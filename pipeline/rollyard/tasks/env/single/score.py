"""The reported score: a policy on the plain env, beside a random one on the same seeds."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rollyard.config.goals import INFO, Objective
from rollyard.core.errors import InputError
from rollyard.core.scores import Score, ScorePart
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.meta import return_key
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.observations import form_of
from rollyard.environment.spaces.privileged import seen_by_policy
from rollyard.environment.spaces.structure import Spaces
from rollyard.policy.options import OptionsPolicy
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.rules import Rule
from rollyard.reports.statistics import mean_interval
from rollyard.tasks.env.measures import Measured
from rollyard.tasks.env.score import as_score
from rollyard.tasks.env.scoring_envs import MAX_PARALLEL_ENVS
from rollyard.tasks.env.single.episodes import Baseline, acting_as_deployed, at_random
from rollyard.tasks.env.single.examples import Examples, chosen_examples
from rollyard.tasks.env.single.measures import check_objective
from rollyard.tasks.env.single.score_part import EpisodeScore, MetaPart
from rollyard.tasks.env.single.scoring_envs import THE_RETURN, AgentEnvs, PlayerFactory


class ScoreSettings(NamedTuple):
    episodes: int
    seed: int
    max_steps: int | None = None
    num_envs: int = MAX_PARALLEL_ENVS  # at once, since a simulator may allow no more
    baseline: str | None = None
    objective: Objective = THE_RETURN
    with_all_info: bool = False  # whether the table sums every key of `info`, or the plotted ones
    task_episodes: int = 0  # those of `meta`


def score(policy: SingleAgentPolicy | Rule, source: EnvSource, settings: ScoreSettings) -> Score:
    seed, objective, baseline = settings.seed, settings.objective, settings.baseline
    plotted = [*objective.info_keys, *source.reading.info_keys]
    keys = None if settings.with_all_info or settings.task_episodes else plotted
    examples = {name: Examples(plotted) for name in ("policy", "baseline")[: 2 if baseline else 1]}
    with contextlib.closing(scoring_envs(policy, source, settings)) as scoring:
        player = player_of(policy, scoring, source, seed)
        seeds, rival = scoring.seeds(settings.episodes), None
        played = scoring.measure(player, seeds, objective, keys, examples["policy"])
        random = scoring.measure(partial(at_random, seed=seed), seeds)
        if baseline is not None:
            rule = partial(Baseline, baseline)
            rival = scoring.measure(rule, seeds, objective, keys, examples["baseline"])
        # An override has had no check, and a key that the env never gives also sums to zero.
        has_every_key = all(played.columns[INFO + key].any() for key in objective.info_keys)
        if settings.with_all_info and not has_every_key:
            with scoring.for_a_player() as envs:
                check_objective(envs, objective, settings.max_steps)
    adaptation = [_episode_score(played, rival, n + 1) for n in range(settings.task_episodes)]
    part = MetaPart(adaptation) if adaptation else ScorePart()
    details = {"examples": chosen_examples(played, seeds, examples)}
    return as_score(
        scoring, seeds, played, random, rival, sampled=policy.sampled, part=part, details=details
    )


def _episode_score(played: Measured, rival: Measured | None, number: int) -> EpisodeScore:
    """An episode that the step bound left unfinished counts as zero."""
    name, zeros = INFO + return_key(number), np.zeros(len(played.returns))
    returns = played.columns.get(name, zeros)
    baseline = None if rival is None else float(rival.columns.get(name, zeros).mean())
    return EpisodeScore(float(returns.mean()), mean_interval(returns), baseline)


def scoring_envs(
    policy: SingleAgentPolicy | Rule, source: EnvSource, settings: ScoreSettings
) -> AgentEnvs:
    has_rule = settings.baseline is not None or isinstance(policy, Rule | OptionsPolicy)
    size = min(settings.episodes, settings.num_envs)
    return AgentEnvs.to_report(source, size, settings.seed, settings.max_steps, has_rule)


def player_of(
    policy: SingleAgentPolicy | Rule, scoring: AgentEnvs, source: EnvSource, seed: int
) -> PlayerFactory:
    if isinstance(policy, Rule):
        return partial(Baseline, policy.given, key="the rule")
    require_same_spaces(policy, scoring.envs, source)
    return partial(acting_as_deployed, policy, seed=seed)


def require_same_spaces(
    trained_on: SingleAgentPolicy | EnvBatch | Spaces,
    envs: EnvBatch,
    source: EnvSource,
    critic_only: Sequence[str] = (),
) -> None:
    """The env may have fields beside the policy's that are `critic_only`."""
    if isinstance(trained_on, SingleAgentPolicy):
        critic_only = trained_on.critic_only
    of_env = seen_by_policy(envs.encoder.space, critic_only), envs.decoder.space
    for kind, trained, given in zip(
        ("observation", "action"), spaces_of(trained_on), of_env, strict=True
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
