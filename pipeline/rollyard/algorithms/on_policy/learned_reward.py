"""Training on a learned reward in place of the env's."""

import abc
from dataclasses import replace
from typing import Any

import numpy as np

from rollyard.algorithms.on_policy.learner import Settings
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.sampling.rollout import Rollout
from rollyard.sampling.sampler import Experience
from rollyard.training.learner import Spaces
from rollyard.training.loop import RewardStep

# A learned reward sees an action only after it has been clipped to its bounds. Without this cost, a
# policy drifts to where all its noise is clipped, and then explores no more.
_OVERSHOOT_COST = 0.2


class LearnedRewardStep(RewardStep):
    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        self.encoder = ObservationEncoder(spaces[0])
        self.decoder = ActionDecoder(spaces[1], settings.policy.huge_bound)
        self.gamma, self._range = settings.params.gamma, dict[str, float]()

    @abc.abstractmethod
    def rewards(self, rollout: Rollout, env_steps: int) -> np.ndarray:
        """[time, env]."""

    def apply(self, experience: Experience[Rollout], env_steps: int) -> Experience[Rollout]:
        rollout, decoder = experience.steps, self.decoder
        overshoot = rollout.raw_actions - decoder.to_raw_actions(
            decoder.to_values(rollout.raw_actions)
        )
        cost = _OVERSHOOT_COST * np.square(overshoot).sum(axis=2)
        rewards = (self.rewards(rollout, env_steps) - cost) * rollout.is_transition
        lowest, highest = float(rewards.min()), float(rewards.max())
        self._range = {"train/reward_min": lowest, "train/reward_max": highest}
        return replace(experience, steps=rollout.with_rewards(rewards, self.gamma))

    def metrics(self) -> dict[str, float]:
        return self._range


class RecoveredReward(LearnedRewardStep):
    """The reward that an earlier run of AIRL has exported, for `reward_from`."""

    def __init__(self, reward: Any, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        self._reward = reward

    def rewards(self, rollout: Rollout, env_steps: int) -> np.ndarray:
        count, newest_frame = rollout.is_transition.size, slice(-self.encoder.num_features, None)
        features = rollout.inputs.features[:-1, :, newest_frame].reshape(count, -1)
        steps = features, rollout.raw_actions.reshape(count, -1), rollout.terminated.ravel()
        rewards: np.ndarray = self._reward(self.decoder, *steps, self.gamma)
        return rewards.reshape(rollout.is_transition.shape)
