"""A critic that sees the state of the whole game, beside an actor that sees only its own part."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.multi_agent.states import state_rows
from rollyard.algorithms.on_policy.engine import Batch, Coefficients, Diagnostics, Engine
from rollyard.environment.spaces.inputs import OBSERVATION_CLIP, Inputs
from rollyard.nn.actor_critic import ActorCritic
from rollyard.nn.network import InputTensors
from rollyard.nn.normalizers import RunningMoments
from rollyard.nn.sets import Embedding, context_of, with_context
from rollyard.nn.torso import DenseLayers

# The most features, with the states, that are laid out for an engine at one time.
NUMBERS_AT_ONCE = 2**22


class CentralCritic(ActorCritic):
    """In training, the scaled state follows each row's features. Acting does without it."""

    def __init__(self, *parts: Any, rng: np.random.Generator, state_size: int) -> None:
        super().__init__(*parts, rng=rng)  # type: ignore[misc]
        sizes = [self.width + state_size, *self.settings.hidden, 1]
        self.critic = DenseLayers(sizes, self.settings.activation).orthogonal(1.0, rng)
        self.flatten()

    def embed(self, inputs: InputTensors, starts: np.ndarray | None = None) -> tuple[Any, Tensor]:
        own, state = inputs.features.tensor_split([self.num_features], dim=1)
        embedding, memory = super().embed(inputs._replace(features=own), starts)
        return with_context(embedding, torch.cat([context_of(embedding), state], dim=1)), memory

    def outputs(self, embedding: Embedding) -> tuple[Tensor, Tensor]:
        return super().outputs(with_context(embedding, context_of(embedding)[:, : self.width]))


class _TooLarge(NamedTuple):
    """Inputs whose rows still point to their states."""

    inputs: Inputs


class EngineWithStates:
    """A PPO engine for rows that point into a table of states.

    It gives `engine` the rows with their states: a few minibatches at a time, if they are many.
    """

    def __init__(self, engine: Engine, num_features: int) -> None:
        self._engine, self._own = engine, num_features
        self.use(np.zeros((0, 0), np.float32))

    def use(self, states: np.ndarray) -> None:
        self._table = np.pad(states, [(0, 0), (self._own, 0)])  # with room for a row's own features
        self._rows_at_once = max(NUMBERS_AT_ONCE // max(self._table.shape[1], 1), 1)

    def hold(self, inputs: Inputs) -> Any:
        is_small = len(inputs.features) <= self._rows_at_once
        return self._laid_out(inputs) if is_small else _TooLarge(inputs)

    def values(self, inputs: Any) -> np.ndarray:
        if not isinstance(inputs, _TooLarge):
            return self._engine.values(inputs)
        rows, size = inputs.inputs, self._rows_at_once
        parts = (
            rows.at(slice(first, first + size)) for first in range(0, len(rows.features), size)
        )
        return np.concatenate([self._engine.values(self._laid_out(part)) for part in parts])

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        if not isinstance(batch.inputs, _TooLarge):
            return self._engine.update(batch, order, bounds, coefficients)
        count, epochs = len(bounds) - 1, []
        at_once = max(self._rows_at_once // int(np.diff(bounds).max()), 1)
        unlimited = coefficients._replace(target_kl=math.inf)
        for shuffled in order:
            means = np.zeros(len(Diagnostics._fields))
            for first in range(0, count, at_once):
                edges = bounds[first : first + at_once + 1]
                rows = shuffled[edges[0] : edges[-1]]
                columns = (column[rows] for column in batch[1:])
                part = Batch(self._laid_out(batch.inputs.inputs.at(rows)), *columns)
                in_order = np.arange(len(rows))[None]
                diagnostics = self._engine.update(part, in_order, edges - edges[0], unlimited)
                means += np.multiply(diagnostics, (len(edges) - 1) / count)
            epochs.append(Diagnostics._make(means))
            if epochs[-1].approx_kl > coefficients.target_kl:
                break
        return Diagnostics._make(np.mean(epochs, axis=0).tolist())._replace(epochs=len(epochs))

    def _laid_out(self, inputs: Inputs) -> Any:
        features = self._table[state_rows(inputs)]
        features[:, : self._own] = inputs.features[:, :-1]
        return self._engine.hold(inputs._replace(features=features))


class StateScaler:
    """Standardises states by their running statistics, which no exported policy needs."""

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
        self._mean, self._std = self._moments.normalizer()
