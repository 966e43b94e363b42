"""Envs with the habits of real simulators. In each, the best return is 10 and a random one 5."""

import ctypes
import os
import random
import socket
import sys
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Signal(gymnasium.Env):
    """It shows one of two lamps, and pays for naming it."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)
    levels = (0, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.light(), {}

    def step(self, action):
        reward, self.steps = float(action == self.lamp), self.steps + 1
        return self.light(), reward, False, self.steps == 10, {}

    def light(self):
        self.lamp = self.draw()
        return np.float32([self.levels[self.lamp]])

    def draw(self):
        return int(self.np_random.integers(2))


class SharedLamp(Signal):
    board: ClassVar[dict] = {}

    @property
    def lamp(self):
        return self.board["lamp"]

    @lamp.setter
    def lamp(self, value):
        self.board["lamp"] = value


class UnseededSharedLamp(SharedLamp):
    def draw(self):
        self.board["draws"] = self.board.get("draws", 0) + 1
        return random.SystemRandom().randrange(2)


class NewestOwnsTheEngine(Signal):
    """Making a copy takes the engine from the one before, which then sees only darkness."""

    def __init__(self):
        NewestOwnsTheEngine.owner = self

    def draw(self):
        return super().draw() if self.owner is self else 0


class HarderEachEpisode(Signal):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        self.levels = (0, min(self.episodes, 2))
        return super().reset(**options)


class DrawsGlobally(Signal):
    def draw(self):
        return random.randrange(2)


class Unseeded(Signal):
    def draw(self):
        return random.SystemRandom().randrange(2)


class Seats(Signal):
    """So many copies can be open in one process."""

    open = 0

    def __init__(self, seats=1):
        if Seats.open == seats:
            raise RuntimeError("no seat is free")
        Seats.open += 1

    def close(self):
        Seats.open -= 1


class CrashesAtItsSecondCopy(Seats):
    def __init__(self):
        if Seats.open:
            ctypes.string_at(0)
        super().__init__()


class Listening(Signal):
    """It holds an address that is the machine's, as a port is."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(f"\0{address}")

    def close(self):
        self.socket.close()


class ListeningByIndex(Listening):
    def __init__(self, env_config):
        place = env_config.worker_index, env_config.vector_index
        super().__init__(f"{env_config['address']}{place}")


class OnlyInFirstWorker(Signal):
    def __init__(self, env_config):
        if env_config.worker_index == env_config["refused"]:
            raise RuntimeError("the licence server said no")


class Ending(Signal):
    def __init__(self, how, when="making"):
        self.how = how
        if when == "making":
            self.step(0)

    def step(self, action):
        if self.how == "segfault":
            ctypes.string_at(0)
        (os._exit if self.how == "hard exit" else sys.exit)(0)


class Wandering(Signal):
    def __init__(self):
        os.chdir("engine")


class Levelled(Signal):
    def __init__(self, level="easy"):
        self.level = level

    def reset(self, **options):
        if self.level == "missing":
            raise FileNotFoundError("no such level")
        return super().reset(**options)


class DictOptions(Signal):
    def reset(self, *, seed=None, options={}):  # noqa: B006
        self.is_hard = options.get("hard", False)
        return super().reset(seed=seed)


class Hot(Signal):
    levels = (60, 70)


def normalized_inside(**ignored):
    wrappers = gymnasium.wrappers
    env = wrappers.NormalizeObservation(Hot())
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))


def doubled_after_normalizing():
    env = gymnasium.wrappers.NormalizeObservation(Hot())
    return gymnasium.wrappers.TransformObservation(env, lambda x: 2 * x, env.observation_space)


class Clipping(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation.clip(-10, 10), *rest


def clipped_by_hand():
    return Clipping(gymnasium.wrappers.NormalizeObservation(Hot()))


def normalized_vector(num_envs):
    envs = gymnasium.vector.SyncVectorEnv([normalized_inside] * num_envs)
    return gymnasium.wrappers.vector.NormalizeReward(envs)


def sb3_vector():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    return VecNormalize(DummyVecEnv([Hot] * 4))


class Alternating(gymnasium.Env):
    """It pays for pulling the other lever than last time, and shows nothing.

    Greedy acting earns 0, a fair draw between the two levers 4.5, and the third lever costs 1.
    """

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pulled = []
        return 0, {}

    def step(self, action):
        reward = -1 if action == 2 else self.pulled[-1:] == [1 - action]
        self.pulled.append(action)
        return 0, float(reward), False, len(self.pulled) == 10, {}
