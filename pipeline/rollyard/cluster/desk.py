"""How a worker reaches the run's folder, which its own node need not be able to see."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_NAME = "rollyard-desk"

Result = TypeVar("Result")


class _Desk:
    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return function(*arguments)


@contextlib.contextmanager
def desk_open() -> Iterator[None]:
    """On the driver's node. A Ray of the run's own has only that node, and needs no desk."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"name": _NAME, "num_cpus": 0, "max_restarts": -1, "max_task_retries": 3}
    desk = ray.remote(_Desk).options(scheduling_strategy=here, **options).remote()
    try:
        yield
    finally:
        ray.kill(desk)


def at_driver(function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        desk = ray.get_actor(_NAME)
    except ValueError:
        return function(*arguments)
    result: Result = ray.get(desk.call.remote(function, *arguments))
    return result
