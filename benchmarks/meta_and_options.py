"""RL² on bandits, and options in a row of rooms.

python -m benchmarks.meta_and_options [meta] [options]

RL² must beat every epsilon-greedy rule. PPO over options must solve the rooms, and must beat flat
PPO with the same budget and an untrained chooser.
"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.commands import chosen_names, rollyard_json, score_of
from benchmarks.goals import Goals, checked_goals
from envs.bandit import EpsilonGreedy

ROOT = Path(__file__).parents[1]
SEEDS = 200, 201, 202
SOLVED = 0.95  # the share of episodes that reach the goal


class Greedy(EpsilonGreedy):
    epsilon = 0.0


class RarelyRandom(EpsilonGreedy):
    epsilon = 0.03


def meta(storage: str, goals: Goals) -> None:
    def row(name: str, result: dict[str, Any], lead: list[float], must_lead: bool = True) -> None:
        episodes = " | ".join(f"{each['return_mean']:.2f}" for each in result["adaptation"])
        interval = "{:.2f} to {:.2f}".format(*lead)
        print(f"| {name} | {episodes} | {score_of(result):.2f} | {interval} |", flush=True)
        if must_lead:
            goals.above(f"{name}: the lower bound of the lead", lead[0], 0)

    experiment, seed = ROOT / "tuning/bandit.yaml", SEEDS[0]
    runs = [rollyard_json("train", experiment, seed=each, storage=storage) for each in SEEDS]
    for each, run in zip(SEEDS, runs, strict=True):
        row(f"RL², seed {each}, and its lead over epsilon 0.1", run, run["lead_over_baseline_ci95"])
    print(f"random: {runs[0]['random_return_mean']:.2f}")
    rules = [f"{ROOT}/envs/bandit.py:{name}" for name in ("Thompson", "EpsilonGreedy")]
    for rule in [*rules, f"{__file__}:RarelyRandom", f"{__file__}:Greedy"]:
        result = rollyard_json("evaluate", rule, "--env", experiment, "--seed", seed)
        against = rollyard_json("evaluate", runs[0]["run_dir"], **{"evaluation.baseline": rule})
        name, lead = rule.rpartition(":")[2], against["lead_over_baseline_ci95"]
        row(f"{name}, and the first RL²'s lead over it", result, lead, must_lead=name != "Thompson")


def options(storage: str, goals: Goals) -> None:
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
        name, score = f"the score over options on seed {seed}", score_of(run)
        goals.at_least(name, score, SOLVED)
        goals.above(f"{name}, against flat PPO's,", score, score_of(flat[0]))
        goals.above(f"{name}, against an untrained chooser's,", score, score_of(chance))


def main() -> None:
    parts = {"meta": meta, "options": options}
    with checked_goals() as goals, tempfile.TemporaryDirectory() as storage:
        for name in chosen_names(parts, __doc__):
            parts[name](storage, goals)


if __name__ == "__main__":
    main()
