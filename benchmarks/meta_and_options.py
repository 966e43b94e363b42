"""RL² on bandits, and options in a row of rooms: `python -m benchmarks.meta_and_options`."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.commands import rollyard_json, score_of
from envs.bandit import EpsilonGreedy

ROOT = Path(__file__).parents[1]
SEEDS = 200, 201, 202


class Greedy(EpsilonGreedy):
    epsilon = 0.0


class RarelyRandom(EpsilonGreedy):
    epsilon = 0.03


def meta(storage: str) -> None:
    def row(name: str, found: dict[str, Any]) -> None:
        episodes = " | ".join(f"{each['return_mean']:.2f}" for each in found["adaptation"])
        lead = " to ".join(f"{end:.2f}" for end in found["lead_over_baseline_ci95"] or ())
        print(f"| {name} | {episodes} | {score_of(found):.2f} | {lead} |", flush=True)

    experiment, seed = ROOT / "tuning/bandit.yaml", SEEDS[0]
    runs = [rollyard_json("train", experiment, seed=each, storage=storage) for each in SEEDS]
    for run in runs:
        row("RL², and its lead over epsilon 0.1", run)
    print(f"random: {runs[0]['random_return_mean']:.2f}")
    rules = [f"{ROOT}/envs/bandit.py:{name}" for name in ("Thompson", "EpsilonGreedy")]
    for rule in [*rules, f"{__file__}:RarelyRandom", f"{__file__}:Greedy"]:
        found = rollyard_json("evaluate", rule, "--env", experiment, "--seed", seed)
        against = rollyard_json("evaluate", runs[0]["run_dir"], **{"evaluation.baseline": rule})
        found["lead_over_baseline_ci95"] = against["lead_over_baseline_ci95"]
        row(f"{rule.rpartition(':')[2]}, and the first RL²'s lead over it", found)


def options(storage: str) -> None:
    """Flat PPO gets the steps of the chooser and of the trained option together, and then more."""
    for seed in SEEDS:
        common = {"seed": seed, "storage": storage}
        door = rollyard_json("train", ROOT / "tuning/rooms_door.yaml", **common)
        option = {"options.to_door": door["run_dir"]}
        run = rollyard_json("train", ROOT / "tuning/rooms.yaml", **common, **option)
        untrained = {"steps": 16, "params.lr": 1e-9, "evaluation.actions": "sampled"}
        chance = rollyard_json("train", ROOT / "tuning/rooms.yaml", **common, **option, **untrained)
        steps = door["env_steps"] + run["env_steps"]
        flat = [
            rollyard_json("train", f"{ROOT}/envs/rooms.py:Rooms", **common, steps=each)
            for each in (steps, 10 * steps)
        ]
        scores = " | ".join(f"{each['eval_return_mean']:.2f}" for each in (run, chance, *flat))
        print(f"| seed {seed}, {steps:,} steps | {scores} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (meta, options):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(scratch)
