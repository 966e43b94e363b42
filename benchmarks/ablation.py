"""What each part of the defaults is worth: the score without it, in about the same CPU time.

python -m benchmarks.ablation [--seeds 3] [--first-seed 700] [ENV ...]

A run is the whole command on one core. Where a part costs time, the run without it has more steps.
"""

import argparse
import statistics
from typing import Any, NamedTuple

from benchmarks.commands import cpu_seconds_of_commands, refuse_unknown, rollyard_train
from benchmarks.goals import iqm

FIRST_SEED, _EPISODES = 700, 10


class Change(NamedTuple):
    name: str
    settings: dict[str, Any]
    steps_factor: float = 1


class Study(NamedTuple):
    algorithm: str
    steps: int
    changes: list[Change]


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
_WHITE_NOISE = Change("white noise", {"params.action_noise": "white"})
STUDIES = {
    "dm_control/walker-run-v0": Study("sac", 50_000, _OF_SAC),
    "HalfCheetah-v5": Study(
        "ppo",
        500_000,
        [
            Change("a starting deviation of 1", {"policy.log_std_init": 0}),
            Change("ten epochs", {"params.epochs": 10}, 0.9),
        ],
    ),
    "Pendulum-v1": Study("ppo", 100_000, [Change("a tanh", {"policy.activation": "tanh"})]),
    "MountainCarContinuous-v0": Study("ppo", 200_000, [_WHITE_NOISE]),
    "MountainCar-v0": Study("ppo", 10**6, [Change("no bonus", {"params.exploration": "none"})]),
}


def measure(env: str, change: Change, seed: int) -> tuple[float, float]:
    """The score, and the CPU seconds."""
    study, before = STUDIES[env], cpu_seconds_of_commands()
    settings = {"algorithm": study.algorithm, "steps": round(study.steps * change.steps_factor)}
    settings |= {"preset": "none", "seed": seed, "evaluation.episodes": _EPISODES}
    result = rollyard_train(env, settings | change.settings, one_core=True)
    return result["eval_return_mean"], cpu_seconds_of_commands() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(STUDIES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    refuse_unknown(parser, arguments.envs, STUDIES)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(f"| run | with | IQM | each seed | CPU seconds |\n{'|---' * 5}|")
    for env in arguments.envs:
        for change in [Change("the defaults", {}), *STUDIES[env].changes]:
            scores, seconds = zip(*(measure(env, change, seed) for seed in seeds), strict=True)
            cells = [f"{STUDIES[env].algorithm} on {env}", change.name, f"{iqm(scores):.4g}"]
            cells += ["; ".join(f"{s:.4g}" for s in scores), f"{statistics.median(seconds):.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
