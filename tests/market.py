"""An env whose best behaviour under each objective is known, and the user's code around it."""

import threading

import gymnasium
import numpy as np
from gymnasium import spaces

import rollyard

SMALL = {
    "steps": 2560,
    "params": {"num_envs": 4, "rollout_steps": 32, "epochs": 4, "lr": 1e-2, "gamma": 0.1},
    "policy": {"activation": "tanh"},  # the tests know at which steps this network learns what
}


class Market(gymnasium.Env):
    """Ten steps, with prices 3 and 1 by turns. A sale earns the price and wears by one.

    Always selling earns 20 and wears 10. Selling at 3 alone earns 15 and wears 5.
    """

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, wear_cost=0.0, low=1.0, noise=0.0, breaks_at=None):
        self.wear_cost, self.low, self.noise, self.breaks_at = wear_cost, low, noise, breaks_at
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.info.clear()  # one dict serves all steps, as in many envs
        return np.float32([1]), self.info

    def step(self, action):
        if self.steps == self.breaks_at:
            raise ZeroDivisionError("no prices that far")
        price = (self.low if self.steps % 2 else 3) + self.noise * self.np_random.normal()
        self.steps += 1
        self.info.update(profit=action * price, wear=action, note="=1+1", deep={"step": self.steps})
        if self.steps == 10:
            self.info["closed"] = True
        reward = action * (price - self.wear_cost)
        return np.float32([self.steps % 2 == 0]), reward, self.steps == 10, False, self.info


def sell_high(observation):
    return int(observation[0])


def best_step(steps):
    return steps["info.profit"].max() - steps["obs"].iloc[0]


class Watch:
    def __init__(self):
        self.reports, self.lock = 0, threading.Lock()

    def on_report(self, report):
        self.reports += 1
        return {"reports": self.reports, "steps": np.int64(report["env_steps"])}

    def on_evaluation(self, policy, env_steps):
        return {"action": policy.act([1.0])}


class StopAtFive(Watch):
    def on_report(self, report):
        if super().on_report(report)["reports"] == 5:
            raise rollyard.Stop("Five is enough.")


class FailsAtSeven(Watch):
    def on_report(self, report):
        if super().on_report(report)["reports"] == 7:
            raise ValueError("Seven is too many.")


class Misspelt:
    def on_reprot(self, report):
        pass
