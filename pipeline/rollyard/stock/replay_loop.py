"""The training step of DQN and SAC, with RLlib's runners and learner around `Replay`.

RLlib's buffers make an episode object of each drawn row.
"""

from typing import Any

import numpy as np
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.sac import SAC
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.numpy import convert_to_numpy

from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.params import ReplayParams
from rollyard.stock.replay import Replay, Steps

_SAMPLED = keys.NUM_ENV_STEPS_SAMPLED_LIFETIME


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
        drawn = self.replay.draw((updates, params.minibatch_size), params.prioritized, rng)
        for rows, weights in zip(*drawn, strict=True):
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
