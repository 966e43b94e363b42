"""Playing a batch of episodes side by side.

The model generates for all episodes that are ready, while the envs and the tools of the others
work. It waits a moment for calls that are nearly done, so that it is mostly given the same batches
whatever the clock does.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from rollyard.nn.language.model import LanguageModel
from rollyard.nn.language.prefix_cache import PrefixCache
from rollyard.nn.language.sampling import Completion, Request, keep_up_with_shards, sample_turn
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.tasks.language.agents.calling import (
    CallTimeoutError,
    PendingCall,
    generators_by_episode,
)
from rollyard.tasks.language.agents.episode import (
    BatchSetup,
    Episode,
    EpisodePlayer,
    Rules,
    Start,
    Waiting,
)

MOST_AT_ONCE = 64  # episodes, and so open envs
PATIENCE = 0.5  # idle seconds, after which the model goes on without those that still wait

Generate = Callable[[list[Request]], list[Completion]]


def play(model: LanguageModel, starts: Sequence[Start], rules: Rules) -> list[Episode]:
    cache = PrefixCache(model)
    generate = functools.partial(sample_turn, model, sampling=rules.sampling, cache=cache)
    episodes = play_with(generate, model.tokenizer, starts, rules)
    keep_up_with_shards(model)
    return episodes


def play_with(
    generate: Generate, tokenizer: Tokenizer, starts: Sequence[Start], rules: Rules
) -> list[Episode]:
    setup = BatchSetup(tokenizer, rules)
    with generators_by_episode(_modules_of(setup)), contextlib.closing(_Batch(setup)) as batch:
        while len(batch.players) < len(starts) or batch.running:
            for start in starts[len(batch.players) :][: MOST_AT_ONCE - len(batch.running)]:
                batch.begin(start)
            batch.wait_for_calls()
            ready = sorted(batch.requests)
            completions = generate([batch.requests.pop(index) for index in ready])
            for index, completion in zip(ready, completions, strict=True):
                batch.advance(index, completion)
    return [player.episode for player in batch.players]


class _Batch:
    """By an episode's index, it has the request or the call that the episode waits for."""

    def __init__(self, setup: BatchSetup) -> None:
        self._setup = setup
        self.players: list[EpisodePlayer] = []
        self.running: dict[int, Waiting] = {}
        self.requests: dict[int, Request] = {}
        self._calls: dict[int, PendingCall] = {}
        self._left_behind: set[PendingCall] = set()
        self._closing: list[PendingCall] = []

    def begin(self, start: Start) -> None:
        self.players.append(player := EpisodePlayer(self._setup, start))
        self.running[index := len(self.players) - 1] = player.play()
        self.advance(index)

    def advance(self, index: int, value: Any = None, error: BaseException | None = None) -> None:
        episode = self.running[index]
        try:
            awaited = episode.send(value) if error is None else episode.throw(error)
        except StopIteration:
            del self.running[index]
            self._closing.append(self.players[index].close())
        else:
            waiting: dict[int, Any] = self.requests if isinstance(awaited, Request) else self._calls
            waiting[index] = awaited

    def wait_for_calls(self) -> None:
        """Until some episode is ready for the model, and the patience with the others is over."""
        patience = PATIENCE
        while self._take_results():
            calls, now, busy = set(self._calls.values()), time.monotonic(), time.process_time()
            timeout = min(call.deadline for call in calls) - now
            if self.requests:
                if patience <= 0 or calls <= self._left_behind:
                    self._left_behind = calls
                    return
                timeout = min(timeout, max(patience, 0.01))
            futures.wait([call.future for call in calls], timeout, futures.FIRST_COMPLETED)
            if self.requests:  # the model would gain nothing from time in which the envs compute
                patience -= max(time.monotonic() - now - (time.process_time() - busy), 0)

    def close(self) -> None:
        for index in self._calls:
            self.players[index].caller.give_up()
        self._closing += (self.players[index].close() for index in self.running)
        futures.wait([call.future for call in self._closing], self._setup.rules.timeout)

    def _take_results(self) -> bool:
        """Returns whether any call is still out."""
        for index, call in sorted(self._calls.items()):
            if call.future.done():
                del self._calls[index]
                error = call.future.exception()
                self.advance(index, None if error else call.future.result(), error)
            elif time.monotonic() >= call.deadline:
                del self._calls[index]
                self.players[index].caller.give_up()
                self.advance(index, error=CallTimeoutError())
        return bool(self._calls)


def _modules_of(setup: BatchSetup) -> list[str]:
    """Those of the packages that the env and the tools are in."""
    homes = (getattr(each, "__module__", "") for each in (setup.factory, *setup.functions))
    packages = {home.partition(".")[0] for home in homes}
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]
