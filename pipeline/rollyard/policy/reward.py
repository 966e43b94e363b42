"""The reward that AIRL has recovered. It is saved beside the policy, and runs in numpy."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.inputs import Inputs
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.storage import migrations

FORMAT_VERSION, REWARD_FILE = 1, "reward.safetensors"
LARGEST_REWARD = 5.0  # log odds beyond this say only that one side is never there
_LONGEST_HORIZON = 1000


def steps_after_the_end(gamma: float) -> float:
    """gamma + gamma^2 + ...: what the absorbing state counts for, from the step that enters it."""
    return gamma / max(1 - gamma, 1 / _LONGEST_HORIZON)


def action_features(decoder: ActionDecoder, raw_actions: np.ndarray) -> np.ndarray:
    """Each choice one-hot, and then the continuous decisions as the env got them, within bounds."""
    return decoder.encoded(decoder.to_raw_actions(decoder.to_values(raw_actions)))


@dataclass(frozen=True)
class LearnedReward:
    """`network` reads the observation's features, and with `sees_actions` those of the action."""

    network: MlpNetwork
    sees_actions: bool
    after_the_end: float  # the reward of each step in the absorbing state

    def __call__(
        self,
        decoder: ActionDecoder,
        features: np.ndarray,
        raw_actions: np.ndarray,
        terminated: np.ndarray,
        gamma: float,
    ) -> np.ndarray:
        """For rows of steps. One that terminates also gets all that follows it, under `gamma`."""
        if self.sees_actions:
            features = np.hstack([features, action_features(decoder, raw_actions)])
        none = features[:, :0]
        outputs, _ = self.network(Inputs(features, none, none, none, none))
        later = self.after_the_end * steps_after_the_end(gamma)
        earned = outputs[:, 0].astype(float).clip(-LARGEST_REWARD, LARGEST_REWARD)
        rewards: np.ndarray = earned + later * terminated
        return rewards

    def as_bytes(self) -> bytes:
        network = self.network
        description = {
            "format_version": FORMAT_VERSION,
            "network": [network.sizes, network.activation, network.observation_clip],
            "sees_actions": self.sees_actions,
            "after_the_end": self.after_the_end,
        }
        return safetensors.numpy.save(network.tensors, {"reward": json.dumps(description)})

    @classmethod
    def load(cls, file: Path) -> Self:
        with safetensors.safe_open(file, "numpy") as opened:
            description = json.loads(opened.metadata()["reward"])
            migrations.require_known_version(description["format_version"], FORMAT_VERSION, file)
            tensors = {name: opened.get_tensor(name) for name in list(opened.keys())}
        network = MlpNetwork(tensors, *description["network"])
        return cls(network, description["sees_actions"], description["after_the_end"])
