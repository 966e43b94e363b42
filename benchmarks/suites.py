"""One score in each standard suite, from its preset.

python -m benchmarks.suites [SUITE ...]

The score's 95% interval must lie above a random policy's score.
"""

from pathlib import Path
from typing import Any

from benchmarks.commands import chosen_names, rollyard_train
from benchmarks.goals import Goals, checked_goals

_FROM_PIXELS = Path(__file__).parents[1] / "tuning/dreamer_from_pixels.yaml"
# Where `steps` is given, it is less than the preset's, so that a run takes minutes on one core.
SUITES: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "dm_control": [("dm_control/cartpole-swingup-v0", {"algorithm": "sac", "steps": 200_000})],
    "minigrid": [("MiniGrid-KeyCorridorS3R1-v0", {}), ("MiniGrid-MultiRoom-N4-S5-v0", {})],
    "nethack": [("NetHackScore-v0", {})],
    "crafter": [("CrafterReward-v1", {"steps": 100_000})],
    "procgen": [("envpool:StarpilotEasy-v0", {"steps": 2_000_000})],
    "dreamerv3": [(str(_FROM_PIXELS), {"algorithm": "dreamerv3"})],
}


def measure(env: str, settings: dict[str, Any], goals: Goals) -> None:
    result = rollyard_train(env, settings)
    score, random = result["eval_return_mean"], result["random_return_mean"]
    low, high = result["eval_return_ci95"]
    minutes = result["env_steps"] / result["steps_per_second"] / 60
    print(
        f"| {env} | {settings.get('algorithm', 'ppo')} | {result['env_steps']:,} "
        f"| {score:.3g} | {low:.3g} to {high:.3g} | {random:.3g} | {minutes:.1f} |",
        flush=True,
    )
    goals.above(f"{env}: the lower bound of the score", low, random)


def main() -> None:
    suites = chosen_names(SUITES, __doc__)
    print("| env | algorithm | steps | score | 95% interval | random | minutes |")
    print("|---" * 7 + "|")
    with checked_goals() as goals:
        for suite in suites:
            for env, settings in SUITES[suite]:
                measure(env, settings, goals)


if __name__ == "__main__":
    main()
