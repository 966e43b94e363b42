"""Each env in envs/ against its heuristic, on seeds that did not choose its settings.

python -m benchmarks.examples [--seeds 3] [NAME ...]

On every seed, the 95% interval of the policy's lead must lie above zero.
"""

import argparse
import itertools
from pathlib import Path

from benchmarks.commands import refuse_unknown, rollyard_train
from benchmarks.goals import checked_goals
from benchmarks.scores import FIRST_SEED

NAMES = ["inventory", "bin_packing", "gantry_crane", "drone_hover", "warehouse", "ad_auction"]
NAMES += ["dispatch", "transmitters"]
TUNING = Path(__file__).parents[1] / "tuning"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    refuse_unknown(parser, arguments.names, NAMES)
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    print("| experiment | steps | seed | policy | heuristic | 95% interval of the lead |")
    print("|---" * 6 + "|")
    with checked_goals() as goals:
        for name, seed in itertools.product(arguments.names, seeds):
            result = rollyard_train(str(TUNING / f"{name}.yaml"), {"seed": seed})
            scores = (f"{result[key]:.2f}" for key in ("eval_return_mean", "baseline_return_mean"))
            low, high = result["lead_over_baseline_ci95"]
            cells = [name, f"{result['env_steps']:,}", str(seed), *scores]
            print(f"| {' | '.join(cells)} | {low:.2f} to {high:.2f} |", flush=True)
            goals.above(f"{name}, seed {seed}: the lower bound of the lead", low, 0)


if __name__ == "__main__":
    main()
