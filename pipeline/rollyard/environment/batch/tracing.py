"""Playing a batch at random, to find the order of its episodes or to move along in that order."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from rollyard.core.errors import ProcessLostError, RunError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.episode_order import (
    DecidedBy,
    Difference,
    EpisodeOrder,
    Trace,
    Tracer,
    first_difference,
    follow,
)

# For an env that declares no time limit.
DEFAULT_MAX_STEPS = 10_000


class _Closable(Protocol):
    def close(self) -> None: ...


Batch = TypeVar("Batch", bound=_Closable)


def trace(envs: EnvBatch, seed: int, action_seed: int, steps: int, row: int = 0) -> Trace:
    """The `Tracer` of one copy of a batch."""
    rng, active = np.random.default_rng(action_seed), np.arange(envs.size) == row
    decoder, masks = envs.decoder, envs.inputs.masks
    envs.reset([seed] * (row + 1))
    seen = [_shown(envs, row)]
    for _ in range(steps):
        raw_actions = decoder.random_decisions(rng, masks[row : row + 1]).repeat(envs.size, axis=0)
        if envs.kind == "vector" and envs.mask_source:  # it steps the other copies too
            others = decoder.best_decisions(np.zeros((envs.size, decoder.num_outputs)), masks)
            raw_actions[~active] = others[~active]
        envs.step(decoder.to_values(raw_actions), active)
        if envs.terminated[row] or envs.truncated[row]:
            return [*seen, np.append(envs.rewards[row], envs.terminated[row])]
        seen.append(_shown(envs, row))
    return seen


def _shown(envs: EnvBatch, row: int) -> np.ndarray:
    features, pixels, masks, _ = envs.inputs
    others = zlib.crc32(masks[row], zlib.crc32(pixels[row]))
    # As a small number, so that it does not drown the features in a sum of their changes.
    return np.append(features[row], [envs.rewards[row], others / 2**60])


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


def order_of(
    open_one: Callable[[], Batch],
    shown: Difference,
    most_steps: int,
    trace_batch: Callable[[Any, int, int, int], Trace] = trace,
) -> EpisodeOrder:
    """`open_one` gives a batch of one new copy, which does not reset itself."""

    @contextlib.contextmanager
    def new_copy() -> Iterator[Tracer]:
        with contextlib.closing(open_one()) as envs:
            yield partial(trace_batch, envs)

    with failures_left_for_later():
        return follow(new_copy, shown, most_steps)
    return EpisodeOrder(DecidedBy.PAST)  # such as an env that has run out of data


def step_at_random(envs: EnvBatch, rng: np.random.Generator, running: np.ndarray) -> np.ndarray:
    """Returns the copies whose episodes have ended."""
    envs.step(envs.random_values(rng), running)
    ended: np.ndarray = envs.terminated | envs.truncated
    return ended


def spread_over_cycle(
    envs: Any,
    order: EpisodeOrder,
    worker: int,
    step: Callable[[Any, np.random.Generator, np.ndarray], np.ndarray] = step_at_random,
) -> None:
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
            if not (running := running & ~step(envs, rng, running)).any():
                break
    envs.take_report()  # none of this was training
