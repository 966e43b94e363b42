"""The envs that a score is played on, where every player meets the same distinct episodes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.scores import Interval
from rollyard.environment.batch.base import Batch
from rollyard.environment.batch.tracing import (
    DEFAULT_MAX_STEPS,
    difference_in,
    failures_left_for_later,
    order_of,
)
from rollyard.environment.episode_order import DecidedBy, EpisodeOrder, digest_of
from rollyard.environment.generators import (
    draws_mark,
    shared_generators,
    states_of_generators,
    torch_generator_kept,
)
from rollyard.reports.statistics import mean_interval
from rollyard.seeds import Episodes, episode_seeds, global_generators_seeded
from rollyard.tasks.env.measures import Played

# An env without a time limit counts as endless once an episode has taken this many steps.
_LONGEST_EPISODE = 250_000
MAX_PARALLEL_ENVS, MAX_COMPILED_ENVS = 16, 256
_WITNESS_STEPS, _BLOCKS = 200, 5

_REMARKS = {
    DecidedBy.PAST: "The env's episodes depend on the earlier ones, and were not seen to come "
    "round. So each player was given a new copy, and the score is that of the first {count:,} "
    "episodes in a row. To be scored on all of them, let `reset` choose with self.np_random.",
    DecidedBy.CHANCE: "The env does not repeat an episode from its seed, so each player met other "
    "episodes, and another evaluation gives another score. The intervals allow for that.",
}
_FIXED_SEED = (
    "The env seeds a generator with the same number in every `reset`, so all {count:,} episodes "
    "are one and the same. Pass it the `seed` that `reset` is given."
)

Envs = TypeVar("Envs", bound=Batch)
Result = TypeVar("Result")


class ScoringEnvs(Generic[Envs]):
    """Copies of an env. What decides their episodes is found out when those are first needed.

    `open_batch` gives about that many copies, which must not reset themselves. `is_trusted` says
    that the seed is known to decide. `max_steps` is the user's bound on an episode.
    """

    def __init__(
        self,
        open_batch: Callable[[int], Envs],
        size: int,
        seed: int,
        purpose: Episodes,
        max_steps: int | None,
        is_trusted: bool,
    ) -> None:
        self._open_batch, self._size, self._seed, self._purpose = open_batch, size, seed, purpose
        self._max_steps, self._may_be_longer = max_steps, max_steps is None
        self._order = EpisodeOrder() if is_trusted else None
        self._envs: Envs | None = None
        self._episodes_started = 0  # by the one copy of a cycle
        self._witness: int | None = None  # the digest of an episode, which must stay the same
        self._needs_new_copies = False  # for each player
        self._has_fixed_seed = False

    @property
    def envs(self) -> Envs:
        if self._envs is None:
            with self._seeded():
                self._envs, self._episodes_started = self._open_batch(self._size), 0
        return self._envs

    @property
    def order(self) -> EpisodeOrder:
        if self._order is None:
            with self._seeded():
                self._order = self._find_order()
        return self._order

    @property
    def step_bound(self) -> int:
        return self._max_steps or self.envs.time_limit or DEFAULT_MAX_STEPS

    def seeds(self, count: int) -> list[int]:
        """Up to `count`, since a short cycle has no more episodes that differ."""
        return self.order.to_score(episode_seeds(self._seed, self._purpose, range(count)))

    def interval(self, samples: np.ndarray) -> Interval:
        """For the mean of a number for each episode, allowing for what episodes have in common."""
        decided_by, places = self.order.decided_by, np.arange(len(samples))
        if decided_by is DecidedBy.PAST and self._size == 1:
            return mean_interval(samples, places * _BLOCKS // len(samples))
        if decided_by in (DecidedBy.SEED, DecidedBy.CYCLE):
            return mean_interval(samples)
        return mean_interval(samples, places % self._size)

    def objective_interval(self, samples: np.ndarray) -> Interval:
        return self.interval(samples)

    def remarks(self, count: int) -> list[str]:
        """What the reader of a score over `count` episodes has to know."""
        text = _FIXED_SEED if self._has_fixed_seed else _REMARKS.get(self.order.decided_by)
        return [] if text is None else [text.format(count=count)]

    @contextlib.contextmanager
    def for_a_player(self) -> Iterator[Envs]:
        """The copies as every other player gets them. Play them in the order of `seeds`."""
        order = self.order
        if self._needs_new_copies:
            self.close()
        envs = self.envs
        if order.decided_by is DecidedBy.CYCLE:
            envs.before_reset = self._skip_to_place
        try:
            with self._seeded():
                yield envs
        finally:
            envs.before_reset = None

    def play(
        self,
        seeds: Sequence[int],
        play: Callable[[Envs, int], Result],
        cut_in: Callable[[Result], np.ndarray],
        play_one: Callable[[Envs, int, int], Played],
    ) -> Result:
        """`play(envs, step bound)` plays the seeds, and is repeated if it proves unfair.

        `cut_in` says which episodes met the bound. `play_one(envs, seed, step bound)` has the same
        player play one episode.
        """
        while True:
            with self.for_a_player() as envs:
                result = play(envs, self.step_bound)
                is_worn = self._is_worn()
            if is_worn:
                self._needs_new_copies, self._witness = True, None
                continue
            if not (self._may_be_longer and envs.time_limit is None and cut_in(result).any()):
                return result
            with self.for_a_player() as envs:
                longer = play_one(envs, seeds[int(cut_in(result).argmax())], _LONGEST_EPISODE)
            if longer.cut[0] or (length := int(longer.lengths[0])) <= self.step_bound:
                self._may_be_longer = False
                return result
            self._max_steps = min(4 * length, _LONGEST_EPISODE)

    def close(self) -> None:
        """The next player gets new copies. What has been found out is kept."""
        if self._envs is not None:
            envs, self._envs = self._envs, None
            envs.close()

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        with global_generators_seeded(self._seed, self._purpose), torch_generator_kept():
            yield

    def _find_order(self) -> EpisodeOrder:
        envs, steps = self.envs, self.step_bound
        if envs.kind == "compiled":
            return EpisodeOrder()
        if (shown := difference_in(envs.trace, steps)) is None:
            with failures_left_for_later():
                return self._order_among_copies(envs, min(steps, _WITNESS_STEPS))
            return EpisodeOrder()
        size, self._size = envs.size, 1
        self.close()
        if self.envs.size > 1:
            return self._order_of_vector_env(steps)
        self.close()
        order = order_of(self._open_one, shown, steps)
        self._size = size if order.decided_by is DecidedBy.CHANCE else 1
        self._needs_new_copies = order.starts_anew
        return order

    def _open_one(self) -> Envs:
        with self._seeded():
            return self._open_batch(1)

    def _order_among_copies(self, envs: Envs, steps: int) -> EpisodeOrder:
        """The order of an env whose copies each repeat themselves."""
        self._size = envs.size
        shared = [] if envs.env is None else shared_generators(envs.env)
        envs.trace(0, 0, 0)
        after_reset = draws_mark(shared)
        witness = digest_of(envs.trace(0, 0, steps))
        steps_draw_together = draws_mark(shared) != after_reset
        if envs.env is not None:
            states = states_of_generators(envs.env)
            is_same = witness == digest_of(envs.trace(1, 0, steps))
            self._has_fixed_seed = is_same and bool(states & states_of_generators(envs.env))
        if envs.kind == "vector" or envs.size == 1:
            self._witness = witness
            return EpisodeOrder()
        if witness != digest_of(envs.trace(0, 0, steps, row=1)):
            return EpisodeOrder(DecidedBy.COPY)
        self._witness = witness
        if steps_draw_together:  # side by side, one episode's luck would depend on the others
            self._size = 1
            self.close()
        return EpisodeOrder()

    def _order_of_vector_env(self, steps: int) -> EpisodeOrder:
        """A vector env fixes its size and resets its own copies, so none can be led to a place."""
        self._size, self._needs_new_copies, digests = self.envs.size, True, []
        for row in (0, 0, 1):
            digests.append([digest_of(self.envs.trace(n, n, steps, row)) for n in range(8)])
            self.close()
        if digests[0] != digests[1]:
            return EpisodeOrder(DecidedBy.CHANCE, starts_anew=False)
        if digests[0] == digests[2]:
            raise InputError(
                "env: the copies in this vector env ignore their seeds and all go through the same "
                "episodes, so a score would count each of them several times. Name the single env "
                "instead, or give the constructor an argument named num_envs."
            )
        return EpisodeOrder(DecidedBy.PAST)

    def _is_worn(self) -> bool:
        """Whether the copies have changed with use, as by a curriculum of the env's own."""
        if self._witness is not None:
            with failures_left_for_later():
                steps = min(self.step_bound, _WITNESS_STEPS)
                return self._witness != digest_of(self.envs.trace(0, 0, steps))
        return False

    def _skip_to_place(self, seeds: Sequence[int]) -> None:
        envs, order, (seed,) = self.envs, self.order, seeds
        skips = (order.place_of(seed) - self._episodes_started) % order.length
        self._episodes_started += skips + 1
        envs.before_reset = None
        if order.steps_per_lap:  # a player's long episodes then move on further than short ones
            place = (self._episodes_started - 1) * order.steps_per_lap // order.length
            while (left := place - envs.steps_taken) > 0:
                envs.trace(seed, seed, min(left, order.steps_to_skip))
        else:
            for _ in range(skips):
                envs.trace(seed, seed, order.steps_to_skip)
        envs.before_reset = self._skip_to_place
