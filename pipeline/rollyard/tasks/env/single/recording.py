"""Writing a policy's episodes as a dataset."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.data.reading import most_steps
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.episode_order import EpisodeOrder
from rollyard.environment.source import EnvSource
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.seeds import Draws, Episodes, episode_seeds, generator
from rollyard.tasks.env.recording import FILE_NAME, Recording, writing_into
from rollyard.tasks.env.single.episodes import Acting, Decide, acting
from rollyard.tasks.env.single.score import require_same_spaces
from rollyard.tasks.env.single.scoring_envs import AgentEnvs
from rollyard.tasks.env.single.steps import StepLog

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
                log = StepLog(envs, decide, with_observations=True, with_next_observations=True)
                if isinstance(decide, Acting) and not envs.decoder.num_continuous:
                    log.probability_of, log.with_masks = decide.probability_of, policy.masked
                played, rows = log.play(wave, bound)
                episodes = np.arange(first, first + len(wave)).repeat(played.lengths)
                append(table := pa.table({"episode": episodes} | rows))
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
