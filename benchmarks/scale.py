"""What each env runner costs each process, and from that a projection for many runners.

python -m benchmarks.scale

Each tenfold rise in the runners must raise the projected speed.
"""

import itertools
import json
import math
import statistics
import sys
import time
from typing import Any, NamedTuple

from benchmarks.commands import last_line, started
from benchmarks.goals import checked_goals

_UPDATES, _ENVS, _STEPS = 20, 8, 256  # the last two are one runner's
_MANY = 10  # runners
# As `PPOConfig` has for one runner. The minibatches grow with the batch.
_MINIBATCHES = 8


class Costs(NamedTuple):
    """CPU seconds of one update."""

    trial: float
    runner: float
    learner: float


def costs_with(runners: int, learners: int, steps: int = _STEPS) -> Costs:
    from rollyard.rllib import PPOConfig

    config = PPOConfig().environment("HalfCheetah-v5").learners(num_learners=learners)
    config.env_runners(num_env_runners=runners, rollout_fragment_length=steps)
    size = runners * _ENVS * steps // _MINIBATCHES
    config.training(num_envs=runners * _ENVS, minibatch_size=size, engine="torch")
    algorithm, spent = config.build_algo(), []

    def clock(_: Any) -> float:
        return time.process_time()

    def others() -> tuple[float, float]:
        of_runners = algorithm.env_runner_group.foreach_env_runner(clock, local_env_runner=False)
        of_learners = [reply.get() for reply in algorithm.learner_group.foreach_learner(clock)]
        return statistics.mean(of_runners), statistics.mean(of_learners)

    for _ in range(_UPDATES):
        before, began = others(), time.process_time()
        algorithm.train()
        trial, after = time.process_time() - began, others()
        spent.append((trial, after[0] - before[0], after[1] - before[1]))
    algorithm.stop()
    return Costs._make(map(statistics.median, zip(*spent, strict=True)))


def report() -> None:
    """In a process of its own, which has the settings that Ray must be imported under."""
    from rollyard.cluster.local import local_ray

    with local_ray(_MANY + 3, {}):
        few, more = costs_with(1, 1), costs_with(3, 1)
        # The trial sees no rollouts, so tiny ones show its costs without its idle threads' share.
        # With next to nothing to learn from, what a second learner adds is the exchanges.
        alone, many, paired = (costs_with(*each, steps=2) for each in ((2, 1), (_MANY, 1), (2, 2)))
    sampling, learning = few.runner, (more.learner - few.learner) / 2
    asking, exchanges = (many.trial - alone.trial) / (_MANY - 2), paired.learner - alone.learner
    calling = max(paired.trial - alone.trial, asking)
    print("| process | CPU ms | for |\n|---|---|---|")
    for process, seconds, cause in (
        ("env runner", sampling, f"its {_ENVS * _STEPS:,} steps"),
        ("trial", asking, "each runner"),
        ("trial", calling, "each learner"),
        ("learner", learning, "each runner's rollout that it learns from"),
        ("learner", alone.learner, "an update of any size"),
        ("learner", exchanges, "each doubling of the learners"),
    ):
        print(f"| {process} | {1e3 * seconds:.3g} | {cause} |")

    def update(runners: int, learners: int) -> float:
        shared = learning * math.ceil(runners / learners) + exchanges * math.log2(learners)
        return alone.learner + shared + calling * learners

    print("\n| env runners | learners | seconds an update | steps a second | with overlap |")
    print(f"{'|---' * 5}|")
    projected = {}
    for runners in (10, 100, 1000):
        powers = (2**bit for bit in range(runners.bit_length()))
        seconds, learners = min((update(runners, count), count) for count in powers)
        serial = asking * runners + sampling + seconds
        calls = calling * learners
        overlapped = calls + max(asking * runners + sampling, seconds - calls)
        speeds = (f"{runners * _ENVS * _STEPS / each:,.0f}" for each in (serial, overlapped))
        print(f"| {runners:,} | {learners} | {serial:.2f} | {' | '.join(speeds)} |")
        projected[runners] = runners * _ENVS * _STEPS / serial
    print(json.dumps(projected))


def main() -> None:
    with started(["-m", __spec__.name, "report"]) as (process, folder):
        projected = last_line(process, folder)
        printed = (folder / "out").read_text()
    print(printed[printed.index("| process") : printed.rindex(projected)])
    with checked_goals() as goals:
        for (_, before), (runners, speed) in itertools.pairwise(json.loads(projected).items()):
            goals.above(f"the projected speed of {runners} env runners", speed, before)


if __name__ == "__main__":
    if sys.argv[1:] == ["report"]:
        report()
    else:
        main()
