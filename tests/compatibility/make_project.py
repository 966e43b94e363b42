"""Make a project that holds one of everything that users store, with the Rollyard on the path.

    python -m tests.compatibility.make_project /tmp/shop tests/stored/project-VERSION.tar.xz

Run it once for each release, with that release's code. An archive is never made again.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np

import rollyard

SHOP = '''
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Shop(gymnasium.Env):
    """Each day, offer the one of four products that is wanted. The best return is 10 prices."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def __init__(self, bonus=0):
        with open("prices.csv") as file:
            self.price, self.bonus = float(file.read()), bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.wanted = 0, int(self.np_random.integers(4))
        return self.wanted, {}

    def step(self, action):
        if "SLOW_SHOP" in os.environ:
            time.sleep(0.002)
        reward = self.bonus + self.price * (action == self.wanted)
        self.day, self.wanted = self.day + 1, int(self.np_random.integers(4))
        return self.wanted, reward, False, self.day == 10, {}


class Window(gymnasium.ObservationWrapper):
    observation_space = spaces.Box(0, 255, (16, 16), np.uint8)

    def observation(self, wanted):
        return np.repeat(np.arange(4) == wanted, 64).reshape(16, 16).astype(np.uint8) * 255


class Thermometer(gymnasium.ObservationWrapper):
    observation_space = spaces.Box(0, 200, (4,), np.float32)

    def observation(self, wanted):
        return 100 + 10 * (np.arange(4) == wanted).astype(np.float32)


def always_first(observation):
    return 0
'''
NETWORK = """
from torch import nn


class Lookup(nn.Embedding):
    def __init__(self):
        super().__init__(4, 8)
"""
FROM_A_SCRIPT = """
import rollyard, shop

class Outlet(shop.Shop):
    def __init__(self):
        super().__init__(bonus=1)

rollyard.train(Outlet, name="script", steps=4096, evaluation={"episodes": 10})
"""
SMALL = ["policy.hidden=[8]", "evaluation.episodes=10"]
PPO = ["shop.py:Shop", "steps=6400", "params.rollout_steps=16", "params.lr=1e-2", *SMALL]
DQN = ["shop.py:Shop", "algorithm=dqn", "steps=3840", "params.learning_starts=128", *SMALL]
DQN += ["params.lr=1e-2", "params.gamma=0.5"]
SEARCH = [
    "search={method: grid, prune: off, finalists: 1, finalist_seeds: 0, confirm_seeds: 2}",
    "search.space={env_config.bonus: {choice: [0, 1]}, params.lr: {choice: [1e-8, 1e-2]}}",
    "evaluation.baseline=shop.py:always_first",
]
SWEEP = ["tune", "shop.py:Shop", "steps=3200", "params={rollout_steps: 16, lr: 1e-8}", *SMALL]
# One for each kind of checkpoint. Each is stored twice, finished and stopped.
RESUMABLE = {
    "ppo": ["train", *PPO],
    "dqn": ["train", *DQN],
    "bc": ["train", "shop.py:Shop", "algorithm=bc", "dataset=logs", "steps=4e5", *SMALL],
    "table": ["train", "shop.py:Shop", "algorithm=q_learning", "steps=6400", SMALL[1]],
    "sweep": [*SWEEP, *SEARCH],
}
FINISHED = {
    "seeds": ["train", *PPO, "--seeds", "2"],
    "images": [
        *("train", *PPO, "wrappers=[shop.py:Window]", "policy.convolutions=[[4, 4, 4]]"),
        *("policy.memory=lstm", "policy.memory_size=8"),
    ],
    "custom": ["train", *PPO, "policy.custom=network.py:Lookup"],
    "atoms": ["train", *DQN, "params.atoms=11"],
    "normalized": ["train", *PPO, "wrappers=[shop.py:Thermometer, NormalizeObservation]"],
}
ROLLYARD = [sys.executable, "-m", "rollyard"]


def finish(*arguments):
    done = subprocess.run([*ROLLYARD, *arguments, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def stop_early(name, arguments):
    command = [*ROLLYARD, *arguments, "resources.env_processes=1", f"name={name}"]
    process = subprocess.Popen(
        command,
        env=os.environ | {"SLOW_SHOP": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not any(Path("runs", name).rglob("checkpoint_*.zip")):
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130


def recorded_behaviour(name):
    (run,) = Path("runs", name).iterdir()
    policy = rollyard.load_policy(run)
    policy.observation_space.seed(0)
    observations = [np.asarray(policy.observation_space.sample()) for _ in range(6)]
    return {
        "observations": [observation.tolist() for observation in observations],
        "actions": [policy.act(observation) for observation in observations],
        "score": rollyard.evaluate(run).return_mean,
    }


def main(folder, archive):
    folder.mkdir()
    os.chdir(folder)
    for name, text in {"shop.py": SHOP, "network.py": NETWORK, "prices.csv": "2"}.items():
        Path(name).write_text(text.lstrip())
    printed = {}
    for name, arguments in (RESUMABLE | FINISHED).items():
        printed[name] = finish(*arguments, f"name={name}")
        if name == "ppo":
            finish("record", printed[name]["run_dir"], "--output", "logs", "--episodes", "20")
    subprocess.run([sys.executable, "-c", FROM_A_SCRIPT], check=True)
    for name, arguments in RESUMABLE.items():
        stop_early(f"stopped-{name}", arguments)
    behaviour = {run.name: recorded_behaviour(run.name) for run in _experiments()}
    Path("recorded.json").write_text(json.dumps({"printed": printed, "behaviour": behaviour}))
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(folder, "shop", filter=_without_logs_and_pictures)


def _experiments():
    return sorted({run.parents[1] for run in Path("runs").glob("*/*/run.json")})


def _without_logs_and_pictures(entry):
    """Nothing reads them back, and they would be most of the archive."""
    return None if entry.name.endswith((".log", ".png")) else entry


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
