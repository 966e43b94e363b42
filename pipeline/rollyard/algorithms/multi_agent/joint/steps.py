"""A step of all the trained agents as one row of a replay buffer, and back again.

A row's features are every agent's, then a flag for each that says whether it acts, and then the
state. Its decisions are every agent's, and then each one's own reward.
"""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from rollyard.algorithms.multi_agent.collector import Record
from rollyard.algorithms.multi_agent.identity import Identities
from rollyard.algorithms.multi_agent.joint.losses import TeamBatch
from rollyard.algorithms.multi_agent.states import StateTable
from rollyard.algorithms.off_policy.replay import Minibatch
from rollyard.environment.spaces.inputs import Inputs
from rollyard.sampling.collector import tally
from rollyard.sampling.rollout import Rollout


class JointRollouts:
    """The rollouts of the whole team, with a column for each env.

    Their reward is the agents' mean. Unless `is_common`, it is the mean size of theirs, which
    serves only to set the scale.
    """

    def __init__(self, gamma: float, is_common: bool) -> None:
        self._gamma, self._is_common = gamma, is_common
        self._sums = np.zeros((0, 3))  # as in a `Collector`

    def of(self, record: Record, states: StateTable) -> Rollout:
        steps, envs = record.ended.shape
        truncated = record.ended & record.truncated.any(axis=1)
        inputs = self._joined(
            [each.inputs for each in record.policies], record.acting, record.states
        )
        times = np.flatnonzero(truncated.any(axis=1))
        finals = [each.final_inputs.at(times) for each in record.policies]
        final_inputs = self._joined(finals, record.truncated[times], record.final_states[times])
        parts = [_by_env(each.raw_actions, envs) for each in record.policies]
        rewards = record.rewards if self._is_common else np.abs(record.rewards)
        rollout = (
            Rollout.blank(inputs.at(0), 0, steps)
            ._replace(
                inputs=inputs,
                raw_actions=np.concatenate(
                    [*parts, record.rewards.swapaxes(1, 2)], 2, dtype=np.float32
                ),
                rewards=rewards.mean(axis=1),
                terminated=record.ended & ~truncated,
                truncated=truncated,
                final_inputs=final_inputs.at(truncated[times]),
            )
            .contiguous()
        )
        if len(self._sums) != envs:
            self._sums = np.zeros((envs, 3))
        tally(rollout, self._sums, self._gamma, math.inf)
        return rollout

    def get_state(self) -> Any:
        return self._sums.copy()

    def set_state(self, state: Any) -> None:
        self._sums = state.copy()

    def _joined(self, inputs: list[Inputs], acting: np.ndarray, states: np.ndarray) -> Inputs:
        envs = acting.shape[2]
        features, *others = (
            [_by_env(part, envs) for part in parts] for parts in zip(*inputs, strict=True)
        )
        features += [acting.swapaxes(1, 2).astype(np.float32), states]
        each = features, *others
        return Inputs._make(np.concatenate(parts, axis=2) for parts in each)


def _by_env(array: np.ndarray, envs: int) -> np.ndarray:
    """[time, agents * envs, width] to [time, envs, agents * width]."""
    time, rows, width = array.shape
    by_agent = array.reshape(time, rows // envs, envs, width)
    return by_agent.swapaxes(1, 2).reshape(time, envs, rows // envs * width)


class Widths(NamedTuple):
    """Of one agent of a policy."""

    features: int
    pixels: int
    masks: int
    raw_actions: int


class JointRows:
    """Where each policy's part of a row lies."""

    def __init__(self, widths: list[Widths], identities: list[Identities], state_size: int) -> None:
        self._identities, agents = identities, [len(each.codes) for each in identities]
        self._agents, self.num_agents = agents, sum(agents)
        totals = [
            [count * width for width in own] for own, count in zip(widths, agents, strict=True)
        ]
        edges = [list(accumulate(sizes, initial=0)) for sizes in zip(*totals, strict=True)]
        self._columns = [[slice(*each) for each in pairwise(part)] for part in edges]
        features, pixels, masks, raw_actions = (part[-1] for part in edges)
        self._flags = slice(features, features + self.num_agents)
        self.num_raw_actions = raw_actions + self.num_agents
        widths_of_row = self._flags.stop + state_size, pixels, masks, 0, 0
        kinds = np.float32, np.uint8, bool, np.float32, np.float32
        self.blank = Inputs._make(
            np.zeros((1, n), kind) for n, kind in zip(widths_of_row, kinds, strict=True)
        )

    def inputs_of(self, joint: Inputs, index: int) -> Inputs:
        """One policy's inputs, with a row for each of its agents in each of the `joint` rows."""
        features, pixels, masks = (self._part(joint[part], part, index) for part in range(3))
        none = np.zeros((len(features), 0), np.float32)
        inputs = Inputs(features, pixels, masks, none, none)
        agents = np.arange(len(features)) % self._agents[index]
        return self._identities[index].added_to(inputs, agents)

    def acting_in(self, joint: Inputs) -> np.ndarray:
        return joint.features[:, self._flags]

    def context_in(self, joint: Inputs) -> np.ndarray:
        """What a mixer or a critic sees: who acts, and the state."""
        return joint.features[:, self._flags.start :]

    def rewards_in(self, raw_actions: np.ndarray) -> np.ndarray:
        return raw_actions[..., -self.num_agents :]

    def batch(self, drawn: Minibatch, rewards: np.ndarray, contexts: list[np.ndarray]) -> TeamBatch:
        policies = range(len(self._agents))
        return TeamBatch(
            [self.inputs_of(drawn.inputs, index) for index in policies],
            [self._part(drawn.raw_actions, 3, index) for index in policies],
            self.acting_in(drawn.inputs).copy(),
            contexts[0],
            rewards,
            drawn.discounts,
            [self.inputs_of(drawn.next_inputs, index) for index in policies],
            self.acting_in(drawn.next_inputs).copy(),
            contexts[1],
        )

    def _part(self, joint: np.ndarray, part: int, index: int) -> np.ndarray:
        block, agents = joint[:, self._columns[part][index]], self._agents[index]
        return np.ascontiguousarray(block).reshape(len(block) * agents, block.shape[1] // agents)
