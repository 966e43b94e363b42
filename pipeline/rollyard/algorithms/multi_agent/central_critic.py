"""A critic that sees the state of the whole game, beside an actor that sees only its own part."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollyard.environment.spaces.inputs import OBSERVATION_CLIP
from rollyard.nn.actor_critic import ActorCritic, DenseLayers
from rollyard.nn.network import InputTensors
from rollyard.nn.normalizers import RunningMoments


class CentralCritic(ActorCritic):
    """In training, the scaled state follows each row's features. Acting does without it."""

    def __init__(self, *parts: Any, rng: np.random.Generator, state_size: int) -> None:
        super().__init__(*parts, rng=rng)  # type: ignore[misc]
        sizes = [self.width + state_size, *self.settings.hidden, 1]
        self.critic = DenseLayers(sizes, self.settings.activation).orthogonal(1.0, rng)
        self.flatten()

    def embed(
        self, inputs: InputTensors, starts: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        own, state = inputs.features.tensor_split([self.num_features], dim=1)
        embedding, memory = super().embed(inputs._replace(features=own), starts)
        return torch.cat([embedding, state], dim=1), memory

    def outputs(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        return super().outputs(embedding[:, : self.width])


class StateScaler:
    """It standardises states by their running statistics, which no exported policy needs."""

    def __init__(self, size: int) -> None:
        self._moments = RunningMoments.empty(size)
        self._refresh()

    def add(self, states: np.ndarray) -> None:
        self._moments.add(states)
        self._refresh()

    def scaled(self, states: np.ndarray) -> np.ndarray:
        scaled: np.ndarray = (states - self._mean) / self._std
        return scaled.clip(-OBSERVATION_CLIP, OBSERVATION_CLIP, out=scaled)

    def get_state(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self._moments))

    def set_state(self, state: dict[str, Any]) -> None:
        self._moments = RunningMoments(**state)
        self._refresh()

    def _refresh(self) -> None:
        self._mean = self._moments.mean.astype(np.float32)
        self._std = self._moments.std().astype(np.float32)
