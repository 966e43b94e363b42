"""GAIL and AIRL from 10 demonstrations, beside cloning, and AIRL's reward under other dynamics.

python -m benchmarks.imitation [ENV ...]

Only the last policy is evaluated, and it acts greedily, so the env's reward chooses nothing.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import chosen_names, rollyard_json, score_of
from benchmarks.goals import Goals, checked_goals

SEEDS = 200, 201, 202
STEPS = 300_000
GOAL = 0.9  # the share of the gap from a random policy to the reference that must be closed
_LAST_POLICY = {"evaluation.every": 10**9, "evaluation.actions": "greedy"}
_BONUSES = {"AIRL's reward": {}, "AIRL's reward with rnd": {"params.exploration": "rnd"}}

Result = dict[str, Any]


class Transfer(NamedTuple):
    """An env with other dynamics, in which a new policy learns from AIRL's reward."""

    name: str
    env: str
    settings: dict[str, Any]


_HEAVY_ACROBOT = f"{__file__}:heavy_acrobot"
TRANSFERS = {
    "Pendulum-v1": [
        Transfer("gravity 13", "Pendulum-v1", {"env_config.g": 13, "steps": 300_000}),
        Transfer("gravity 14", "Pendulum-v1", {"env_config.g": 14, "steps": 200_000}),
    ],
    "Acrobot-v1": [
        Transfer("a heavy link", _HEAVY_ACROBOT, {"steps": 300_000}),
        Transfer("a heavy link", _HEAVY_ACROBOT, {"steps": 200_000}),
    ],
}


def heavy_acrobot() -> Any:
    """Acrobot with a second link that is twice as heavy."""
    import gymnasium

    env = gymnasium.make("Acrobot-v1")
    env.unwrapped.LINK_MASS_2 = 2.0  # type: ignore[attr-defined]
    return env


def report(name: str, runs: list[Result], references: list[Result], goals: Goals | None) -> None:
    """Print a row. Each reference was scored on the same episodes as its run."""
    shares = []
    for run, reference in zip(runs, references, strict=True):
        random = run["random_return_mean"]
        shares.append((score_of(run) - random) / (score_of(reference) - random))
    scores = ", ".join(f"{score_of(run):.0f}" for run in runs)
    randoms = ", ".join(f"{run['random_return_mean']:.0f}" for run in runs)
    closed = ", ".join(f"{share:.0%}" for share in shares)
    print(f"| {name} | {scores} | {randoms} | {closed} |", flush=True)
    if goals:
        goals.over_seeds(f"{name}, as a share of the gap", shares, GOAL)


def measure(env: str, storage: str, goals: Goals) -> None:
    train = functools.partial(rollyard_json, "train", storage=storage)
    teacher, dataset = train(env, seed=100, steps=STEPS)["run_dir"], Path(storage, env, "shown")
    rollyard_json("record", teacher, "--episodes", 10, "--output", dataset)
    references = [rollyard_json("evaluate", teacher, "--seed", seed) for seed in SEEDS]
    report(f"{env}, the teacher", references, references, None)
    runs = {}
    for algorithm in ("bc", "gail", "airl"):
        settings = _LAST_POLICY | {"algorithm": algorithm, "dataset": dataset, "steps": STEPS}
        runs[algorithm] = [train(env, seed=seed, **settings) for seed in SEEDS]
        is_baseline = algorithm == "bc"
        report(f"{env}, {algorithm}", runs[algorithm], references, None if is_baseline else goals)
    for transfer in TRANSFERS[env]:
        settings = _LAST_POLICY | transfer.settings
        name = f"{env} with {transfer.name}, {settings['steps']:,} steps"
        references = [train(transfer.env, seed=seed, **settings) for seed in SEEDS]
        report(f"{name}, the true reward", references, references, None)
        for reward, bonus in _BONUSES.items():
            transferred = [
                train(transfer.env, seed=seed, reward_from=run["run_dir"], **settings, **bonus)
                for seed, run in zip(SEEDS, runs["airl"], strict=True)
            ]
            report(f"{name}, {reward}", transferred, references, goals)


def main() -> None:
    envs = chosen_names(TRANSFERS, __doc__)
    print(f"| policy | each seed | random | share of the gap |\n{'|---' * 4}|")
    with checked_goals() as goals, tempfile.TemporaryDirectory() as storage:
        for env in envs:
            measure(env, storage, goals)


if __name__ == "__main__":
    main()
