"""Envs that treat their seed in different ways. Each knows its true mean under `take_all`."""

import itertools
import random

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

MODULE_RNG = np.random.default_rng(3)


def take_all(observation):
    return 1


class Market(gymnasium.Env):
    """An episode has a level, and each step pays that and some noise for action 1."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, mean=5.0, spread=1.0, noise=0.0, length=2, rows=40, key=0):
        self.mean, self.spread, self.noise, self.length = mean, spread, noise, length
        self.rows, self.key = rows, key
        self.prepare()

    def prepare(self):
        pass

    def normal(self):
        return self.np_random.normal()

    def new_level(self, seed):
        return self.mean + self.spread * self.normal()

    def true_mean(self):
        return self.length * self.mean

    def reset(self, *, seed=None, options=None):
        self.time, self.level = 0, self.new_level(seed)
        return np.float32([self.level]), {}

    def step(self, action):
        self.time += 1
        reward = action * (self.level + (self.noise and self.noise * self.normal()))
        return np.float32([self.level]), float(reward), self.time == self.length, False, {}


class Honours(Market):
    def new_level(self, seed):
        gymnasium.Env.reset(self, seed=seed)
        return super().new_level(seed)


class Ignores(Market):
    """It has a generator without a seed."""

    def prepare(self):
        self.sources = {"prices": random.Random()}

    def normal(self):
        return self.sources["prices"].gauss(0, 1)


class SeedsItself(Market):
    def prepare(self):
        self.state = np.random.RandomState(self.key)

    def normal(self):
        return self.state.normal()


class SeedsOnce(Market):
    """Only the first seed counts."""

    rng = None

    def new_level(self, seed):
        self.rng = self.rng or np.random.default_rng(seed)
        return super().new_level(seed)

    def normal(self):
        return self.rng.normal()


class DrawsGlobally(Market):
    def normal(self):
        return np.random.normal() if self.key % 2 else random.gauss(0, 1)  # noqa: NPY002


class DrawsFromModule(Market):
    def normal(self):
        return MODULE_RNG.normal()


class Congruential(Market):
    """Its generator is plain arithmetic, as out of reach as one in native code."""

    def prepare(self):
        self.number = self.key + 1

    def normal(self):
        self.number = (6364136223846793005 * self.number + 1442695040888963407) % 2**64
        return 12**0.5 * (self.number / 2**64 - 0.5)


class OwnWorld(Market):
    """Each copy draws a level for good when it is made, and its episodes differ little."""

    def prepare(self):
        self.world = np.random.normal()  # noqa: NPY002

    def new_level(self, seed):
        gymnasium.Env.reset(self, seed=seed)
        return self.mean + self.spread * (self.world + 0.1 * self.normal())


class Cycles(Market):
    """Each reset takes the next row of rising data."""

    def prepare(self):
        wobble = np.random.default_rng(self.key).normal(size=self.rows)
        self.data = self.mean + self.spread * (np.linspace(-3, 3, self.rows) + wobble)
        self.rows_left = itertools.cycle(self.data.tolist())

    def new_level(self, seed):
        return next(self.rows_left)

    def true_mean(self):
        return self.length * self.data.mean()


class CyclesBySteps(Cycles):
    """It moves on to the next row only when an episode has been played to its end."""

    row = 0

    def new_level(self, seed):
        return self.data[self.row % self.rows]

    def step(self, action):
        self.row += self.time + 1 == self.length
        return super().step(action)


class Stream(Cycles):
    """Each step takes the next row, and action 0 ends the episode."""

    row = 0

    def new_level(self, seed):
        return self.data[self.row % self.rows]

    def step(self, action):
        self.row += 1
        observation, reward, terminated, *rest = super().step(action)
        return observation, reward, terminated or action == 0, *rest


class Reshuffles(Cycles):
    """It goes through its rows in order once, and after that in a new order each time."""

    def prepare(self):
        super().prepare()
        self.queue, self.laps = self.data.tolist(), 0

    def new_level(self, seed):
        if not self.queue:
            self.laps += 1
            self.queue = np.random.default_rng(self.laps).permutation(self.data).tolist()
        return self.queue.pop(0)


class SeedsAlike(Market):
    def new_level(self, seed):
        if self.key:
            self.rng = np.random.default_rng(7)
            return self.rng.normal()
        random.seed(7)
        return random.random()


class SharedCursor(Cycles):
    cursor = 0

    def new_level(self, seed):
        SharedCursor.cursor += 1
        return self.data[SharedCursor.cursor % self.rows]


class Tires(Honours):
    """A copy pays half once it has been reset 90 times."""

    resets = 0

    def new_level(self, seed):
        self.resets += 1
        return super().new_level(seed) / (1 if self.resets <= 90 else 2)


def cycles_side_by_side():
    return gymnasium.vector.SyncVectorEnv([Cycles] * 3)


def seeded_side_by_side():
    return gymnasium.vector.SyncVectorEnv([SeedsItself] * 3)


class Voyage(gymnasium.Env):
    """It declares no time limit. It ends after `days`, and then pays for each day of action 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, days):
        self.days = days

    def reset(self, *, seed=None, options=None):
        self.day = self.sailed = 0
        return 0, {}

    def step(self, action):
        self.day, self.sailed = self.day + 1, self.sailed + action
        is_over = self.day == self.days
        return 0, float(self.sailed * is_over), is_over, False, {}


class MovingAverage(gymnasium.RewardWrapper):
    average = 0.0

    def reward(self, reward):
        self.average += 0.001 * (reward - self.average)
        return reward - self.average


class CentresItself(Honours):
    """It subtracts the running mean from its observations, without a wrapper."""

    count, total = 10, 0.0

    def step(self, action):
        observation, *rest = super().step(action)
        self.count, self.total = self.count + 1, self.total + float(observation[0])
        return observation - np.float32(self.total / self.count), *rest


def scaled_in_workers(num_envs=2):
    def make():
        env = gymnasium.wrappers.NormalizeObservation(Honours(mean=40.0, spread=0.0))
        return gymnasium.wrappers.ClipReward(gymnasium.wrappers.NormalizeReward(env), -10, 10)

    return gymnasium.vector.AsyncVectorEnv([make] * num_envs)


class Partners(ParallelEnv):
    """Two agents in one of these markets, as a PettingZoo Parallel env. Both get their mean pay."""

    metadata, possible_agents = {}, ["buyer", "seller"]

    def __init__(self, market, **settings):
        self.market, self.steps = globals()[market](**settings), 0

    def observation_space(self, agent):
        return self.market.observation_space

    def action_space(self, agent):
        return self.market.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return [dict.fromkeys(self.agents, each) for each in self.market.reset(seed=seed)]

    def step(self, actions):
        self.steps += 1
        *outcome, _ = self.market.step(sum(actions.values()) / 2)
        self.agents = [] if outcome[2] else self.agents
        return [dict.fromkeys(actions, each) for each in (*outcome, {"steps": self.steps})]
