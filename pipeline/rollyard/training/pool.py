"""The one pool of Ray actors, for env runners and for learners."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import ray
import torch
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from threadpoolctl import threadpool_limits

from rollyard.core.errors import ProcessLostError, RollyardError

_CLOSING_SECONDS = 30


class ActorLostError(ProcessLostError):
    """An actor of the pool has died, and not merely a process that its worker had started."""


class _Host:
    """The worker is made on first use, since Ray reports a constructor's error as a dead actor."""

    def __init__(self, make_worker: Callable[[], Any], threads: int) -> None:
        self._make_worker = make_worker
        use_threads(threads)

    @functools.cached_property
    def worker(self) -> Any:
        return self._make_worker()

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)


class Pool:
    """Calls the methods of a worker in each actor.

    An actor has the attribute `worker` and RLlib's method `apply`, so a pool can also use the
    actors that RLlib has placed. `if_lost` is the text of the error when one has died.
    """

    def __init__(self, actors: Sequence[Any], if_lost: str) -> None:
        self.actors, self._if_lost = list(actors), if_lost

    @classmethod
    def start(
        cls,
        workers: Sequence[Callable[[], Any]],
        if_lost: str,
        first_bundle: int,
        cpus: int = 1,
        gpus: float = 0,
        restarts: int = 0,
    ) -> Self:
        """One actor for each of `workers`, in the bundles that the trial has reserved for them."""
        host, group = ray.remote(_Host), ray.util.get_current_placement_group()
        actors = []
        for bundle, make_worker in enumerate(workers, first_bundle):
            place = None if group is None else PlacementGroupSchedulingStrategy(group, bundle)
            options = {"num_cpus": cpus, "num_gpus": gpus, "max_restarts": restarts}
            placed = host.options(scheduling_strategy=place, **options)
            actors.append(placed.remote(make_worker, cpus))
        return cls(actors, if_lost)

    def __len__(self) -> int:
        return len(self.actors)

    def call(self, index: int, method: str, *arguments: Any) -> ray.ObjectRef:
        """Begin a call, whose answer `result` waits for. `method` may be a dotted path."""
        return self.actors[index].apply.remote(_call, method, *arguments)

    def call_once_alive(self, index: int, method: str) -> ray.ObjectRef:
        """A call that waits while Ray restarts the actor."""
        return self.actors[index].apply.options(max_task_retries=-1).remote(_call, method)

    def result(self, call: ray.ObjectRef) -> Any:
        try:
            answer = ray.get(call)
        except RayTaskError:
            raise
        except RayError as error:
            raise ActorLostError(self._if_lost) from error
        if isinstance(answer, RollyardError):
            raise answer
        return copy.deepcopy(answer)  # Ray's arrays are read-only: to a kernel, another type

    def on_all(self, method: str, *arguments: Any) -> list[Any]:
        shared = list(map(ray.put, arguments))
        return self._results([self.call(index, method, *shared) for index in range(len(self))])

    def on_each(self, method: str, own: Sequence[Any], *arguments: Any) -> list[Any]:
        """Each worker gets its item of `own`, and then the `arguments`."""
        shared = list(map(ray.put, arguments))
        return self._results([self.call(i, method, item, *shared) for i, item in enumerate(own)])

    def close(self) -> None:
        """Call each worker's `close`, and end the actors."""
        with contextlib.suppress(RayError):
            closing = [actor.apply.remote(_close) for actor in self.actors]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        self.kill()

    def kill(self) -> None:
        actors, self.actors = self.actors, []
        for actor in actors:
            ray.kill(actor)

    def _results(self, calls: list[ray.ObjectRef]) -> list[Any]:
        """At the first failure it ends every actor, since the others may wait for that one."""
        results, waiting = {}, calls
        try:
            while waiting:
                (ready,), waiting = ray.wait(waiting)
                results[ready] = self.result(ready)
        except (ProcessLostError, RayTaskError):
            self.kill()
            raise
        return [results[call] for call in calls]


def use_threads(threads: int) -> None:
    """An actor inherits the limits of the trial, which may have reserved more cores."""
    torch.set_num_threads(threads)
    threadpool_limits(threads)


def _call(host: Any, method: str, *arguments: Any) -> Any:
    try:
        return operator.attrgetter(method)(host.worker)(*arguments)
    except RollyardError as error:
        return error  # if it were raised, RLlib would restart the actor, which would fail again


def _close(host: _Host) -> None:
    if "worker" in vars(host):
        host.worker.close()
