"""A row of rooms with a reward only at the last door, for `options`.

Each room has a door and a key somewhere in it. A locked door opens once the key has been fetched,
and the key of a door that is not locked sets off an alarm, which sends the agent back a room.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

NORTH, SOUTH, WEST, EAST, WAIT = range(5)
_MOVES = (-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)


class Rooms(gymnasium.Env[np.ndarray, int]):
    """It shows the way to the door and to the key, whether the door is locked, and the room."""

    def __init__(
        self, rooms: int = 6, size: int = 7, locked: float = 0.5, alarm: bool = True
    ) -> None:
        self.observation_space = spaces.Box(-1, 1, (6,))
        self.action_space = spaces.Discrete(len(_MOVES))
        self._rooms, self._size, self._locked, self._alarm = rooms, size, locked, alarm
        self._place = self._door = self._key = 0, 0
        self._is_locked = self._has_lock = False

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps_left = 8 * self._size * self._rooms
        self._enter(0)
        return self._observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        (row, column), (down, right), last = self._place, _MOVES[action], self._size - 1
        before = self._place
        self._place = min(max(row + down, 0), last), min(max(column + right, 0), last)
        if self._place == self._key and before != self._key:
            if self._alarm and not self._has_lock:
                self._enter(max(self._room - 1, 0))
            else:
                self._is_locked = False
        elif self._place == self._door and not self._is_locked:
            self._enter(self._room + 1)
        self._steps_left -= 1
        is_out = self._room == self._rooms
        return (
            self._observation(),
            float(is_out),
            is_out,
            self._steps_left == 0,
            {"room": self._room},
        )

    def _enter(self, room: int) -> None:
        """The key lies in the first column and the door in the last, so no short way crosses it."""
        start, door, key = self.np_random.integers(self._size, size=3).tolist()
        self._room, self._place = room, (start, self._size // 2)
        self._door, self._key = (door, self._size - 1), (key, 0)
        self._is_locked = self._has_lock = bool(self.np_random.random() < self._locked)

    def _observation(self) -> np.ndarray:
        (row, column), size = self._place, self._size
        ways = [(to[0] - row, to[1] - column) for to in (self._door, self._key)]
        shown = [part / size for way in ways for part in way]
        return np.array([*shown, self._is_locked, self._room / self._rooms], np.float32)


def to_key(observation: np.ndarray) -> int | None:
    """An option that ends at the key."""
    down, right = observation[2:4]
    if down:
        return SOUTH if down > 0 else NORTH
    return WEST if right else None


def wait(observation: np.ndarray) -> int:
    return WAIT
