"""The reported score: a policy on the plain env, beside a random one on the same seeds."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from scipy.special import stdtrit

from rollyard.environment.batch import EnvBatch
from rollyard.environment.images import image_layout
from rollyard.environment.seeds import Episodes, episode_seeds, global_generators_seeded
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces import describe, leaves
from rollyard.errors import InputError
from rollyard.experiment.schema import Experiment
from rollyard.policy.baseline import Baseline
from rollyard.policy.episodes import Decide, Played, acting_as_deployed, at_random, play
from rollyard.policy.policy import Policy

MAX_PARALLEL_ENVS = 16
_MAX_COMPILED_ENVS = 256

Spaces = tuple[Space[Any], Space[Any]]  # of observations and of actions


@dataclass(frozen=True)
class Score:
    """`return_ci95` covers the luck of the episodes, not that of the training seed.

    `episodes_cut` counts the policy's episodes that had not ended at the step bound.
    `lead_over_baseline_ci95` is for the mean of the differences on each seed.
    `sampled` says whether the policy's actions were sampled, and not the most likely ones.
    """

    episodes: int
    return_mean: float
    return_ci95: tuple[float, float]
    random_return_mean: float
    episode_length_mean: float
    episodes_cut: int
    baseline_return_mean: float | None = None
    lead_over_baseline_ci95: tuple[float, float] | None = None
    sampled: bool = False

    @property
    def _is_poor(self) -> bool:
        """Whether it fails to beat a random policy clearly, or loses to the baseline."""
        lead = self.lead_over_baseline_ci95
        return self.return_ci95[0] <= self.random_return_mean or (lead is not None and lead[1] < 0)

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.return_ci95[0] <= self.random_return_mean:
            found.append("This policy is not clearly better than acting at random.")
        if (lead := self.lead_over_baseline_ci95) is not None and lead[0] <= 0:
            verdict = "worse than" if lead[1] < 0 else "not clearly better than"
            found.append(f"This policy is {verdict} the baseline.")
        if self.episodes_cut:
            found.append(
                f"{self.episodes_cut} episodes had not ended and were cut short. "
                "Set max_episode_steps to give the env a time limit."
            )
        return found

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Score":
        plain: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()
        }
        return cls(**plain)


def mean_interval(samples: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval for the mean of two or more samples."""
    count, mean = len(samples), float(samples.mean())
    margin = float(stdtrit(count - 1, 0.975) * samples.std(ddof=1)) / math.sqrt(count)
    return mean - margin, mean + margin


def score(
    policy: Policy,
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
        envs = source.plain_batch(size) if baseline else source.plain_arrays(size)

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


def score_as_set(policy: Policy, source: EnvSource, experiment: Experiment) -> Score:
    """In no more envs at once than train, since a simulator may allow no more."""
    settings, num_envs = experiment.evaluation, experiment.params.num_envs
    limits = settings.max_steps, num_envs
    return score(policy, source, settings.episodes, experiment.seed, *limits, settings.baseline)


def quick_score(policy: Policy, source: EnvSource, experiment: Experiment) -> float:
    """For ranking trials, and never reported: the policy alone, on the env's fastest version."""
    settings, seed = experiment.evaluation, experiment.seed
    seeds = episode_seeds(seed, Episodes.REPORT, range(settings.episodes))
    in_python = min(experiment.params.num_envs, MAX_PARALLEL_ENVS)
    with global_generators_seeded(seed, Episodes.REPORT):
        size = min(len(seeds), _MAX_COMPILED_ENVS)
        with contextlib.closing(source.fastest_batch(size, in_python)) as envs:
            decide = acting_as_deployed(policy, envs, seed)
            return float(play(envs, decide, seeds, settings.max_steps).returns.mean())


def require_same_spaces(
    trained_on: Policy | EnvBatch | Spaces, envs: EnvBatch, source: EnvSource
) -> None:
    for kind, trained, given in zip(
        ("observation", "action"), spaces_of(trained_on), spaces_of(envs), strict=True
    ):
        if _form(trained, kind) != _form(given, kind):
            raise InputError(
                f"The policy is trained on the {kind} space {trained}, but is evaluated on "
                f"{source.env} with {given}. The two must agree."
            )


def spaces_of(holder: Policy | EnvBatch | Spaces) -> Spaces:
    if isinstance(holder, tuple):
        return holder
    if isinstance(holder, Policy):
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
