"""An on-policy learner outside the product: imitate the better half of each rollout's steps."""

import math

import numpy as np
import torch

from rollyard.algorithms.on_policy.advantages import rewards_to_go
from rollyard.algorithms.on_policy.torch_engine import TorchActor
from rollyard.config.fields import Positive
from rollyard.config.params import CollectorParams
from rollyard.nn.adam import AdamState, adam_step
from rollyard.nn.building import build_network
from rollyard.nn.network import InputTensors
from rollyard.sampling.rollout import Rollout
from rollyard.training.learner import NetworkLearner
from rollyard.training.spec import LearnerSpec


class EliteParams(CollectorParams):
    lr: Positive = 0.01


class EliteLearner(NetworkLearner):
    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.adam, self.loss = AdamState.fresh(network.weights), math.nan

    @classmethod
    def new_network(cls, spaces, settings):
        return build_network(*spaces, settings.policy, settings.seed, normalized=False)

    @classmethod
    def new_actor(cls, network, num_envs, settings):
        return TorchActor(network, num_envs)

    def update(self, batch, env_steps):
        network, params = self.network, self.settings.params
        rollout = Rollout.side_by_side([part.steps for part in batch])
        ended = rollout.terminated | rollout.truncated
        returns = rewards_to_go(rollout.rewards, ended, params.gamma)
        times, envs = np.nonzero(returns >= np.median(returns, axis=1, keepdims=True))
        inputs = InputTensors.of(rollout.inputs.at((times, envs)))
        policy = network.distribution(network.embed(inputs)[0], inputs.masks)
        loss = -policy.log_prob(torch.from_numpy(rollout.raw_actions[times, envs])).mean()
        self.adam.differentiate(loss, network.trained_parameters())
        adam_step(network.weights, self.adam, params.lr, math.inf)
        self.loss = loss.item()

    def metrics(self):
        return {"update/policy_loss": self.loss}

    def get_state(self):
        return self.adam.get_state() | {"network": self.network.arrays()}

    def set_state(self, state):
        self.adam.set_state(state)
        self.network.load_arrays(state["network"])


SPECS = [
    LearnerSpec(
        name="elite",
        params=EliteParams,
        learner=f"{__name__}:EliteLearner",
        live_params=("lr",),
    )
]
