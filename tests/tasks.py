"""Tasks with one right answer a step, for each kind of space, mask and memory.

Each raises on an action that is illegal or outside its space. The best return is 1.
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Echo(gymnasium.Env):
    """Shows one of the cues, and pays for the share of that cue's answer that it is given."""

    def __init__(self, action_space, answers):
        self.observation_space = spaces.Discrete(len(answers), start=-5)
        self.action_space, self.answers = action_space, answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(len(self.answers)))
        return self.cue - 5, {}

    def step(self, action):
        assert action in self.action_space, action
        misses = np.abs(numbers_in(action) - numbers_in(self.answers[self.cue]))
        return self.cue - 5, float(np.mean(1 / (1 + misses))), True, False, {}


def numbers_in(action):
    if isinstance(action, dict):
        return numbers_in(tuple(action[key] for key in sorted(action)))
    if isinstance(action, tuple):
        return np.concatenate([numbers_in(part) for part in action])
    return np.ravel(action).astype(float)


class Shelves(gymnasium.Env):
    """Five steps. Of the shelves -1 to 3 some are open, and the highest open one pays."""

    action_space = spaces.Discrete(5, start=-1)

    def __init__(self, convention="observation", empty_at=None):
        self.convention, self.empty_at, self.total = convention, empty_at, 0
        self.observation_space = spaces.Box(0, 5, (1,))
        if convention == "observation":
            self.observation_space = spaces.Dict(
                time=self.observation_space, action_mask=spaces.Box(0, 1, (5,))
            )
        if convention == "method":
            self.action_masks = lambda: self.open.tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show()

    def step(self, action):
        assert self.open[action + 1], f"shelf {action} is closed"
        reward = (action + 1 == self.open.nonzero()[0][-1]) / 5
        self.time, self.total = self.time + 1, self.total + 1
        observation, info = self._show()
        return observation, reward, self.time == 5, False, info | {"paid": {"now": reward * 5}}

    def _show(self):
        self.open = self.np_random.permutation(5) < 3
        if self.time == 5 or self.total == self.empty_at:
            self.open[:] = False
        time = np.array([self.time], np.float32)
        if self.convention == "observation":
            return {"time": time, "action_mask": self.open.astype(np.float32)}, {}
        return time, {"action_mask": self.open.astype(np.int8)} if self.convention == "info" else {}


class Recall(gymnasium.Env):
    """Shows a cue once, then only the time, and after `delay` steps pays for naming the cue."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, delay=5):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        ends, self.time = self.time == self.delay, self.time + 1
        shown = np.float32([0, min(self.time / self.delay, 1)])
        return shown, float(ends and action == self.cue), ends, False, {}


class Spot(gymnasium.Env):
    """A faint spot on a noisy picture. It pays for naming the quarter that the spot is in.

    With `flip`, a flag beside the picture says whether to name the opposite quarter.
    """

    action_space = spaces.Discrete(4)

    def __init__(self, axes="hwc", flip=False):
        self.axes, self.flip = axes, flip
        image = spaces.Box(0, 255, self._arrange(np.zeros((20, 24))).shape, np.uint8)
        self.observation_space = spaces.Dict(view=image, flip=spaces.Discrete(2)) if flip else image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        row, column = self.np_random.integers([2, 2], [7, 9])
        quarter, flipped = self.np_random.integers([4, 1 + self.flip])
        picture = self.np_random.integers(100, 104, (20, 24))
        row, column = row + 10 * (quarter // 2), column + 12 * (quarter % 2)
        picture[row - 1 : row + 2, column - 1 : column + 2] += 12
        self.answer, view = 3 - quarter if flipped else quarter, self._arrange(picture)
        self.shown = {"view": view, "flip": flipped} if self.flip else view
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.answer), True, False, {}

    def _arrange(self, picture):
        planes = {"hw": picture, "chw": picture[None], "hwc": np.stack([picture] * 3, axis=-1)}
        return planes[self.axes].astype(np.uint8)


def highest_open(observation, action_mask):
    return int(action_mask.nonzero()[0][-1]) - 1


def lowest_shelf(observation):
    return -1


class Remembers:
    def __init__(self):
        self.cue = None

    def __call__(self, observation):
        self.cue = int(observation[0] > 0) if self.cue is None else self.cue
        return self.cue


def many_shelves(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: Shelves("info")] * num_envs)


class Lock(gymnasium.Env):
    """Each of 30 places has one action that leads on, and one that leads back. Only the end pays.

    Random actions get there less than once in a thousand episodes.
    """

    observation_space, action_space = spaces.Discrete(31), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.place * 7 // 3 % 2
        self.place, self.time = max(self.place + (1 if is_right else -1), 0), self.time + 1
        return self.place, float(self.place == 30), self.place == 30, self.time == 40, {}


class Bits(gymnasium.Env):
    """A goal env: flip bits to match a pattern. Its `compute_reward` takes one goal at a time."""

    def __init__(self, size=10):
        bits = spaces.MultiBinary(size)
        self.observation_space = spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space, self.size = spaces.Discrete(size), size

    def compute_reward(self, achieved, desired, info):
        return 0.0 if np.array_equal(achieved, desired) else -1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        self.time = 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.time += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        observation = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return observation, reward, reward == 0, self.time == self.size, {}
