"""The loop of GAIL and AIRL: PPO's, with the discriminator's reward between its two halves."""

import math
from typing import Any

import torch

from rollyard.algorithms.imitation.params import AIRLParams
from rollyard.algorithms.imitation.reward import DiscriminatorReward
from rollyard.algorithms.on_policy.building import OnPolicyLoop
from rollyard.algorithms.on_policy.learner import OnPolicyLearner
from rollyard.config.schema import Experiment
from rollyard.core.policy import Policy
from rollyard.core.records import Progress
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.sampling.collector import Collector
from rollyard.sampling.sampler import EnvSampler
from rollyard.training.building import closed_on_failure

_UNTRAINED_STEPS = 8_000


class ImitationLoop(OnPolicyLoop):
    sampler: EnvSampler
    learner: OnPolicyLearner

    def __init__(self, experiment: Experiment, learner_class: Any, device: torch.device) -> None:
        super().__init__(experiment, learner_class, device)
        self._is_airl = isinstance(experiment.params, AIRLParams)
        with closed_on_failure(self):
            self.reward = DiscriminatorReward(self.learner.network, self.learner.settings)
        self.reward_steps = [self.reward]

    def train_until(self, step: int) -> Progress:
        if self._is_airl and self.learner.settings.has_initial_policy and self.env_steps == 0:
            self._watch_an_untrained_policy()
        return super().train_until(step)

    def export_policy(self) -> Policy:
        policy = super().export_policy()
        assert isinstance(policy, SingleAgentPolicy)
        if self._is_airl:
            policy._reward = self.reward.exported()
        return policy

    def _watch_an_untrained_policy(self) -> None:
        """Give the discriminator bad steps to learn from, which a trained policy does not take.

        Without them, the reward could pay for a failure that only the teacher has shown.
        """
        envs, learner, settings = self.sampler.envs, self.learner, self.learner.settings
        length = math.ceil(min(_UNTRAINED_STEPS, self._experiment.steps / 10) / envs.size)
        actor = learner.new_actor(learner.fresh_network(), envs.size, settings)
        rollout = Collector(envs, actor, settings.seed).collect(length, settings.params, 0)
        self.reward.learn_from(rollout, self.env_steps)
        self.env_steps += rollout.env_steps
