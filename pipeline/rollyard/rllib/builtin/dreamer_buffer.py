"""DreamerV3's replay buffer in a checkpoint. RLlib's other algorithms here have no buffer."""

from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rollyard.seeds import Draws, generator

# A run writes a checkpoint about once a minute, and keeps three.
MAX_SAVED_BYTES = 2**28


def seed_buffer(algorithm: Any, run_seed: int, env_steps: int) -> None:
    if hasattr(algorithm, "replay_buffer"):
        algorithm.replay_buffer.rng = generator(run_seed, Draws.MINIBATCHES, env_steps)


def buffer_state(algorithm: Any) -> tuple[int, list[Any]]:
    """How many steps it holds, and the newest of them that fit."""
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


def restore_buffer(algorithm: Any, state: tuple[int, list[Any]]) -> str | None:
    """Returns a notice if some of it was lost."""
    held, kept = state
    restored = 0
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
