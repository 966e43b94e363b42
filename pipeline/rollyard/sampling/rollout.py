"""The experience of one round of sampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.tensors import on_host

Infos = list[list[dict[str, Any]]]  # of a rollout's steps: [time][env]


class Rollout(NamedTuple):
    """[time, env, ...] arrays. After a `DevicePlay`, the inputs and actions are tensors."""

    inputs: Inputs  # [time + 1, env, ...]: the last row is for bootstrapping
    raw_actions: np.ndarray  # [time, env, actions]
    log_probs: np.ndarray
    rewards: np.ndarray  # as the env gave them
    terminated: np.ndarray
    truncated: np.ndarray  # never set together with `terminated`
    is_transition: (
        np.ndarray
    )  # false where a vector env spent the step on a reset, or an agent had no turn
    # Sums over the episode so far, this step included. They outlast a rollout.
    returns: np.ndarray
    discounted_returns: np.ndarray  # of the rewards after any clipping
    lengths: np.ndarray
    info_values: np.ndarray  # [time, env, keys], as in an `EnvBatch`
    # [truncations, ...], in the order of `truncated`. A `Collector` can add those of terminations.
    final_inputs: Inputs

    @classmethod
    def blank(cls, inputs: Inputs, actions: int, steps: int, info_keys: int = 0) -> "Rollout":
        """An empty rollout with room for a truncation at every step. Unused room costs nothing."""
        envs = len(inputs.features)
        shape = (steps, envs)

        def room(*rows: int) -> Inputs:
            return inputs.map(lambda part: np.empty((*rows, part.shape[1]), part.dtype))

        return cls(
            room(steps + 1, envs),
            np.empty((*shape, actions), np.float32),
            np.empty(shape, np.float32),
            np.empty(shape),
            np.empty(shape, bool),
            np.empty(shape, bool),
            np.ones(shape, bool),
            np.empty(shape),
            np.empty(shape),
            np.empty(shape, np.int64),
            np.empty((*shape, info_keys)),
            room(steps * envs),
        )

    @classmethod
    def side_by_side(cls, parts: Sequence["Rollout"]) -> "Rollout":
        """The rollouts of several env runners as one."""
        if len(parts) == 1:
            return parts[0]
        inputs, *dense, finals = zip(*parts, strict=True)
        times = np.concatenate([part.truncated.nonzero()[0] for part in parts])
        return cls._make(
            [
                _joined(inputs, axis=1),
                *(np.concatenate(arrays, axis=1) for arrays in dense),
                _joined(finals, axis=0).at(np.argsort(times, kind="stable")),
            ]
        )

    def on_host(self) -> "Rollout":
        inputs, finals = self.inputs.map(on_host), self.final_inputs.map(on_host)
        raw_actions = on_host(self.raw_actions)
        return self._replace(inputs=inputs, raw_actions=raw_actions, final_inputs=finals)

    def without_items(self) -> "Rollout":
        """For a kernel, since numba takes no objects."""
        if not self.inputs.items.shape[-1]:
            return self
        inputs, finals = self.inputs.without_items(), self.final_inputs.without_items()
        return self._replace(inputs=inputs, final_inputs=finals)

    def contiguous(self) -> "Rollout":
        """With every array in C order, which the kernels that read a rollout count on."""
        inputs, *dense, finals = self
        ordered = np.ascontiguousarray
        return Rollout._make([inputs.map(ordered), *map(ordered, dense), finals.map(ordered)])

    def only_envs(self, envs: range) -> "Rollout":
        if len(envs) == self.is_transition.shape[1]:
            return self
        columns, owners = slice(envs.start, envs.stop), self.truncated.nonzero()[1]
        return Rollout._make(
            [
                Inputs._make(part[:, columns].copy() for part in self.inputs),
                *(array[:, columns].copy() for array in self[1:-1]),
                self.final_inputs.at((envs.start <= owners) & (owners < envs.stop)),
            ]
        )

    def with_rewards(self, rewards: np.ndarray, gamma: float) -> "Rollout":
        """To learn from other rewards than the env's, whose `returns` it still reports.

        The discounted returns, which only set a scale, then start with the rollout.
        """
        discounted, goes_on = rewards.copy(), ~(self.terminated | self.truncated)
        for t in range(1, len(rewards)):
            discounted[t] += gamma * discounted[t - 1] * goes_on[t - 1]
        return self._replace(rewards=rewards, discounted_returns=discounted)

    @property
    def env_steps(self) -> int:
        return int(np.count_nonzero(self.is_transition))

    @property
    def has_final(self) -> np.ndarray:
        """[time, env]: the steps that have a row in `final_inputs`."""
        if len(self.final_inputs.features) == np.count_nonzero(self.truncated):
            return self.truncated
        ended: np.ndarray = self.truncated | self.terminated
        return ended

    def finished_episodes(self) -> tuple[list[tuple[float, int]], list[int]]:
        """The return and the length of each, in the order that they ended, and those times."""
        ended = (self.terminated | self.truncated).nonzero()
        episodes = zip(self.returns[ended].tolist(), self.lengths[ended].tolist(), strict=True)
        return list(episodes), ended[0].tolist()


def _joined(parts: Sequence[Inputs], axis: int) -> Inputs:
    return Inputs._make(np.concatenate(arrays, axis) for arrays in zip(*parts, strict=True))
