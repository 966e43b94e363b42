"""What `rollyard train ENV` scores with its preset, on seeds that did not choose the preset.

python -m benchmarks.scores [--seeds 3] [ENV ...]
"""

import argparse
import statistics

from benchmarks.commands import rollyard_train

ENVS = [
    "CartPole-v1",
    "Acrobot-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "LunarLander-v3",
    "MiniGrid-Empty-5x5",
]
FIRST_SEED = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=ENVS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("| env | steps | score of each seed | random |")
    print("|---" * 4 + "|")
    for env in arguments.envs:
        seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
        results = [rollyard_train(env, {"seed": seed}) for seed in seeds]
        scores = ", ".join(f"{result['eval_return_mean']:.4g}" for result in results)
        random = statistics.mean(result["random_return_mean"] for result in results)
        cells = [f"{results[0]['env_steps']:,}", scores, f"{random:.4g}"]
        print(f"| {env} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
