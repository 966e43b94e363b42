"""Objects in Ray actors, which a trial's placement group has room for."""

import contextlib
import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError
from threadpoolctl import threadpool_limits

from rollyard.core.errors import ProcessLostError, RollyardError

_CLOSING_SECONDS = 30


class _Holder:
    def start(self, make: Callable[..., Any], threads: int, *arguments: Any) -> None:
        """An error in a constructor would reach the trial only as a dead actor."""
        torch.set_num_threads(threads)  # it inherits the limits of the trial, which may have more
        threadpool_limits(threads)
        self._held = make(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return operator.attrgetter(method)(self._held)(*arguments)


class Actors:
    """One `make(*each)` for each of `arguments`.

    If one is lost, so is the trial, which then goes on exactly from its last checkpoint. `if_lost`
    is the error's text.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        if_lost: str,
        cpus: int = 1,
        gpus: float = 0,
    ) -> None:
        holder = ray.remote(num_cpus=cpus, num_gpus=gpus)(_Holder)
        self._actors: list[Any] = [holder.remote() for _ in arguments]
        self._if_lost = if_lost
        try:
            each = zip(self._actors, arguments, strict=True)
            self._results([actor.start.remote(make, cpus, *own) for actor, own in each])
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._actors)

    def on_all(self, method: str, *arguments: Any) -> list[Any]:
        sent = [ray.put(each) for each in arguments]
        return self._results([actor.call.remote(method, *sent) for actor in self._actors])

    def on_each(self, method: str, arguments: Sequence[Any], *shared: Any) -> list[Any]:
        sent, each = list(map(ray.put, shared)), zip(self._actors, arguments, strict=True)
        return self._results([actor.call.remote(method, own, *sent) for actor, own in each])

    def close(self) -> None:
        """Call each one's `close`, and end them."""
        with contextlib.suppress(RayError):
            closing = [actor.call.remote("close") for actor in self._actors]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        self.kill()

    def kill(self) -> None:
        actors, self._actors = self._actors, []
        for actor in actors:
            ray.kill(actor)

    def _results(self, pending: list[Any]) -> list[Any]:
        """It raises at the first failure, since the others may wait for that actor for ever."""
        results, waiting = {}, pending
        try:
            while waiting:
                (ready,), waiting = ray.wait(waiting)
                # Ray's arrays are read-only, which to a kernel is another type.
                results[ready] = copy.deepcopy(ray.get(ready))
        except RayTaskError as error:
            if isinstance(error.cause, RollyardError):
                raise error.cause from None
            raise
        except RayError as error:
            raise ProcessLostError(self._if_lost) from error
        return [results[each] for each in pending]
