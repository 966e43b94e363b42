"""The states of a rollout, which all the agents share.

A copy of the state in each agent's row would grow with the square of their number. So a row's
last feature is the place of its state in one table.
"""

from collections.abc import Sequence

import numpy as np

from rollyard.algorithms.multi_agent.collector import Record
from rollyard.environment.spaces.inputs import Inputs
from rollyard.sampling.rollout import Rollout


class StateTable:
    """Row `t * envs + env` is the state before step t. Others are added after those.

    `size` is that of the record's states, or 0 for a table that nothing points to.
    """

    def __init__(self, record: Record, size: int) -> None:
        times, envs, _ = record.states.shape
        self._parts = [record.states[..., :size].reshape(times * envs, size)]
        is_cut = record.truncated.any(axis=1)
        self.finals = np.zeros(is_cut.shape, np.int64)  # [time, env], where one was truncated
        self.finals[is_cut] = self.add(record.final_states[is_cut, :size])

    def add(self, states: np.ndarray) -> np.ndarray:
        """Returns their rows."""
        first = sum(map(len, self._parts))
        if len(states):
            self._parts.append(states)
        return first + np.arange(len(states))

    def at(self, rows: np.ndarray) -> np.ndarray:
        states: np.ndarray = self.whole()[rows] if len(rows) else self._parts[0][:0].copy()
        return states

    def whole(self) -> np.ndarray:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]


def pointing_to(inputs: Inputs, rows: np.ndarray) -> Inputs:
    features = np.concatenate([inputs.features, rows[..., None]], axis=-1, dtype=np.float32)
    return inputs._replace(features=features)


def state_rows(inputs: Inputs) -> np.ndarray:
    return inputs.features[..., -1].astype(np.int64)


def side_by_side(parts: Sequence[Rollout], tables: Sequence[np.ndarray]) -> Rollout:
    """The rollouts of several env runners as one, whose table is theirs one after another."""

    def moved(inputs: Inputs, first: int) -> Inputs:
        own = inputs._replace(features=inputs.features[..., :-1])
        return pointing_to(own, state_rows(inputs) + first)

    parts, first = list(parts), 0
    for index, (part, table) in enumerate(zip(parts, tables, strict=True)):
        if first and table.size:
            inputs, finals = moved(part.inputs, first), moved(part.final_inputs, first)
            parts[index] = part._replace(inputs=inputs, final_inputs=finals)
        first += len(table)
    return Rollout.side_by_side(parts)
