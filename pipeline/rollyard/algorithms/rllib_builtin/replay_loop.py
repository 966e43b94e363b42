"""The training step of DQN and SAC around `Replay`, and replay buffers in checkpoints.

RLlib's own buffers are not used, since they make an episode object of each sampled row.
"""

from typing import Any

import numpy as np
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.sac import SAC
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.numpy import convert_to_numpy

from rollyard.algorithms.rllib_builtin.params import ReplayParams
from rollyard.algorithms.rllib_builtin.replay import Replay, Steps
from rollyard.seeds import Draws, generator

_SAMPLED = keys.NUM_ENV_STEPS_SAMPLED_LIFETIME

# A run writes a checkpoint about once a minute, and keeps three.
MAX_SAVED_BYTES = 2**28


class _ReplayLoop:
    replay: Replay

    def use(self, params: ReplayParams, seed: int) -> None:
        self.replay, self._replay_params, self._replay_seed = (
            Replay(params.buffer_size),
            params,
            seed,
        )

    def training_step(self: Any) -> None:
        params, metrics = self._replay_params, self.metrics
        before = int(metrics.peek((keys.ENV_RUNNER_RESULTS, _SAMPLED), default=0))
        episodes, reports = synchronous_parallel_sample(
            worker_set=self.env_runner_group,
            sample_timeout_s=None,
            _uses_new_env_runners=True,
            _return_metrics=True,
        )
        metrics.aggregate(reports, key=keys.ENV_RUNNER_RESULTS)
        for episode in episodes:
            self.replay.extend_episode(episode.id_, _steps_of(episode), episode.is_done)
        sampled = before + sum(map(len, episodes))
        updates = int(sampled * params.updates_per_step) - int(before * params.updates_per_step)
        if sampled < params.learning_starts or not updates:
            return
        rng = generator(self._replay_seed, Draws.MINIBATCHES, sampled)
        minibatches = self.replay.sample((updates, params.minibatch_size), params.prioritized, rng)
        for rows, weights in zip(*minibatches, strict=True):
            steps, lengths = self.replay.spans(rows, params.n_step, params.gamma)
            batch = {
                Columns.OBS: steps.features,
                Columns.ACTIONS: steps.actions,
                Columns.REWARDS: steps.rewards,
                Columns.NEXT_OBS: steps.next_features,
                Columns.TERMINATEDS: steps.terminated,
                "n_step": lengths,
                "weights": weights,
            }
            (report,) = self.learner_group.update(
                batch=SampleBatch(batch).as_multi_agent(), timesteps={_SAMPLED: sampled}
            )
            errors = report[DEFAULT_MODULE_ID].pop(keys.TD_ERROR_KEY)
            if params.prioritized:
                self.replay.note_errors(rows, np.ravel(convert_to_numpy(errors.peek())))
        metrics.aggregate([report], key=keys.LEARNER_RESULTS)
        self.env_runner_group.sync_weights(
            from_worker_or_learner_group=self.learner_group, inference_only=True
        )


class ReplayDQN(_ReplayLoop, DQN):
    pass


class ReplaySAC(_ReplayLoop, SAC):
    pass


def _steps_of(episode: Any) -> Steps:
    observations, is_last = episode.get_observations(), np.arange(len(episode))[::-1] == 0
    return Steps(
        observations[:-1],
        episode.get_actions(),
        episode.get_rewards().astype(np.float32),
        observations[1:],
        is_last & episode.is_terminated,
        np.where(is_last, 0, 1),
    )


def seed_buffer(algorithm: Any, run_seed: int, env_steps: int) -> None:
    if hasattr(algorithm, "replay_buffer"):  # DreamerV3's
        algorithm.replay_buffer.rng = generator(run_seed, Draws.MINIBATCHES, env_steps)


def buffer_state(algorithm: Any) -> tuple[int, list[Any]]:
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


def restore_buffer(algorithm: Any, state: tuple[int, list[Any]], format_version: int) -> str | None:
    """Returns a notice if some of it was lost."""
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
