"""The actor and the critic."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollyard.environment.actions import ActionDecoder
from rollyard.environment.observations import ObservationEncoder
from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.schema import PolicySettings
from rollyard.ppo.distribution import ActionDistribution
from rollyard.ppo.normalizers import OBSERVATION_CLIP


class Snapshot(NamedTuple):
    """All that acting depends on, as it travels from the learner to the env runners."""

    weights: np.ndarray
    observation_mean: np.ndarray
    observation_std: np.ndarray


class ActorCritic(nn.Module):
    """Two separate MLPs behind one observation normaliser.

    Every parameter is a view into the one flat tensor `weights`, in the order log_std, actor,
    critic. The compiled engine works on that same memory.
    """

    observation_mean: Tensor
    observation_std: Tensor

    def __init__(
        self,
        encoder: ObservationEncoder,
        decoder: ActionDecoder,
        settings: PolicySettings,
        seed: int,
        normalized: bool = True,
    ) -> None:
        super().__init__()
        self.encoder, self.decoder, self.settings = encoder, decoder, settings
        self.actor_sizes = [encoder.size, *settings.hidden, decoder.num_outputs]
        self.critic_sizes = [encoder.size, *settings.hidden, 1]
        rng = generator(seed, Draws.WEIGHTS)
        self.log_std = nn.Parameter(torch.full((decoder.num_continuous,), settings.log_std_init))
        # The actor's small last layer starts the policy out close to uniform.
        self.actor = _mlp(self.actor_sizes, settings.activation, 0.01, rng)
        self.critic = _mlp(self.critic_sizes, settings.activation, 1.0, rng)
        self.register_buffer("observation_mean", torch.zeros(encoder.size))
        self.register_buffer("observation_std", torch.ones(encoder.size))
        # Without a normaliser nothing is known about the scale, so nothing is clipped.
        self.observation_clip = OBSERVATION_CLIP if normalized else math.inf
        self.flatten()

    def flatten(self) -> None:
        """Point the parameters into one tensor. Needed again after a move to another device."""
        self.weights = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(self.weights, self.parameters())

    def normalize(self, observations: Tensor) -> Tensor:
        features = (observations - self.observation_mean) / self.observation_std
        return features.clamp(-self.observation_clip, self.observation_clip)

    def distribution(self, features: Tensor) -> ActionDistribution:
        return ActionDistribution(self.actor(features), self.log_std, self.decoder.choices.tolist())

    def value(self, features: Tensor) -> Tensor:
        values: Tensor = self.critic(features).squeeze(-1)
        return values

    def shift_values(self, shift: float) -> None:
        self.weights[-1] += shift  # the critic's output bias

    def snapshot(self) -> Snapshot:
        return Snapshot(*(tensor.cpu().numpy().copy() for tensor in self._snapshot_tensors()))

    def load_snapshot(self, snapshot: Snapshot) -> None:
        """For a network on the CPU, as those that act are."""
        for tensor, array in zip(self._snapshot_tensors(), snapshot, strict=True):
            tensor.numpy()[:] = array

    def _snapshot_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weights, self.observation_mean, self.observation_std


def _mlp(
    sizes: list[int], activation: str, last_gain: float, rng: np.random.Generator
) -> nn.Sequential:
    torch_rng = torch.Generator().manual_seed(int(rng.integers(2**63)))
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(pairwise(sizes)):
        is_last = index == len(sizes) - 2
        linear = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(linear.weight, last_gain if is_last else math.sqrt(2), torch_rng)
        nn.init.zeros_(linear.bias)
        layers += (
            [linear] if is_last else [linear, nn.Tanh() if activation == "tanh" else nn.ReLU()]
        )
    return nn.Sequential(*layers)
