"""Steps a second on one core: `rollyard train` beside its peers, taking turns.

python -m benchmarks.speed [--repeats 3] [classic] [wide] [mujoco]
"""

import argparse
import statistics
import sys

from benchmarks import workloads
from benchmarks.commands import last_line_of, rollyard_train
from benchmarks.peers import PEERS
from benchmarks.workloads import WORKLOADS


def measure(contender: str, name: str) -> float:
    if contender in PEERS:
        return float(last_line_of(["-m", "benchmarks.peers", contender, name], one_core=True))
    workload = WORKLOADS[name]
    settings = {
        "preset": "none",
        "steps": workload.rollyard_steps,
        "evaluation.episodes": 2,  # the final score, which comes after the timed span
        "params.num_envs": workload.num_envs,
        "params.rollout_steps": workload.rollout_steps,
        "params.minibatch_size": workload.minibatch_size,
        "params.epochs": workload.epochs,
        "params.lr": workloads.LR,
        "params.lr_schedule": "constant",
        "params.gamma": workloads.GAMMA,
        "params.gae_lambda": workloads.GAE_LAMBDA,
        "params.clip": workloads.CLIP,
        "params.value_coef": workloads.VALUE_COEF,
        "params.max_grad_norm": workloads.MAX_GRAD_NORM,
    }
    return rollyard_train(workload.env, settings, one_core=True)["steps_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()}; there are {', '.join(WORKLOADS)}")
    print(f"| workload | Rollyard | {' | '.join(PEERS)} | over {' | over '.join(PEERS)} |")
    print("|---" * (2 + 2 * len(PEERS)) + "|")
    for name in arguments.workloads:
        speeds: dict[str, list[float]] = {contender: [] for contender in ("Rollyard", *PEERS)}
        for _ in range(arguments.repeats):
            for contender, runs in speeds.items():
                runs.append(measure(contender, name))
                print(f"{name}, {contender}: {runs[-1]:,.0f}", file=sys.stderr)
        ours, *theirs = map(statistics.median, speeds.values())
        cells = [f"{speed:,.0f}" for speed in (ours, *theirs)]
        cells += [f"{ours / speed:.1f}x" for speed in theirs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
