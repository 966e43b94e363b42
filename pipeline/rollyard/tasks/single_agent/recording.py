"""Writing a policy's episodes as a dataset."""

import contextlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.data import columns
from rollyard.data.reading import most_steps
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.source import EnvSource
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.seeds import Draws, Episodes, episode_seeds, generator, global_generators_seeded
from rollyard.tasks.recording import FILE_NAME, Recording, writing_into
from rollyard.tasks.single_agent.episodes import Decide, acting, play
from rollyard.tasks.single_agent.score import MAX_PARALLEL_ENVS, require_same_spaces


def record_episodes(
    policy: SingleAgentPolicy,
    source: EnvSource,
    experiment: Experiment,
    count: int,
    folder: Path,
    sample: bool,
) -> Recording:
    seed, steps, total = experiment.seed, 0, 0.0
    size = min(count, experiment.num_envs, MAX_PARALLEL_ENVS)
    with (
        writing_into(folder) as append,
        global_generators_seeded(seed, Episodes.RECORDING),
        contextlib.closing(source.plain_batch(size)) as envs,
    ):
        require_same_spaces(policy, envs, source)
        if envs.encoder.images:
            raise InputError("This env has images, which no offline algorithm here takes.")
        decide = acting(policy, envs, generator(seed, Draws.ACTIONS) if sample else None)
        for first in range(0, count, envs.size):
            wave = range(first, min(first + envs.size, count))
            append(table := _wave(envs, decide, experiment, wave))
            steps, total = steps + len(table), total + table["reward"].to_numpy().sum()
            if steps / wave.stop * count > (most := most_steps(envs.encoder)):
                raise InputError(
                    f"episodes: at {steps / wave.stop:,.0f} steps each, {count:,} are past a "
                    f"dataset's limit of {most:,} steps. Record fewer."
                )
    return Recording((folder / FILE_NAME).resolve(), count, steps, float(total) / count)


def _wave(envs: EnvBatch, decide: Decide, experiment: Experiment, episodes: range) -> pa.Table:
    before, after = [], []

    def decide_and_keep(is_first_step: bool, running: np.ndarray) -> np.ndarray:
        values = decide(is_first_step, running)
        before.append((np.flatnonzero(running), envs.inputs.features[running], values[running]))
        return values

    def keep(running: np.ndarray) -> None:
        ended = (envs.terminated | envs.truncated)[:, None]
        reached = np.where(ended, envs.final_inputs.features, envs.inputs.features)
        after.append([part[running] for part in (envs.rewards, envs.terminated, reached)])

    seeds = episode_seeds(experiment.seed, Episodes.RECORDING, episodes)
    played = play(envs, decide_and_keep, seeds, experiment.evaluation.max_steps, after_step=keep)
    parts = [np.concatenate(part) for each in (before, after) for part in zip(*each, strict=True)]
    order = np.argsort(parts[0], kind="stable")
    places, features, actions, rewards, terminated, reached = (part[order] for part in parts)
    steps = np.concatenate([np.arange(length) for length in played.lengths])
    encoder = envs.encoder
    table = {
        "episode": episodes.start + places,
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
