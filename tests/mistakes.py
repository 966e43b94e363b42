"""Envs on which a careless pipeline would learn the wrong thing without a word."""

import os
import sqlite3
import threading
from typing import Literal

import gymnasium
import numpy as np
from gymnasium import spaces


class Toll(gymnasium.Env):
    """One step, which pays 3, or 1 where there is a toll."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, toll=False, lights: Literal["on", "off"] = "on", rain: bool | None = None):
        self.toll, self.lights, self.rain = toll, lights, rain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0 if self.toll else 3.0, True, False, {}


class Bridge(Toll):
    def __init__(self, **settings):
        super().__init__(**settings)


class ConfiguredToll(Toll):
    def __init__(self, config):
        super().__init__(config["road"]["toll"], config["lights"])


class Doubled(gymnasium.RewardWrapper):
    def __init__(self, env, is_on=True):
        super().__init__(env)
        self.is_on = is_on

    def reward(self, reward):
        return reward * (2 if self.is_on else 1)


class Orders(Toll):
    observation_space = spaces.Dict(stock=spaces.Discrete(2), note=spaces.Text(9))

    def __init__(self, notes=("rush", "wait")):
        self.notes = notes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"stock": 0, "note": str(self.np_random.choice(self.notes))}, {}

    def step(self, action):
        return {"stock": 0, "note": self.notes[0]}, 0.0, True, False, {}


class Ticker(Toll):
    """It observes the time in milliseconds since 1970."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)

    def __init__(self, tick):
        self.tick = tick

    def reset(self, *, seed=None, options=None):
        self.now = 1.8e12
        return np.array([1.0, self.now]), {}

    def step(self, action):
        self.now += self.tick
        return np.array([1.0, self.now]), 0.0, False, self.now > 1.8e12 + 20 * self.tick, {}


class Chatty(Toll):
    def step(self, action):
        return *super().step(action)[:4], {"sent": f"key {os.environ['TOLL_API_KEY']}", "lane": "a"}


class Throttle(Toll):
    action_space = spaces.Box(np.float32([-1, -np.inf]), np.float32([1, 50]))


def limited_to_five():
    return gymnasium.wrappers.TimeLimit(Toll(), 5)


class Apprentice(gymnasium.Env):
    """Its rewards shrink with all the steps that it has ever taken."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self, pay=1.0):
        self.pay, self.lock, self.counts = pay, threading.Lock(), {"steps": 0}
        self.catalogue = np.arange(100_000.0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.wanted = 0, int(self.np_random.integers(3))
        return self.wanted, {}

    def count_step(self):
        self.counts["steps"] += 1
        return self.counts["steps"]

    def step(self, action):
        steps = self.count_step()
        reward = self.pay * (action == self.wanted) / (1 + steps // 3000)
        self.time, self.wanted = self.time + 1, int(self.np_random.integers(3))
        return self.wanted, reward, False, self.time == 7, {"steps": steps}


class ApprenticeInDatabase(Apprentice):
    """Its count is where no pickle reaches."""

    def __init__(self):
        super().__init__()
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table steps (number)")

    def count_step(self):
        return 3000 * self.database.execute("insert into steps values (1)").lastrowid

    def close(self):
        self.database.close()


def apprentices(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: Apprentice()] * num_envs)


class Ferry(gymnasium.Env):
    """Four ports in a row. Action 1 sails on one port, and action 2 flies to the last for a fare.

    Only `info` has that fare, so sailing earns -2 and flying -6.
    """

    port = spaces.Box(0, 1, (4,), np.float32)
    observation_space = spaces.Dict(achieved_goal=port, desired_goal=port)
    action_space = spaces.Discrete(3)

    def __init__(self, tip=0.0):
        self.tip = tip

    def seen(self):
        here, goal = np.eye(4, dtype=np.float32)[[self.at, 3]]
        return {"achieved_goal": here, "desired_goal": goal}

    def reset(self, *, seed=None, options=None):
        self.at = self.time = 0
        return self.seen(), {}

    def compute_reward(self, achieved, desired, info):
        return -float((achieved != desired).any()) - info["costs"]["fare"].sum()

    def step(self, action):
        self.at, self.time = [self.at, self.at + 1, 3][action], self.time + 1
        seen, info = self.seen(), {"costs": {"fare": np.full(2, 3.0 * (action == 2))}}
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info)
        reward -= self.tip * (self.time == 4)
        return seen, reward, self.at == 3, self.time == 8, info
