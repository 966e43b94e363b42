"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495).

A step that missed its goal is replayed as if the goal had been one that its episode later reached.
"""

from typing import Any

import numpy as np

from rollyard.algorithms.off_policy.replay import Minibatch, ReplayBuffer, Returns
from rollyard.environment.goals import GoalRewards
from rollyard.sampling.rollout import Infos

_SHARE = 0.8  # the paper's four new goals for each real one


class Hindsight:
    def __init__(self, rewards_of: GoalRewards, reward_limit: float) -> None:
        self._rewards_of, self._limit = rewards_of, reward_limit
        self.infos: dict[int, dict[str, Any]] = {}  # of the steps in the buffer, by their rows

    def keep_infos(self, rows: np.ndarray, infos: Infos | None) -> None:
        """`rows` is [time, env]. A dataset's steps have no `infos`."""
        for (time, env), row in np.ndenumerate(rows):
            self.infos[int(row)] = {} if infos is None else infos[time][env]

    def share_of(self, rows: int) -> int:
        """How many of a minibatch's first rows get a new goal.

        They look one step ahead, since the actions after that were chosen for another goal.
        """
        return round(_SHARE * rows)

    def relabel(
        self, batch: Minibatch, buffer: ReplayBuffer, returns: Returns, rng: np.random.Generator
    ) -> None:
        count, columns = self.share_of(len(batch.rows)), buffer.rings.columns
        rows, width = batch.rows[:count], columns.features.shape[1]
        later = buffer.later_rows(rows, rng.random(count))
        goals = columns.features[later, self._rewards_of.achieved.columns]
        for inputs in (batch.inputs, batch.next_inputs):
            frames = inputs.features[:count].reshape(count, -1, width)
            frames[:, :, self._rewards_of.desired.columns] = goals[:, None]
        infos = np.array([self.infos.get(row, {}) for row in rows.tolist()])
        rewards = self._rewards_of(batch.next_inputs.features[:count, -width:], infos)
        batch.rewards[:count] = returns.reward_weight * rewards.clip(-self._limit, self._limit)
        batch.rewards[:count] += returns.bonus_weight * columns.bonuses[rows]
