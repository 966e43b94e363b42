"""How often a sweep claims an improvement where no setting matters.

python -m benchmarks.false_winners [--sweeps 40] [--first-seed 0]

A 95% interval allows one false claim in forty. The benchmark fails on a count of claims that this
rate would exceed in fewer than one of twenty runs.
"""

import argparse
import collections
import os
import sys
import tempfile
import threading

import scipy.stats

from benchmarks.goals import checked_goals
from rollyard.cluster.variables import driver_variables

SETTINGS = {
    "steps": 256,
    "params": {"num_envs": 8, "rollout_steps": 16},
    "evaluation": {"episodes": 50, "every": 256},
    "search": {"trials": 6, "finalists": 2, "finalist_seeds": 2, "confirm_seeds": 5},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(driver_variables())  # before Ray is imported

    from rollyard.cluster.local import local_ray
    from rollyard.config.layers import keyword_layer
    from rollyard.config.loading import resolve
    from rollyard.config.search import with_search
    from rollyard.launch.executor import TuneExecutor
    from rollyard.search.stages import Sweep
    from rollyard.storage.run_folder import RunFolder
    from rollyard.storage.trials import ranked

    counts: collections.Counter[str] = collections.Counter()
    # All three stages as the command runs them, but on one Ray and without MLflow or a report.
    with tempfile.TemporaryDirectory() as storage, local_ray(1, {}):
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.sweeps):
            layer = keyword_layer(SETTINGS | {"seed": seed, "storage": storage})
            experiment = with_search(resolve("tests.sweep_envs:Lottery", layer)).experiment
            run = RunFolder.create(experiment, "", kind="tune")
            confirmation = (
                Sweep(TuneExecutor(run, experiment, 1, False, threading.Event())).run().confirmation
            )
            scores = {record.trial: record.score for record in ranked(run.trial_records())}
            counts["a trial beat the start in the search"] += max(scores.values()) > scores[0]
            counts[f"verdict: {confirmation.verdict}"] += 1
            print(f"seed {seed}: {dict(counts)}", file=sys.stderr, flush=True)
    for name, count in sorted(counts.items()):
        print(f"{name}: {count} of {arguments.sweeps}")
    with checked_goals() as goals:
        most = scipy.stats.binom.ppf(0.95, arguments.sweeps, 1 / 40)
        goals.at_most("the count of false claims", counts["verdict: better"], most)


if __name__ == "__main__":
    main()
