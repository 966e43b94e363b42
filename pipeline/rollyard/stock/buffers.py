"""Seeding, saving and restoring the replay buffer of an algorithm that has one."""

from typing import Any

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rollyard.environment.seeds import Draws, generator
from rollyard.stock.replay import Steps

# A checkpoint travels through Ray with a trial's result, and a run keeps three.
MAX_SAVED_BYTES = 2**28


def seed(algorithm: Any, run_seed: int, env_steps: int) -> None:
    if hasattr(algorithm, "replay_buffer"):  # DreamerV3's
        algorithm.replay_buffer.rng = generator(run_seed, Draws.MINIBATCHES, env_steps)


def saved(algorithm: Any) -> tuple[int, list[Any]]:
    """How many steps it holds, and the newest of them that fit."""
    if hasattr(algorithm, "replay"):
        return len(algorithm.replay), algorithm.replay.newest(MAX_SAVED_BYTES)
    if not hasattr(algorithm, "replay_buffer"):
        return 0, []
    room, kept = MAX_SAVED_BYTES, []
    for episode in reversed(algorithm.replay_buffer.episodes):
        observations = episode.get_observations()
        if (room := room - observations.nbytes) < 0:
            break
        parts = observations, episode.get_actions(), episode.get_rewards()
        kept.append((*parts, episode.is_terminated))
    return algorithm.replay_buffer.get_num_timesteps(), kept[::-1]


def restore(algorithm: Any, state: tuple[int, list[Any]], format_version: int) -> str | None:
    """Gives a notice if some of it was lost."""
    held, kept = state
    restored = 0
    if kept and hasattr(algorithm, "replay"):
        steps = Steps._make(kept[:-1])
        if format_version == 1:  # it counted the later rows of a rollout, which lay side by side
            steps = steps._replace(ahead=np.minimum(steps.ahead, 1))
        algorithm.replay.add(steps, kept[-1])
        restored = len(kept[-1])
    elif kept:
        for observations, actions, rewards, terminated in kept:
            episode = SingleAgentEpisode(
                observations=list(observations),
                actions=list(actions),
                rewards=list(rewards),
                terminated=terminated,
                len_lookback_buffer=0,
            )
            algorithm.replay_buffer.add(episode.to_numpy())
            restored += len(episode)
    if restored == held:
        return None
    return (
        f"The replay buffer goes on with the newest {restored:,} of its {held:,} steps, since a "
        f"checkpoint keeps {MAX_SAVED_BYTES // 2**20} MiB of it."
    )
