"""GAIL and AIRL from 10 demonstrations, beside cloning: `python -m benchmarks.imitation`.

Only the last policy is evaluated, and it acts greedily, so the env's reward chooses nothing.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.commands import rollyard_json, score_of

SEEDS = 200, 201, 202
# Each env, and the same env with other dynamics.
ENVS: dict[str, tuple[str, dict[str, Any]]] = {
    "Pendulum-v1": ("Pendulum-v1", {"env_config.g": 13}),
    "Acrobot-v1": (f"{__file__}:heavy_acrobot", {}),
}
_BLIND = {"evaluation.every": 10**9, "evaluation.actions": "greedy"}


def heavy_acrobot() -> Any:
    """Its second link is twice as heavy."""
    import gymnasium

    env = gymnasium.make("Acrobot-v1")
    env.unwrapped.LINK_MASS_2 = 2.0  # type: ignore[attr-defined]
    return env


def row(name: str, runs: list[dict[str, Any]], best: list[dict[str, Any]]) -> None:
    """`best` has a score on each run's own episodes, and the gap reaches from random to that."""
    scores, gaps = [], []
    for run, other in zip(runs, best, strict=True):
        score, goal, random = score_of(run), score_of(other), run["random_return_mean"]
        scores.append(f"{score:.0f}")
        gaps.append(f"{(score - random) / (goal - random):.0%}")
    print(f"| {name} | {', '.join(scores)} | {', '.join(gaps)} |", flush=True)


def main(storage: str) -> None:
    train = functools.partial(rollyard_json, "train", storage=storage)
    for env, (changed_env, changes) in ENVS.items():
        teacher, demonstrations = train(env, seed=100, steps=300_000), Path(storage, env, "shown")
        rollyard_json("record", teacher["run_dir"], "--episodes", 10, "--output", demonstrations)
        best = [rollyard_json("evaluate", teacher["run_dir"], "--seed", seed) for seed in SEEDS]
        print(f"{env}: random {best[0]['random_return_mean']:.0f}")
        row("teacher", best, best)
        for algorithm in ("bc", "gail", "airl"):
            settings = _BLIND | {
                "algorithm": algorithm,
                "dataset": demonstrations,
                "steps": 300_000,
            }
            runs = [train(env, seed=seed, **settings) for seed in SEEDS]
            row(algorithm, runs, best)
        settings = _BLIND | changes | {"steps": 300_000}
        best = [train(changed_env, seed=seed, **settings) for seed in SEEDS]
        row("changed dynamics, PPO on the true reward", best, best)
        for name, bonus in (("", {}), (", with rnd", {"params.exploration": "rnd"})):
            recovered = [
                train(changed_env, seed=seed, reward_from=run["run_dir"], **settings, **bonus)
                for seed, run in zip(SEEDS, runs, strict=True)
            ]
            row(f"changed dynamics, PPO on AIRL's reward{name}", recovered, best)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
