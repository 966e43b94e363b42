"""Writing a policy's episodes as a dataset."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.data import columns
from rollyard.data.reading import most_steps
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.episode_order import EpisodeOrder
from rollyard.environment.source import EnvSource
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.seeds import Draws, Episodes, episode_seeds, generator
from rollyard.tasks.recording import FILE_NAME, Recording, writing_into
from rollyard.tasks.single_agent.episodes import Decide, acting, play
from rollyard.tasks.single_agent.score import require_same_spaces
from rollyard.tasks.single_agent.scoring_envs import AgentEnvs

_SEEDS_AT_ONCE = 1000


def record_episodes(
    policy: SingleAgentPolicy,
    source: EnvSource,
    experiment: Experiment,
    count: int,
    folder: Path,
    sample: bool,
) -> Recording:
    seed, steps, total = experiment.seed, 0, 0.0
    size, max_steps = min(count, experiment.num_envs), experiment.evaluation.max_steps
    scoring = AgentEnvs.to_report(source, size, seed, max_steps, True, Episodes.RECORDING)

    def player(envs: EnvBatch) -> Decide:
        return acting(policy, envs, generator(seed, Draws.ACTIONS) if sample else None)

    with writing_into(folder) as append, contextlib.closing(scoring):
        require_same_spaces(policy, scoring.envs, source)
        if scoring.envs.encoder.images:
            raise InputError("This env has images, which no offline algorithm here takes.")
        bound = scoring.step_bound_for(player, scoring.seeds(1))
        seeds = _seeds(scoring.order, seed, count)
        with scoring.for_a_player() as envs:
            decide = player(envs)
            for first in range(0, count, envs.size):
                wave = list(itertools.islice(seeds, envs.size))
                append(table := _wave(envs, decide, wave, bound, first))
                steps, total = steps + len(table), total + table["reward"].to_numpy().sum()
                if (length := steps / (first + len(wave))) * count > most_steps(envs.encoder):
                    raise InputError(
                        f"episodes: at {length:,.0f} steps each, {count:,} are past a dataset's "
                        f"limit of {most_steps(envs.encoder):,} steps. Record fewer."
                    )
    return Recording((folder / FILE_NAME).resolve(), count, steps, float(total) / count)


def _seeds(order: EpisodeOrder, seed: int, count: int) -> Iterator[int]:
    """A lap at a time, since `count` may be far more than a dataset can hold."""
    lap = order.length or _SEEDS_AT_ONCE
    for first in range(0, count, lap):
        places = range(first, min(first + lap, count))
        yield from order.in_laps(episode_seeds(seed, Episodes.RECORDING, places))


def _wave(
    envs: EnvBatch, decide: Decide, seeds: list[int], max_steps: int, first_episode: int
) -> pa.Table:
    before, after = [], []

    def decide_and_keep(is_first_step: bool, running: np.ndarray) -> np.ndarray:
        values = decide(is_first_step, running)
        before.append((np.flatnonzero(running), envs.inputs.features[running], values[running]))
        return values

    def keep(running: np.ndarray) -> None:
        ended = (envs.terminated | envs.truncated)[:, None]
        reached = np.where(ended, envs.final_inputs.features, envs.inputs.features)
        after.append([part[running] for part in (envs.rewards, envs.terminated, reached)])

    played = play(envs, decide_and_keep, seeds, max_steps, after_step=keep)
    parts = [np.concatenate(part) for each in (before, after) for part in zip(*each, strict=True)]
    order = np.argsort(parts[0], kind="stable")
    places, features, actions, rewards, terminated, reached = (part[order] for part in parts)
    steps = np.concatenate([np.arange(length) for length in played.lengths])
    encoder = envs.encoder
    table = {
        "episode": first_episode + places,
        "step": steps,
        **columns.named(
            columns.observation_columns(encoder), columns.from_features(encoder, features)
        ),
        **columns.named(columns.action_columns(envs.decoder), actions),
        "reward": rewards,
        "terminated": terminated,
        "truncated": (steps == played.lengths[places] - 1) & ~terminated,
        **columns.named(
            columns.observation_columns(encoder, "next_obs"),
            columns.from_features(encoder, reached),
        ),
    }
    return pa.table(table)
