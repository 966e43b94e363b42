"""Playing a batch at random, to find the order of its episodes or to move along in that order."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from rollyard.core.errors import ProcessLostError, RunError
from rollyard.environment.batch.base import Batch
from rollyard.environment.episode_order import (
    DecidedBy,
    Difference,
    EpisodeOrder,
    Tracer,
    first_difference,
    follow,
)

# For an env that declares no time limit.
DEFAULT_MAX_STEPS = 10_000


@contextlib.contextmanager
def failures_left_for_later() -> Iterator[None]:
    """An env that fails under random actions is left for training or scoring to report."""
    try:
        yield
    except ProcessLostError:
        raise
    except RunError:
        return


def difference_in(tracer: Tracer, most_steps: int) -> Difference | None:
    with failures_left_for_later():
        return first_difference(tracer, most_steps)
    return None


def order_of(open_one: Callable[[], Batch], shown: Difference, most_steps: int) -> EpisodeOrder:
    """`open_one` gives a batch of one new copy, which does not reset itself."""

    @contextlib.contextmanager
    def new_copy() -> Iterator[Tracer]:
        with contextlib.closing(open_one()) as envs:
            yield envs.trace

    with failures_left_for_later():
        return follow(new_copy, shown, most_steps)
    return EpisodeOrder(DecidedBy.PAST)  # such as an env that has run out of data


def spread_over_cycle(envs: Batch, order: EpisodeOrder, worker: int) -> None:
    """Give each new copy another part of the cycle. Otherwise all would train on its beginning."""
    if order.decided_by is not DecidedBy.CYCLE or envs.kind != "python":
        return
    share, rng = order.length / envs.size, np.random.default_rng(worker)
    # Falling, since a batch can reset only its first copies.
    skips = ((np.arange(envs.size)[::-1] + rng.random()) * share).astype(int)
    for skipped in range(skips[0]):
        running = skips > skipped
        envs.reset(range(np.count_nonzero(running)))
        for _ in range(order.steps_to_skip):
            if not (running := running & ~envs.step_at_random(rng, running)).any():
                break
    envs.take_report()  # none of this was training
