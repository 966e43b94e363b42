"""Small games for two who move in turn, whose best moves are known."""

import functools
import threading

import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle
from pettingzoo import AECEnv

from rollyard import CompiledGame


class Nim(AECEnv):
    """Take one to three stones, and win with the last. The best move leaves a multiple of four.

    Its actions start at 1, its mask is in `info`, and only the winner is paid.
    """

    metadata = {}  # noqa: RUF012

    def __init__(self, stones=10):
        self.possible_agents, self._first = ["north", "south"], stones
        self._spaces = spaces.Discrete(stones + 1), spaces.Discrete(3, start=1)

    def observation_space(self, agent):
        return self._spaces[0]

    def action_space(self, agent):
        return self._spaces[1]

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "north"
        self.rewards, self._cumulative_rewards = self._each(0), self._each(0)
        self.terminations, self.truncations = self._each(False), self._each(False)
        self.rng = np.random.default_rng(seed)
        self._leave(self._first)

    def observe(self, agent):
        return self.stones

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert 1 <= action <= self.stones
        self._leave(self.stones - self._taken(action))
        self.rewards = self._each(0) | {mover: int(self.stones == 0)}
        self.terminations = self._each(self.stones == 0)
        self._accumulate_rewards()
        self.agent_selection = "south" if mover == "north" else "north"
        return None

    def _taken(self, action):
        return action

    def _leave(self, stones):
        self.stones = stones
        self.infos = self._each({"action_mask": np.arange(1, 4) <= stones})

    def _each(self, value):
        return dict.fromkeys(self.agents, value)


class PickledAsNew(Nim, EzPickle):
    def __init__(self):
        Nim.__init__(self)
        EzPickle.__init__(self)


class Cached(Nim):
    """It follows PettingZoo's advice."""

    @functools.cache  # noqa: B019
    def action_space(self, agent):
        return self._spaces[1]


class Retiring(Nim):
    """Whoever takes three stones is out, and the other plays on alone."""

    def step(self, action):
        mover = self.agent_selection
        super().step(action)
        if action == 3:
            self.terminations[mover] = True
            self._deads_step_first()
        elif len(self.agents) == 1:
            self.agent_selection = self.agents[0]


class Locked(Nim):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Shared(Nim):
    """Its copies are the same object."""

    def __deepcopy__(self, memo):
        return self


class Forgetful(Nim):
    def __deepcopy__(self, memo):
        copy = Forgetful()
        copy.reset()
        return copy


class Slippery(Nim):
    """Half of the time only one stone is taken."""

    def _taken(self, action):
        return action if self.rng.random() < 0.5 else 1


class SlipperyAtLast(Nim):
    """A random start, and chance only when few stones are left."""

    def __init__(self):
        super().__init__(stones=100)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self._leave(int(self.rng.integers(50, 100)))

    def _taken(self, action):
        return action if self.stones > 5 or self.rng.random() < 0.5 else 1


def _start(state, parameters, rng, observation, mask):
    state[0] = parameters[0]
    observation[int(state[0])] = 1
    mask[:] = True


def _take(state, action, parameters, observation, mask):
    state[0] -= action + 1
    observation[:] = 0
    observation[int(state[0])] = 1
    for move in range(3):
        mask[move] = move < state[0]
    return 1.0 if state[0] == 0 else 0.0, state[0] == 0


class CompiledNim(CompiledGame):
    def __init__(self, stones=10):
        super().__init__(
            observation_space=spaces.Box(0, 1, (stones + 1,), np.int8),
            moves=3,
            state_size=1,
            reset=_start,
            move=_take,
            parameters=[stones],
        )
