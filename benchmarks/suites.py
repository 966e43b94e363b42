"""One score in each standard suite, from its preset: `python -m benchmarks.suites [SUITE ...]`."""

import sys
from pathlib import Path
from typing import Any

from benchmarks.commands import rollyard_train

_FROM_PIXELS = Path(__file__).parents[1] / "tuning/dreamer_from_pixels.yaml"
# Where `steps` is given, it is less than the preset's, so that a run takes minutes on one core.
SUITES: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "dm_control": [("dm_control/cartpole-swingup-v0", {"algorithm": "sac"})],
    "minatar": [("MinAtar/Breakout-v1", {})],
    "minigrid": [("MiniGrid-KeyCorridorS3R1-v0", {}), ("MiniGrid-MultiRoom-N4-S5-v0", {})],
    "nethack": [("NetHackScore-v0", {})],
    "crafter": [("CrafterReward-v1", {"steps": 100_000})],
    "procgen": [("envpool:StarpilotEasy-v0", {"steps": 2_000_000})],
    "dreamerv3": [(str(_FROM_PIXELS), {"algorithm": "dreamerv3"})],
}


def main() -> None:
    print("| env | algorithm | steps | score | 95% interval | random | minutes |")
    print("|---|---|---|---|---|---|---|")
    for suite in sys.argv[1:] or SUITES:
        for env, settings in SUITES[suite]:
            found = rollyard_train(env, settings)
            low, high = found["eval_return_ci95"]
            minutes = found["env_steps"] / found["steps_per_second"] / 60
            print(
                f"| {env} | {settings.get('algorithm', 'ppo')} | {found['env_steps']:,} "
                f"| {found['eval_return_mean']:.3g} | {low:.3g} to {high:.3g} "
                f"| {found['random_return_mean']:.3g} | {minutes:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
