"""What decides an env's next episode: the seed, its place in a cycle of data, or its whole past.

It is found by playing. A copy that is given the same seed and the same actions again must show the
same steps, and where it does not, it is followed until its episodes come round.
"""

import enum
import math
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# The first look plays episodes until it reaches one of these limits, and then plays them again.
_FIRST_LOOK_STEPS, _FIRST_LOOK_EPISODES, _FIRST_LOOK_SECONDS = 200, 32, 1.0
# A cycle is believed once this many episodes have come again, or this many different ones.
_REPEATS, _DISTINCT_REPEATS = 64, 32
# A copy that has shown one episode for this long, in episodes or in steps, is not going anywhere.
_STILL_EPISODES, _STILL_STEPS = 200, 20_000
_SETTLING_EPISODES = 12
_GOLDEN_SECTION = (3 - math.sqrt(5)) / 2

Trace = list[np.ndarray]  # the numbers that the reset and each step showed
# `trace(seed, action_seed, steps)` resets one copy, and takes up to that many random actions.
Tracer = Callable[[int, int, int], Trace]


class _Walk(NamedTuple):
    """How long a copy is followed, in search of a cycle."""

    episodes: int
    steps: int
    seconds: float


class _Walked(NamedTuple):
    period: int | None
    first_traces: list[Trace]
    digests: list[int]  # of each episode
    steps: list[int]


# An env that a new copy does not repeat is seldom in a cycle, and may be a real system.
_LONG_WALK, _SHORT_WALK = _Walk(20_000, 250_000, 30.0), _Walk(2_000, 20_000, 2.0)


class DecidedBy(enum.Enum):
    SEED = "seed"
    COPY = "copy"  # the seed, and what each copy drew or was given when it was made
    CYCLE = "cycle"
    PAST = "past"  # it depends on earlier episodes, and was not seen to come round
    CHANCE = "chance"  # it draws from a source that no seed reaches, or is a real system


