"""Make a project that holds one of everything that users store, with the Rollyard on the path.

    python -m tests.compatibility.make_project /tmp/shop tests/stored/project-VERSION.tar.xz

Run it once for each release, with that release's code. An archive is never made again.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from tests import language
from tests.compatibility.behaviour import behaviour_of, run_named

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


class Dial(gymnasium.ActionWrapper):
    action_space = spaces.Box(0, 3, (1,), np.float32)

    def action(self, position):
        return round(float(position[0]))


class Pace:
    """A callback that leaves time to stop the run after a checkpoint."""

    def on_report(self, metrics):
        if "SLOW_SHOP" in os.environ:
            time.sleep(0.3)


def always_first(observation):
    return 0


def says_good(completions, **columns):
    return [text.count(" good") / 4 for text in completions]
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
STAFF = '''
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Clerks(ParallelEnv):
    """Each of two clerks serves its own customer, and both get the sum. The best return is 10."""

    metadata, possible_agents = {"name": "clerks"}, ["clerk_0", "clerk_1"]

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng, self.day, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.new_customers(), {agent: {} for agent in self.agents}

    def new_customers(self):
        self.wanted = {agent: int(self.rng.integers(3)) for agent in self.possible_agents}
        return dict(self.wanted)

    def step(self, actions):
        reward = float(sum(actions[agent] == self.wanted[agent] for agent in self.agents))
        self.day += 1
        self.agents = [] if self.day == 5 else self.agents
        same = reward, False, self.day == 5, {}
        return self.new_customers(), *(dict.fromkeys(actions, each) for each in same)
'''
FILES = {"shop.py": SHOP, "staff.py": STAFF, "network.py": NETWORK, "prices.csv": "2"}
PACED = ["callbacks=[shop.py:Pace]", "evaluation.episodes=10"]
SMALL = ["policy.hidden=[8]", *PACED]
ROLLOUTS = ["params.rollout_steps=16", "params.lr=1e-2"]
REPLAY = ["params.learning_starts=128", "params.lr=1e-2", "params.gamma=0.5"]
PPO = ["shop.py:Shop", "steps=6400", *ROLLOUTS, *SMALL]
DQN = ["shop.py:Shop", "algorithm=dqn", "steps=3840", *REPLAY, *SMALL]
SAC = ["shop.py:Shop", "wrappers=[shop.py:Dial]", "algorithm=sac", "steps=1280", *REPLAY, *SMALL]
OF_RLLIB = ["params.engine=rllib", "params.updates_per_step=0.05"]
LOGS = ["shop.py:Shop", "steps=4e4", *SMALL]
DREAMS = "params={model_size: mini, training_ratio: 2, sequences: 4, sequence_steps: 8, horizon: 3}"
CLERKS = ["staff.py:Clerks", "steps=2560", "params.num_envs=8", *SMALL]
GAME = ["pettingzoo.classic.tictactoe_v3", "steps=1280", "params.num_envs=8", *SMALL]
SIMULATIONS = ["params.simulations=3", "params.play_simulations=3", "params.minibatch_size=16"]
TEXT = ["tiny", "steps=160", *PACED, "evaluation.periodic_episodes=4"]
TEXT += ["params={lr: 0.01, max_new_tokens: 4, batch_size: 16, lora_rank: 4}"]
SEARCH = [
    "search={method: grid, prune: off, finalists: 1, finalist_seeds: 0, confirm_seeds: 2}",
    "search.space={env_config.bonus: {choice: [0, 1]}, params.lr: {choice: [1e-8, 1e-2]}}",
    "evaluation.baseline=shop.py:always_first",
]
SWEEP = ["tune", "shop.py:Shop", "steps=3200", "params={rollout_steps: 16, lr: 1e-8}", *SMALL]
# One for each kind of checkpoint. Each is stored twice, finished and stopped. `{name}` stands for
# the folder of an earlier run.
RESUMABLE = {
    "ppo": ["train", *PPO],
    "dqn": ["train", *DQN],
    "sac": ["train", *SAC],
    "table": ["train", "shop.py:Shop", "algorithm=q_learning", "steps=6400", *PACED],
    "bc": ["train", *LOGS, "algorithm=bc", "dataset=logs"],
    "iql": ["train", *LOGS, "algorithm=iql", "dataset=dialled", "wrappers=[shop.py:Dial]"],
    "rllib-dqn": ["train", *DQN, *OF_RLLIB],
    "rllib-sac": ["train", *SAC, *OF_RLLIB],
    "impala": ["train", "shop.py:Shop", "algorithm=impala", "steps=2560", *ROLLOUTS, *SMALL],
    "dreamerv3": ["train", "shop.py:Shop", "algorithm=dreamerv3", "steps=160", DREAMS, *PACED],
    "mappo": ["train", *CLERKS, "algorithm=mappo", *ROLLOUTS],
    "qmix": ["train", *CLERKS, "algorithm=qmix", *REPLAY],
    "league": ["train", *GAME, *ROLLOUTS, "agents={self_play: league, league_every: 128}"],
    "alphazero": ["train", *GAME, "algorithm=alphazero", *SIMULATIONS],
    "muzero": ["train", "shop.py:Shop", "algorithm=muzero", "steps=1280", *SIMULATIONS, *SMALL],
    "airl": ["train", *PPO, "algorithm=airl", "dataset=logs"],
    "options": ["train", *PPO, "options.trained={ppo}", "options.first=shop.py:always_first"],
    "sft": ["train", *TEXT, "algorithm=sft", "dataset=reviews.jsonl"],
    "grpo": ["train", *TEXT, "algorithm=grpo", "dataset=prompts.jsonl", "reward=shop.py:says_good"],
    "sweep": [*SWEEP, *SEARCH],
}
FINISHED = {
    "seeds": ["train", *PPO, "--seeds", "2"],
    "images": [
        *("train", *PPO, "wrappers=[shop.py:Window]", "policy.convolutions=[[4, 4, 4]]"),
        *("policy.memory=lstm", "policy.memory_size=8"),
    ],
    "custom": ["train", *PPO, "policy.custom=network.py:Lookup"],
    "rainbow": ["train", "shop.py:Shop", "algorithm=rainbow", "steps=1280", *REPLAY, *SMALL],
    "normalized": ["train", *PPO, "wrappers=[shop.py:Thermometer, NormalizeObservation]"],
    "meta": ["train", *PPO, "meta.episodes=2", "policy.memory_size=8"],
    "maddpg": ["train", *CLERKS, "algorithm=maddpg", *REPLAY],
    "recovered": ["train", *PPO, "reward_from={airl}"],
}
RECORDED = {"ppo": "logs", "sac": "dialled", "mappo": "shifts"}
ROLLYARD = [sys.executable, "-m", "rollyard"]


def with_folders(arguments):
    return [
        re.sub(r"\{(\w+)\}", lambda match: str(run_named(match[1])), word) for word in arguments
    ]


def finish(*arguments):
    done = subprocess.run([*ROLLYARD, *arguments, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def stop_early(name, arguments):
    process = subprocess.Popen(
        [*ROLLYARD, *arguments, f"name={name}"],
        env=os.environ | {"SLOW_SHOP": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    # A second checkpoint of a league holds a past version.
    while not any(Path("runs", name).rglob("checkpoint_*[2-9]*.zip")):
        if name == "stopped-sweep" and any(Path("runs", name).rglob("checkpoint_*.zip")):
            break
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130


def write_language_files():
    shutil.copytree(language.tiny(num_hidden_layers=1), "tiny")
    for file, algorithm in (("reviews.jsonl", "sft"), ("prompts.jsonl", "grpo")):
        shutil.copy(language.written(language.ROWS[algorithm]), file)


def main(folder, archive):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    if not Path("tiny").exists():
        write_language_files()
    for name, text in FILES.items():
        Path(name).write_text(text.lstrip())
    printed = {}
    for name, arguments in (RESUMABLE | FINISHED).items():
        if Path("runs", name).exists():  # from an attempt that failed further on
            printed[name] = finish("resume", str(run_named(name)))
            continue
        printed[name] = finish(*with_folders(arguments), f"name={name}")
        if name in RECORDED:
            recording = ["--output", RECORDED[name], "--episodes", "20"]
            finish("record", printed[name]["run_dir"], *recording)
    if not Path("runs/script").exists():
        subprocess.run([sys.executable, "-c", FROM_A_SCRIPT], check=True)
    for name, arguments in RESUMABLE.items():
        if not Path("runs", f"stopped-{name}").exists():
            stop_early(f"stopped-{name}", with_folders(arguments))
    names = sorted({run.parents[1].name for run in Path("runs").glob("*/*/run.json")})
    behaviour = {name: behaviour_of(run_named(name)) for name in names}
    Path("recorded.json").write_text(json.dumps({"printed": printed, "behaviour": behaviour}))
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    write_archive(folder, archive)


def write_archive(folder, archive):
    # Each of DreamerV3's checkpoints is larger than all the rest, so only one is kept to resume.
    for checkpoint in sorted(folder.glob("runs/*dreamerv3/*/checkpoints/*.zip"))[:-1]:
        checkpoint.unlink()
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        tar.add(folder, "shop", filter=_without_logs_and_pictures)


def _without_logs_and_pictures(entry):
    """Nothing reads them back, and they would be most of the archive."""
    return None if entry.name.endswith((".log", ".png", "report.html")) else entry


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
