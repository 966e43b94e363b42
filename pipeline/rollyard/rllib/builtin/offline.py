"""One of RLlib's offline learners, on minibatches sampled from a dataset's arrays.

RLlib's own reader is a Ray Data pipeline, whose actors would need CPUs beyond the trial's.
"""

import contextlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import metrics as keys

from rollyard.config.schema import Experiment
from rollyard.core.interfaces import Trainer
from rollyard.core.records import Progress
from rollyard.data.reading import read_dataset
from rollyard.environment.report import EnvReport, episode_metrics
from rollyard.environment.source import EnvSource
from rollyard.nn.devices import training_device
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.rllib.builtin import learners
from rollyard.rllib.builtin.configs import build_config
from rollyard.rllib.builtin.env_runner import seed_torch
from rollyard.rllib.builtin.export import export_module
from rollyard.rllib.builtin.flat_envs import Scales, flat_actions, flat_spaces, scales_of
from rollyard.rllib.builtin.params import BCParams, RewardedParams
from rollyard.seeds import Draws, generator

_STATE_FILE = "offline.pkl"
# A tanh-squashed policy reaches a bound only at infinity, so an action there would swamp the loss.
_WITHIN_BOUNDS = 0.995


class OfflineTrainer(Trainer):
    """A step is one row of a minibatch."""

    def __init__(self, experiment: Experiment, has_q_network: bool) -> None:
        params = experiment.params
        assert isinstance(params, BCParams)
        training_device(bool(experiment.resources.gpus))
        self._experiment, self._params = experiment, params
        self._steps, self.env_report = 0, EnvReport()
        with contextlib.closing(EnvSource.of(experiment).plain_batch(1)) as envs:
            envs.reset([0])
            self._coders, self._masked = (envs.encoder, envs.decoder), envs.mask_source is not None
        self._data = data = read_dataset(str(experiment.dataset), *self._coders)
        self._dataset_metrics = episode_metrics(data.episodes())
        gamma = params.gamma if isinstance(params, RewardedParams) else 0
        self._scales = scales_of(envs.encoder, data.features, data.rewards, data.ends, gamma).only(
            params.normalize_observations,
            isinstance(params, RewardedParams) and params.normalize_rewards,
        )
        self._has_q_network = has_q_network
        if has_q_network:
            self._has_no_future = data.has_no_future()
        if experiment.algorithm == "marwil":
            self._to_go = data.to_go(gamma)
        seed_torch(experiment.seed)
        config = build_config(experiment, envs.decoder)
        self._learns_under_masks = self._masked and not data.masks.all()
        if self._learns_under_masks:
            learners.mix_into_learner(config, learners.Masks)
        self.learner = config.build_learner(spaces={DEFAULT_MODULE_ID: flat_spaces(*self._coders)})

    def train_until(self, step: int) -> Progress:
        experiment, size = self._experiment, self._params.minibatch_size
        seed_torch(experiment.seed, self._steps)
        rng = generator(experiment.seed, Draws.MINIBATCHES, self._steps)
        with learners.divergence_named(self.learner):
            while self._steps < step:
                batch = SampleBatch(self._minibatch(rng.choice(len(self._data.rewards), size)))
                self._steps += size
                steps = {keys.NUM_ENV_STEPS_SAMPLED_LIFETIME: self._steps}
                report = self.learner.update(batch=batch.as_multi_agent(), timesteps=steps)
        metrics = self._dataset_metrics | learners.learner_metrics(report[DEFAULT_MODULE_ID])
        return self.env_report.progress(self._steps, metrics)

    def export_policy(self) -> SingleAgentPolicy:
        parts = self._experiment, self._coders, self._scales, self._steps
        return export_module(self.learner.module[DEFAULT_MODULE_ID], *parts, masked=self._masked)

    def facts(self) -> dict[str, str]:
        return {"engine": "RLlib", "device": str(self.learner.device)}

    def save(self, folder: Path) -> None:
        state = {
            "learner": self.learner.get_state(),
            "adapted": learners.adapted_values(self.learner),
            "scales": tuple(self._scales),
            "steps": self._steps,
            "digest": self._data.digest(),
        }
        (folder / _STATE_FILE).write_bytes(pickle.dumps(state))

    def load(self, folder: Path) -> None:
        state = pickle.loads((folder / _STATE_FILE).read_bytes())
        self._scales, self._steps = Scales(*state["scales"]), state["steps"]
        learners.restore(self.learner, state["learner"], state["adapted"], self._steps)
        if state["digest"] != self._data.digest():
            text = "The dataset has changed since the checkpoint. The run goes on with the new one."
            self.env_report.note("changed dataset", text)

    def _minibatch(self, rows: np.ndarray) -> dict[str, Any]:
        data, scales, raw_actions = self._data, self._scales, self._data.raw_actions[rows]
        batch = {Columns.OBS: scales.standardize(data.features[rows])}
        if self._has_q_network:
            raw_actions = raw_actions.clip(-_WITHIN_BOUNDS, _WITHIN_BOUNDS)
            batch[Columns.NEXT_OBS] = scales.standardize(data.next_features[rows])
            batch[Columns.REWARDS] = (data.rewards[rows] / scales.reward).astype(np.float32)
            batch[Columns.TERMINATEDS] = self._has_no_future[rows]
        elif self._experiment.algorithm == "marwil":
            batch[Columns.VALUE_TARGETS] = self._returns(rows)
        if self._learns_under_masks:
            batch[learners.MASKS] = data.masks[rows]
        return batch | {Columns.ACTIONS: flat_actions(self._coders[1], raw_actions)}

    @torch.no_grad()
    def _returns(self, rows: np.ndarray) -> np.ndarray:
        """A truncated episode's return is bootstrapped from the critic."""
        sums, discounts, last = (column[rows] for column in self._to_go)
        final = self._scales.standardize(self._data.next_features[last])
        batch = {Columns.OBS: torch.from_numpy(final).to(self.learner.device)}
        later = self.learner.module[DEFAULT_MODULE_ID].compute_values(batch).numpy(force=True)
        returns: np.ndarray = sums / self._scales.reward + discounts * later
        return returns.astype(np.float32)
