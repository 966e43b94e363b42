"""What each part of the defaults is worth: the score without it, in about the same CPU time.

python -m benchmarks.ablation [--seeds 3] [--first-seed 700] [WORD ...]

Each WORD is part of a row's algorithm, env or change, and a row must have them all.
A run is the whole command on one core. Where a part costs time, the run without it has more steps.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import cpu_seconds_of_commands, rollyard_train
from benchmarks.goals import iqm

FIRST_SEED, _EPISODES = 700, 10


class Change(NamedTuple):
    name: str
    settings: dict[str, Any]
    steps_factor: float = 1


class Study(NamedTuple):
    algorithm: str
    env: str
    steps: int
    changes: list[Change]
    wrappers: tuple[str, ...] = ()


_OF_SAC = [
    Change("scalar critics", {"params.atoms": 1, "params.value_limit": 10}, 1.25),
    Change("no layer normalisation", {"params.critic_norm": False}, 1.2),
    Change("no unit weights", {"params.unit_weights": False}),
    Change("no delay of the actor", {"params.policy_delay": 1, "params.tau": 0.02}, 0.85),
    Change("always the lower critic", {"params.pessimism": "always"}),
    Change("one-step returns", {"params.n_step": 1}),
    Change("four-step returns", {"params.n_step": 4}),
    Change("pink noise", {"params.action_noise": "pink"}),
]
_OF_PPO = [
    Change("a starting deviation of 1", {"policy.log_std_init": 0}),
    Change("ten epochs", {"params.epochs": 10}, 0.9),
]
_NO_LEVEL = Change("the constant left in", {"params.level_critic": False})
_WHITE_NOISE = Change("white noise", {"params.action_noise": "white"})
_FIXED_COST = f"{Path(__file__).with_name('fixed_cost.py')}:FixedCost"
STUDIES = [
    Study("sac", "dm_control/walker-run-v0", 50_000, _OF_SAC),
    Study("sac", "Reacher-v5", 10_000, [Change("categorical critics", {"params.atoms": 48}, 0.8)]),
    Study("td3", "Pendulum-v1", 20_000, [_NO_LEVEL], (_FIXED_COST,)),
    Study("ppo", "HalfCheetah-v5", 500_000, _OF_PPO),
    Study("ppo", "Pendulum-v1", 100_000, [Change("a tanh", {"policy.activation": "tanh"})]),
    Study("ppo", "MountainCarContinuous-v0", 200_000, [_WHITE_NOISE]),
    Study("ppo", "MountainCar-v0", 10**6, [Change("no bonus", {"params.exploration": "none"})]),
]


def measure(study: Study, change: Change, seed: int) -> tuple[float, float]:
    """The score, and the CPU seconds."""
    settings = {"algorithm": study.algorithm, "steps": round(study.steps * change.steps_factor)}
    settings |= {"preset": "none", "seed": seed, "wrappers": list(study.wrappers)}
    if study.changes is _OF_SAC:  # the parts are studied as they are where a body can fall
        settings |= {"params.action_noise": "white", "params.n_step": 2}
    settings |= {"evaluation.episodes": _EPISODES} | change.settings
    before = cpu_seconds_of_commands()
    result = rollyard_train(study.env, settings, one_core=True)
    return result["eval_return_mean"], cpu_seconds_of_commands() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    rows = [
        (study, change)
        for study in STUDIES
        for change in [Change("the defaults", {}), *study.changes]
        if all(word in f"{study.algorithm} {study.env} {change.name}" for word in arguments.words)
    ]
    if not rows:
        parser.error("no row has all of those words")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(f"| run | with | IQM | each seed | CPU seconds |\n{'|---' * 5}|")
    for study, change in rows:
        scores, seconds = zip(*(measure(study, change, seed) for seed in seeds), strict=True)
        cells = [f"{study.algorithm} on {study.env}", change.name, f"{iqm(scores):.5g}"]
        cells += ["; ".join(f"{s:.5g}" for s in scores), f"{statistics.median(seconds):.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
