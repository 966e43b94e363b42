"""The reported score: a policy on the plain env, beside a random one on the same seeds."""

import contextlib
import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from scipy.special import stdtrit

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.records import Score
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.observations import image_layout
from rollyard.environment.spaces.structure import describe, leaves
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.seeds import Episodes, episode_seeds, global_generators_seeded
from rollyard.tasks.single_agent.episodes import (
    Baseline,
    Decide,
    Played,
    acting_as_deployed,
    at_random,
    play,
)

MAX_PARALLEL_ENVS = 16
_MAX_COMPILED_ENVS = 256

Spaces = tuple[Space[Any], Space[Any]]  # of observations and of actions


def mean_interval(samples: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval for the mean of two or more samples."""
    count, mean = len(samples), float(samples.mean())
    margin = float(stdtrit(count - 1, 0.975) * samples.std(ddof=1)) / math.sqrt(count)
    return mean - margin, mean + margin


def score(
    policy: SingleAgentPolicy,
    source: EnvSource,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
    num_envs: int = MAX_PARALLEL_ENVS,
    baseline: str | None = None,
) -> Score:
    seeds = episode_seeds(seed, Episodes.REPORT, range(episodes))
    size = min(episodes, num_envs, MAX_PARALLEL_ENVS)
    with global_generators_seeded(seed, Episodes.REPORT):
        # A baseline may look at the envs themselves, so they must be in this process.
        envs = source.plain_batch(size) if baseline else source.array_batch(size)

    def play_with(decide: Decide) -> Played:
        with global_generators_seeded(seed, Episodes.REPORT):
            return play(envs, decide, seeds, max_steps)

    with contextlib.closing(envs):
        require_same_spaces(policy, envs, source)
        played = play_with(acting_as_deployed(policy, envs, seed))
        random = play_with(at_random(envs, seed))
        rival = None if baseline is None else play_with(Baseline(baseline, envs)).returns
    return Score(
        episodes=episodes,
        return_mean=float(played.returns.mean()),
        return_ci95=mean_interval(played.returns),
        random_return_mean=float(random.returns.mean()),
        episode_length_mean=float(played.lengths.mean()),
        episodes_cut=int(played.cut.sum()),
        baseline_return_mean=None if rival is None else float(rival.mean()),
        lead_over_baseline_ci95=None if rival is None else mean_interval(played.returns - rival),
        sampled=policy.sampled,
    )


def score_as_set(policy: SingleAgentPolicy, source: EnvSource, experiment: Experiment) -> Score:
    """Score it in no more envs at once than it trained in, since a simulator may allow no more."""
    settings, num_envs = experiment.evaluation, experiment.num_envs
    limits = settings.max_steps, num_envs
    return score(policy, source, settings.episodes, experiment.seed, *limits, settings.baseline)


def quick_score(policy: SingleAgentPolicy, source: EnvSource, experiment: Experiment) -> float:
    """The policy alone, on the env's fastest version. It ranks trials, and is never reported."""
    settings, seed = experiment.evaluation, experiment.seed
    seeds = episode_seeds(seed, Episodes.REPORT, range(settings.episodes))
    in_python = min(experiment.num_envs, MAX_PARALLEL_ENVS)
    with global_generators_seeded(seed, Episodes.REPORT):
        size = min(len(seeds), _MAX_COMPILED_ENVS)
        with contextlib.closing(source.fastest_batch(size, in_python)) as envs:
            decide = acting_as_deployed(policy, envs, seed)
            return float(play(envs, decide, seeds, settings.max_steps).returns.mean())


def require_same_spaces(
    trained_on: SingleAgentPolicy | EnvBatch | Spaces, envs: EnvBatch, source: EnvSource
) -> None:
    for kind, trained, given in zip(
        ("observation", "action"), spaces_of(trained_on), spaces_of(envs), strict=True
    ):
        if _form(trained, kind) != _form(given, kind):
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


def _form(space: Space[object], kind: str) -> list[object]:
    """What must match. The bounds of an observed quantity play no part in acting."""
    return [
        (path, leaf.shape, image_layout(leaf))
        if kind == "observation" and isinstance(leaf, spaces.Box)
        else (path, describe(leaf))
        for path, leaf in leaves(space, kind)
    ]