@dataclass(frozen=True)
class EpisodeOrder:
    """What decides an env's episodes.

    Attributes:
        length: of the cycle, in episodes.
        steps_to_skip: the steps that it takes to pass over one episode. With 0 a reset is enough.
        steps_per_lap: where each step moves on in the data, the steps of the cycle. Otherwise 0.
        is_noisy: whether the seed also matters, at one place in the cycle.
        starts_anew: whether each new copy goes the same way from the start.
        settles: whether its numbers change less with each episode, as under running statistics.
    """

    decided_by: DecidedBy = DecidedBy.SEED
    length: int = 0
    steps_to_skip: int = 0
    is_noisy: bool = False
    starts_anew: bool = True
    settles: bool = False
    steps_per_lap: int = 0

    def place_of(self, seed: int) -> int:
        """Seeds that count up get different places, evenly spread however many there are."""
        stride = max(1, round(_GOLDEN_SECTION * self.length))
        while math.gcd(stride, self.length) > 1:
            stride += 1
        return seed * stride % self.length

    def in_laps(self, seeds: Sequence[int]) -> list[int]:
        """The seeds in the order in which a copy passes their places."""
        if self.decided_by is not DecidedBy.CYCLE:
            return list(seeds)
        laps = (seeds[first : first + self.length] for first in range(0, len(seeds), self.length))
        return [seed for lap in laps for seed in sorted(lap, key=self.place_of)]

    def to_score(self, seeds: Sequence[int]) -> list[int]:
        """`in_laps`, but only so many that each place counts equally and no episode twice."""
        if self.decided_by is DecidedBy.CYCLE:
            laps = max(1, len(seeds) // self.length) if self.is_noisy else 1
            seeds = seeds[: laps * self.length]
        return self.in_laps(seeds)


@dataclass(frozen=True)
class Difference:
    """A seed on which a used copy differed from itself, and within how many steps."""

    seed: int
    steps: int


def first_difference(trace: Tracer, most_steps: int) -> Difference | None:
    """None if a seed repeats its episode, whatever the copy has played before."""
    traces: list[Trace] = []
    deadline = time.monotonic() + _FIRST_LOOK_SECONDS
    while len(traces) < _FIRST_LOOK_EPISODES:
        traces.append(trace(len(traces), len(traces), most_steps))
        is_enough = sum(map(len, traces)) >= _FIRST_LOOK_STEPS or time.monotonic() > deadline
        if len(traces) > 1 and is_enough:
            break
    differences = []
    # Backwards, since in the same order a cycle whose length divides their number would not show.
    for seed in reversed(range(len(traces))):
        first, again = traces[seed], trace(seed, seed, most_steps)
        if digest_of(first) != digest_of(again):
            same = (np.array_equal(*pair) for pair in zip(first, again, strict=False))
            step = next((step for step, is_same in enumerate(same) if not is_same), len(first))
            differences.append(Difference(seed, min(step + 2, most_steps)))
    return min(differences, key=lambda difference: difference.steps, default=None)


def follow(
    new_copy: Callable[[], AbstractContextManager[Tracer]], shown: Difference, most_steps: int
) -> EpisodeOrder:
    """The order of an env whose seed does not decide. One new copy is open at a time."""
    seed = shown.seed

    def digests(*depths: int) -> list[int]:
        with new_copy() as trace:
            return [digest_of(trace(seed, seed, steps)) for steps in depths]

    whole = digests(*[most_steps] * 4)
    starts_anew = whole[:2] == digests(most_steps, most_steps)
    moves = len(set(whole)) > 1
    resets_advance = moves and whole == [*whole[:2], *digests(0, 0, most_steps, most_steps)[2:]]
    steps_to_skip = 0 if resets_advance else most_steps
    walk = _LONG_WALK if starts_anew else _SHORT_WALK
    # The first steps are quick to compare, but may come round sooner than whole episodes do.
    for depth in dict.fromkeys([shown.steps if resets_advance else most_steps, most_steps]):
        with new_copy() as trace:
            walked = _walk(trace, seed, depth, walk)
            if (length := walked.period) is None:
                break
            here = _after_a_lap(trace, seed, seed, 1, steps_to_skip, most_steps)
            if here != _after_a_lap(trace, seed, seed, length, steps_to_skip, most_steps):
                continue
            is_noisy = here != _after_a_lap(
                trace, seed + 1, seed, length, steps_to_skip, most_steps
            )
        order = EpisodeOrder(DecidedBy.CYCLE, length, steps_to_skip, is_noisy, starts_anew)
        if steps_to_skip and starts_anew and _moves_with_each_step(new_copy, seed, most_steps):
            return replace(order, steps_per_lap=sum(walked.steps[:length]))
        return order
    if length := _length_of_reshuffled_data(walked.digests):
        return EpisodeOrder(DecidedBy.CYCLE, length, steps_to_skip, False, starts_anew)
    decided_by = DecidedBy.PAST if starts_anew else DecidedBy.CHANCE
    return EpisodeOrder(decided_by, starts_anew=starts_anew, settles=_settles(walked.first_traces))


def digest_of(trace: Trace) -> int:
    return zlib.crc32(np.concatenate(trace).tobytes())


def _moves_with_each_step(
    new_copy: Callable[[], AbstractContextManager[Tracer]], seed: int, most_steps: int
) -> bool:
    """Whether whole episodes lead to the same place as so many episodes of one step."""
    steps = 0
    with new_copy() as trace:
        for action_seed in range(_FIRST_LOOK_EPISODES):
            if steps < _FIRST_LOOK_EPISODES:
                steps += len(trace(seed, action_seed, most_steps)) - 1
        reached = digest_of(trace(seed, seed, most_steps))
    with new_copy() as trace:
        for _ in range(steps):
            trace(seed, seed, 1)
        return reached == digest_of(trace(seed, seed, most_steps))


def _length_of_reshuffled_data(digests: list[int]) -> int:
    """If the first episodes all differ, and only those come again in other orders, their number."""
    count = len(set(digests))
    if not _SETTLING_EPISODES <= count <= len(digests) // 3:
        return 0
    first, last = set(digests[:count]), set(digests[-2 * count :])
    return count if min(len(first), len(last)) >= 0.9 * count else 0


def _after_a_lap(
    trace: Tracer, seed: int, action_seed: int, length: int, steps_to_skip: int, most_steps: int
) -> int:
    """The digest of the last of the next `length` episodes."""
    for _ in range(length - 1):
        trace(action_seed, action_seed, steps_to_skip)
    return digest_of(trace(seed, action_seed, most_steps))


def _walk(trace: Tracer, seed: int, depth: int, walk: _Walk) -> _Walked:
    """The period of one seed's traces, by the prefix function of Knuth, Morris and Pratt."""
    deadline = time.monotonic() + walk.seconds
    # An env's very first episode is often unlike any later one.
    first_traces = [trace(seed, seed, depth) for _ in range(2)]
    seen, lengths = [digest_of(first_traces[1])], [len(first_traces[1]) - 1]
    # For each episode: how many of the first ones have just come again, and how many differed.
    repeated, distinct, known, steps = [0], [1], set(seen), 0
    while len(seen) < walk.episodes and steps < walk.steps and time.monotonic() < deadline:
        latest = trace(seed, seed, depth)
        if len(first_traces) < _SETTLING_EPISODES:
            first_traces.append(latest)
            walk = _SHORT_WALK if _settles(first_traces) else walk  # data seldom looks like that
        count, digest, steps = repeated[-1], digest_of(latest), steps + len(latest)
        while count and seen[count] != digest:
            count = repeated[count - 1]
        count += seen[count] == digest
        seen.append(digest)
        lengths.append(len(latest) - 1)
        known.add(digest)
        repeated.append(count)
        distinct.append(len(known))
        period = len(seen) - count
        is_long = count >= max(period, _REPEATS)
        if period > 1 and count and (is_long or distinct[count - 1] >= _DISTINCT_REPEATS):
            return _Walked(period, first_traces, seen, lengths)
        has_waited = len(seen) >= _STILL_EPISODES or (steps >= _STILL_STEPS and len(seen) > 4)
        if len(known) == 1 and has_waited:
            break
    return _Walked(None, first_traces, seen, lengths)


def _settles(traces: list[Trace]) -> bool:
    """Whether one episode, played again and again, changes a little less each time."""
    if len(traces) < _SETTLING_EPISODES or len({*map(len, traces)}) > 1:
        return False
    changes = np.abs(np.diff([np.concatenate(trace) for trace in traces], axis=0)).sum(axis=1)
    is_falling = (np.diff(changes[1:]) < 0).all()
    return bool(is_falling and 0 < changes[-1] < changes[1] / 2)
