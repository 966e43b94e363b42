"""Online bin packing with action masks, and two well-known rules to beat.

rollyard train tuning/bin_packing.yaml
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = dict[str, Any]


class BinPacking(gymnasium.Env[Observation, np.int64]):
    """Items arrive one at a time, and each goes into a bin for good before the next is seen.

    Action k puts the item into a bin that is filled to level k; level 0 is a new bin. The reward
    is the change in unused room, so the return is minus the room left in all bins at the end.
    """

    def __init__(
        self, capacity: int = 12, sizes: Sequence[int] = (3, 4, 5, 7), items: int = 100
    ) -> None:
        if not 0 < min(sizes) <= max(sizes) <= capacity:
            raise ValueError(f"sizes must be from 1 to the capacity of {capacity}, not {sizes}")
        self.capacity, self.sizes, self.items = capacity, list(sizes), items
        self.observation_space = spaces.Dict(
            bins=spaces.Box(0, items, (capacity - 1,)),  # how many are at level 1, 2, ...
            item=spaces.Discrete(capacity, start=1),
            items_left=spaces.Box(0, items, ()),
            action_mask=spaces.MultiBinary(capacity),
        )
        self.action_space = spaces.Discrete(capacity)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.at_level = np.zeros(self.capacity + 1, np.float32)
        self.queue: list[int] = self.np_random.choice(self.sizes, self.items + 1).tolist()
        return self._observe(), {}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        level, size = int(action), self.queue.pop()
        if level + size > self.capacity or (level > 0 and self.at_level[level] == 0):
            raise ValueError(f"there is no bin at level {level} with room for {size}")
        self.at_level[level] -= level > 0
        self.at_level[level + size] += 1
        reward = size - self.capacity * (level == 0)
        info = {"bins": int(self.at_level.sum())}
        return self._observe(), float(reward), len(self.queue) == 1, False, info

    def _observe(self) -> Observation:
        size = self.queue[-1]
        mask = (self.at_level[:-1] > 0).astype(np.int8)
        mask[0], mask[self.capacity - size + 1 :] = 1, 0
        return {
            "bins": self.at_level[1:-1].copy(),
            "item": size,
            "items_left": np.array(len(self.queue) - 1, np.float32),
            "action_mask": mask,
        }


def best_fit(observation: Observation) -> int:
    """The fullest bin that has room."""
    return int(np.flatnonzero(observation["action_mask"])[-1])


def sum_of_squares(observation: Observation) -> int:
    """Keep the counts of open bins at each level even (Csirik et al., 2006, J. ACM 53(1))."""
    counts, size = [0, *observation["bins"], 0], observation["item"]

    def change(level: int) -> float:
        """In the sum of the squared counts. Empty and full bins are not counted."""
        added = 2 * counts[level + size] + 1 if level + size < len(counts) - 1 else 0
        return float(added + (1 - 2 * counts[level] if level > 0 else 0))

    return min(np.flatnonzero(observation["action_mask"]).tolist()[::-1], key=change)
