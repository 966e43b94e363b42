"""Small envs whose right answers are known."""

import json
import multiprocessing
import os
import random
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Endless(gymnasium.Env):
    """One state, and a reward of one for ever."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, False, {}


class TwoSteps(gymnasium.Env):
    """A, then B, then the end with a reward of one."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position += 1
        return self.position, float(self.position == 2), self.position == 2, False, {}


class Counter(gymnasium.Env):
    """Observes its step count, in one array that it overwrites, and pays one a step."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminates=True, truncates=False):
        self.length, self.flags = length, (terminates, truncates)
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, *(flag and self.count[0] == self.length for flag in self.flags), {}


class Dial(gymnasium.Env):
    """Shows a number near `centre`. The best action, from 10 to 20, is 15 + 4 x its offset."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(10, 20, (1,))

    def __init__(self, centre=1000.0, spread=1.0, scale=1.0, bonus=0.0, **ignored):
        self.centre, self.spread, self.scale, self.bonus = centre, spread, scale, bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show(), {}

    def step(self, action):
        assert action in self.action_space
        miss = abs(float(action[0]) - (15 + 4 * self.offset))
        self.steps += 1
        return self._show(), self.scale * (self.bonus - miss), False, self.steps == 10, {}

    def _show(self):
        self.offset = self.np_random.uniform(-1, 1)
        return np.array([self.centre + self.spread * self.offset], np.float32)


class Witness(Dial):
    """Appends to `diary` what it finds at its first reset."""

    def __init__(self, diary, **settings):
        super().__init__(**settings)
        self.diary = diary

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        if self.diary:
            entry = {
                "seed": seed,
                "first": self.offset,
                "pid": os.getpid(),
                "home": str(Path.home()),
                "greeting": os.environ.get("GREETING"),
                "import_path": os.environ.get("PYTHONPATH", "").split(os.pathsep),
            }
            with Path(self.diary).open("a") as diary:
                diary.write(json.dumps(entry) + "\n")
            self.diary = None
        return observation, info


class Faulty(Dial):
    """Goes wrong at its step `at`."""

    def __init__(self, fault, at, **settings):
        super().__init__(**settings)
        self.fault, self.at, self.total = fault, at, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.total += 1
        if self.total == self.at:
            if self.fault == "observation":
                observation[0] = np.nan
            elif self.fault == "reward":
                reward = np.inf
            elif self.fault == "shape":
                observation = np.zeros(3)
            else:
                raise ZeroDivisionError(self.fault)
        return observation, reward, *rest


class Licensed(Dial):
    """Counts the copies that are open."""

    open = 0
    open_at_each_start: ClassVar = []

    def __init__(self):
        super().__init__()
        Licensed.open += 1
        Licensed.open_at_each_start.append(Licensed.open)

    def close(self):
        Licensed.open -= 1


class Simulator(gymnasium.Env):
    """Slow if asked, with every kind of field, a mask, and episodes that end in both ways."""

    observation_space = spaces.Dict(
        level=spaces.Box(-3, 3, (2,)),
        picture=spaces.Box(0, 255, (16, 16), np.uint8),
        turn=spaces.Discrete(8),
    )
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
    generator = np.random.default_rng(0)

    def __init__(self, config):
        self.settings, self.index = config, config.vector_index
        if config.get("only_in", os.getpid()) != os.getpid():
            raise OSError("this process has no licence")
        if "forks" in config:
            self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            self.child.start()

    def close(self):
        if "forks" in self.settings:
            self.child.kill()
            self.child.join()
            Path(self.settings["forks"], str(self.index)).touch()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.settings.get("shares") == "seed" and seed is not None:
            random.seed(seed)
        self.turn = 0
        return self._show()

    def step(self, action):
        time.sleep(self.settings.get("seconds", 0))
        fault = self.settings.get("fault") if self.index == 3 else None
        if fault == "raises":
            raise ZeroDivisionError("in the last copy")
        if fault == "dies":
            os._exit(1)
        self.turn += 1
        reward = action[0] + float(action[1][0])
        if self.settings.get("draws_globally"):
            reward += random.random()
        shared = {"generator": self.generator.random, "data": os.getpid, "seed": random.random}
        reward += shared.get(self.settings.get("shares"), int)()
        observation, info = self._show()
        return observation, reward, self.np_random.random() < 0.1, self.turn == 7, info

    def _show(self):
        rng = self.np_random
        picture = rng.integers(256, size=(16, 16), dtype=np.uint8)
        observation = {"level": rng.normal(size=2), "picture": picture, "turn": self.turn}
        return observation, {"action_mask": np.arange(3) != rng.integers(3), "turn": self.turn}


class Mixer(Dial):
    """Takes a lever and two amounts, or one of those kinds alone, and pays for the larger ones."""

    def __init__(self, kind="both"):
        super().__init__()
        lever, amounts = spaces.Discrete(3, start=4), spaces.Box(-3, 5, (2,))
        self.action_space = {
            "lever": lever,
            "levers": spaces.MultiDiscrete([2, 3]),
            "amounts": amounts,
            "both": spaces.Tuple([lever, amounts]),
        }[kind]

    def step(self, action):
        assert action in self.action_space, action
        self.steps += 1
        total = np.hstack(action if isinstance(action, tuple) else [action]).sum()
        return self._show(), float(total), False, self.steps == 10, {}


class Throttle(Endless):
    action_space = spaces.Box(-1, 1, (1,))


class Sprites(gymnasium.Env):
    """A square on a plain background. The action that names its side of the screen is rewarded."""

    observation_space = spaces.Box(0, 255, (32, 32), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._next_frame(), {}

    def step(self, action):
        reward = float(action == (self._left >= 16))
        return self._next_frame(), reward, False, False, {}

    def _next_frame(self):
        frame, (top, self._left) = (
            np.full((32, 32), 40, np.uint8),
            self.np_random.integers(29, size=2),
        )
        frame[top : top + 3, self._left : self._left + 3] = 200
        return frame


class Lottery(gymnasium.Env):
    """Whatever is done, the reward is uniform between 0 and 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.np_random.random(), True, False, {}


class Joints(gymnasium.Env):
    """Six controls, each of which should match one observed number."""

    observation_space = action_space = spaces.Box(-1, 1, (6,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pose = self.np_random.uniform(-1, 1, 6).astype(np.float32)
        return self.pose, {}

    def step(self, action):
        return self.pose, -float(np.square(action - self.pose).sum()), True, False, {}
