"""Envs whose right sweep is known."""

import itertools
import json
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import threadpoolctl
from gymnasium import spaces

from rollyard.seeds import Episodes, episode_seeds
from tests.known_envs import Dial


class Lottery(gymnasium.Env):
    """Every action pays the same on average, and each has luck of its own."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.np_random.normal(size=8)[action], True, False, {}


class Moody(Dial):
    """Draws from every global generator there is."""

    def step(self, action):
        import torch

        observation, reward, *rest = super().step(action)
        noise = random.random() + np.random.random() + torch.rand(1).item()  # noqa: NPY002
        return observation, reward + noise, *rest


_STEPS_IN_THIS_PROCESS = itertools.count(1)  # a restart would restore a count that the env holds


class Sluggish(Dial):
    """Its first `slow` steps take a second each. It hangs with a simulator of its own running.

    It is so only in a trial, unless it is `always`.
    """

    def __init__(self, slow=0, hangs_at=None, always=False):
        super().__init__()
        if not (always or "ROLLYARD_JOURNAL" in os.environ):
            slow, hangs_at = 0, None
        self.slow, self.hangs_at = slow, hangs_at

    def step(self, action):
        total = next(_STEPS_IN_THIS_PROCESS) if self.slow or self.hangs_at else 1
        time.sleep(total <= self.slow)
        if total == self.hangs_at:
            subprocess.Popen(["sleep", "1000"])
            threading.Event().wait()
        return super().step(action)


def _is_a_worker():
    ray = sys.modules.get("ray")
    return ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()


class Risky(Dial):
    """`fate` says what happens at its step `at`. Each copy in a Ray worker signs the `diary`."""

    def __init__(self, fate="lives", at=100, table=None, diary=None, render_mode=None, **settings):
        super().__init__(**settings)
        self.fate, self.at, self.total, self.render_mode = fate, at, 0, render_mode
        if fate.startswith("dies at birth unless ") and not (mark := Path(fate[21:])).exists():
            mark.touch()
            os._exit(1)
        if table:
            self.scale = float(Path(table).read_text())
        if diary and "RAY_JOB_ID" in os.environ:
            self._sign(Path(diary))

    def reset(self, *, seed=None, options=None):
        if self.fate == "needs seed 0" and seed is not None:
            self.at = 0 if seed in episode_seeds(0, Episodes.TRAINING, range(100)) else 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.total += 1
        if self.total == self.at and self.fate != "lives":
            if self.fate == "dies" or (self.fate == "dies in a runner" and _is_a_worker()):
                os._exit(1)
            if self.fate == "dies in a runner":
                return observation, reward, *rest
            if self.fate == "raises":
                raise ZeroDivisionError("the env's own fault")
            reward = np.nan
        return observation, reward, *rest

    def render(self):
        return np.full((32, 32, 3), 20 * self.steps, np.uint8)

    def _sign(self, diary):
        import ray
        import torch

        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        entry = {
            "pid": os.getpid(),
            "threads": max(torch.get_num_threads(), *pools),
            "node": ray.get_runtime_context().get_node_labels().get("name"),
        }
        with diary.open("a") as stream:
            stream.write(json.dumps(entry) + "\n")


class Staggered(Dial):
    """The second Ray worker is still starting when the first has begun another `number`."""

    def __init__(self, diary=None, number=0, **settings):
        super().__init__(**settings)
        if not diary or "RAY_JOB_ID" not in os.environ:
            return
        with Path(diary).open("a") as stream:
            stream.write(json.dumps({"pid": os.getpid(), "number": number}) + "\n")
        while not self._may_go_on(read_diary(Path(diary))):
            time.sleep(0.05)

    def _may_go_on(self, entries):
        first = entries[0]["pid"]
        if first == os.getpid():
            return any(entry["pid"] != first for entry in entries)
        return len({entry["number"] for entry in entries if entry["pid"] == first}) > 1


def read_diary(file):
    return [json.loads(line) for line in file.read_text().splitlines()]
