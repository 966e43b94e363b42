"""Samplers as Ray actors, which a trial's placement group has room for."""

import contextlib
import copy
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError
from threadpoolctl import threadpool_limits

from rollyard.algorithms.multi_agent.sampler import Sampler
from rollyard.config.schema import Experiment
from rollyard.core.errors import ProcessLostError, RollyardError

_CLOSING_SECONDS = 30


class _Runner:
    def start(self, experiment: Experiment, envs: range, worker: int) -> None:
        """An error in a constructor would reach the trial only as a dead actor."""
        torch.set_num_threads(1)  # it inherits the limits of the trial, which may have more
        threadpool_limits(1)
        self._sampler = Sampler(experiment, envs, worker)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._sampler, method)(*arguments)


class RemoteSamplers:
    """If one is lost, so is the trial, which then goes on exactly from its last checkpoint."""

    def __init__(self, experiment: Experiment) -> None:
        count, total = experiment.resources.env_runners, experiment.num_envs
        self._actors: list[Any] = [ray.remote(num_cpus=1)(_Runner).remote() for _ in range(count)]
        shares = [range(i * total // count, (i + 1) * total // count) for i in range(count)]
        try:
            _results(
                [
                    actor.start.remote(experiment, envs, worker)
                    for worker, (actor, envs) in enumerate(
                        zip(self._actors, shares, strict=True), 1
                    )
                ]
            )
        except BaseException:
            self.close()
            raise

    def on_all(self, method: str, *arguments: Any) -> list[Any]:
        sent = [ray.put(each) for each in arguments]
        return _results([actor.call.remote(method, *sent) for actor in self._actors])

    def on_each(self, method: str, arguments: list[Any]) -> list[Any]:
        each = zip(self._actors, arguments, strict=True)
        return _results([actor.call.remote(method, argument) for actor, argument in each])

    def close(self) -> None:
        actors, self._actors = self._actors, []
        with contextlib.suppress(RayError):
            closing = [actor.call.remote("close") for actor in actors]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        for actor in actors:
            ray.kill(actor)


def _results(pending: list[Any]) -> list[Any]:
    try:
        # Ray's arrays are read-only, which to a kernel is another type.
        return copy.deepcopy(list(ray.get(pending)))
    except RayTaskError as error:
        if isinstance(error.cause, RollyardError):
            raise error.cause from None
        raise
    except RayError as error:
        raise ProcessLostError(
            "An env runner was lost. The env may have crashed or hung, or its node has gone."
        ) from error
