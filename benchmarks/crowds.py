"""How memory grows with the agents and with the actions. It fails if that is faster than linear.

python -m benchmarks.crowds [mappo] [qmix] [maddpg] [muzero]
"""

import os
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from benchmarks.commands import chosen_names, last_line, rollyard, started
from benchmarks.goals import Goals, checked_goals

SEEN = spaces.Box(-1, 1, (8,), np.float32)
LENGTH = 20


class Swarm(ParallelEnv):
    """Each agent sees 8 numbers. All are paid the share who name the largest of the first three."""

    metadata = {"name": "swarm"}  # noqa: RUF012

    def __init__(self, size: int) -> None:
        self.possible_agents = [f"drone_{index}" for index in range(size)]

    def observation_space(self, agent: str) -> spaces.Box:
        return SEEN

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(3)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        self.agents, self.left = list(self.possible_agents), LENGTH
        self.rng = np.random.default_rng(seed)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        reward, self.left = np.mean([actions[a] for a in self.agents] == self.best), self.left - 1
        same = [dict.fromkeys(self.agents, each) for each in (reward, False, not self.left, {})]
        self.agents = self.agents if self.left else []
        return self._observe(), *same

    def _observe(self) -> dict[str, np.ndarray]:
        shown = self.rng.uniform(-1, 1, (len(self.possible_agents), 8)).astype(np.float32)
        self.best = shown[:, :3].argmax(axis=1)
        return dict(zip(self.possible_agents, shown, strict=True))


class Catalogue(gymnasium.Env):
    """One agent picks one of `size` items, and is paid its first number for an even one."""

    def __init__(self, size: int) -> None:
        self.observation_space, self.action_space = SEEN, spaces.Discrete(size)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        self.left = LENGTH
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, ...]:
        reward, self.left = float(self.shown[0] * (action % 2 == 0)), self.left - 1
        return self._observe(), reward, False, not self.left, {}

    def _observe(self) -> np.ndarray:
        self.shown = self.np_random.uniform(-1, 1, 8).astype(np.float32)
        return self.shown


class Case(NamedTuple):
    env: str
    sizes: tuple[int, ...]  # a tiny one, the one that the others are compared with, and those
    settings: dict[str, Any]
    allowance: float  # of the added memory, as a multiple of the growth in size


_BRIEFLY_SCORED = {"evaluation.episodes": 2, "evaluation.periodic_episodes": 2}
_REPLAY = {"steps": 2048, "params.updates_per_step": 0.01}
CASES = {
    # Two rollouts. The target ends an update after one epoch, which takes the memory of all ten.
    "mappo": Case("Swarm", (3, 30, 100, 300), {"steps": 4096, "params.target_kl": 1e-12}, 1),
    # These have almost no fixed cost, so they need some allowance for noise.
    # What 30 agents add is too little to divide by.
    "qmix": Case("Swarm", (3, 100, 300), _REPLAY, 1.25),
    "maddpg": Case("Swarm", (3, 100, 300), _REPLAY, 1.25),
    "muzero": Case("Catalogue", (10, 1000, 10_000), _REPLAY, 1.25),
}


def peak_memory(algorithm: str, size: int) -> float:
    """The most resident MiB of the command's largest process, which is the trial's."""
    case = CASES[algorithm]
    settings = {"algorithm": algorithm, "env_config.size": size} | _BRIEFLY_SCORED | case.settings
    with started(rollyard("train", f"{__file__}:{case.env}", settings)) as (process, folder):
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        last_line(process, folder)
    return usage.ru_maxrss / 2**10


def measure(algorithm: str, goals: Goals) -> None:
    (tiny, first, *larger), allowance = CASES[algorithm].sizes, CASES[algorithm].allowance
    peak_memory(algorithm, tiny)  # it compiles the kernels, which takes memory too
    base = peak_memory(algorithm, tiny)
    print(f"| {algorithm} | {tiny:,} | {base:.0f} | | | |", flush=True)
    added = {}
    for size in (first, *larger):
        added[size] = peak_memory(algorithm, size) - base
        ratio, most = added[size] / added[first], allowance * size / first
        cells = f"{base + added[size]:.0f} | {added[size]:.0f} | {ratio:.1f} | {most:.1f}"
        print(f"| {algorithm} | {size:,} | {cells} |", flush=True)
        goals.at_most(f"the growth of {algorithm}'s memory at size {size:,}", ratio, most)


def main() -> None:
    algorithms = chosen_names(CASES, __doc__)
    print(f"| algorithm | size | peak MiB | added MiB | ratio | at most |\n{'|---' * 6}|")
    with checked_goals() as goals:
        for algorithm in algorithms:
            measure(algorithm, goals)


if __name__ == "__main__":
    main()
