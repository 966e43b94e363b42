"""Each env in envs/ against its heuristic, on seeds that did not choose its settings.

python -m benchmarks.examples [--seeds 3] [NAME ...]
"""

import argparse
from pathlib import Path

from benchmarks.commands import rollyard_train
from benchmarks.scores import FIRST_SEED

NAMES = ["inventory", "bin_packing", "gantry_crane", "drone_hover", "warehouse", "ad_auction"]
TUNING = Path(__file__).parents[1] / "tuning"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("| experiment | steps | seed | policy | heuristic | 95% interval of the lead |")
    print("|---" * 6 + "|")
    for name in arguments.names:
        for seed in range(FIRST_SEED, FIRST_SEED + arguments.seeds):
            result = rollyard_train(str(TUNING / f"{name}.yaml"), {"seed": seed})
            scores = (f"{result[key]:.2f}" for key in ("eval_return_mean", "baseline_return_mean"))
            lead = "{:.2f} to {:.2f}".format(*result["lead_over_baseline_ci95"])
            cells = [name, f"{result['env_steps']:,}", str(seed), *scores, lead]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
