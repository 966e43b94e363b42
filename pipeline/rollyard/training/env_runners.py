"""Sampling in other processes, any of which may be lost."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import ray

from rollyard.config.schema import Resources
from rollyard.core.errors import ProcessLostError, RollyardError, RunError
from rollyard.environment.report import EnvReport
from rollyard.sampling.sampler import Experience, Sampler, SamplerState, share_of
from rollyard.training.pool import ActorLostError, Pool

IF_LOST = "An env runner was lost. The env may have crashed or hung, or its node has gone."
# How long to wait for env runners to come back, when too few are left to go on with.
_RECOVERY_SECONDS = 300
_PENDING = -1  # the key of an unanswered request in a `SamplerState`


class RunnerSettings(NamedTuple):
    # How often each may be replaced, with no limit below 0. With None, the loss of one is that of
    # the trial, which then goes on exactly from its last checkpoint.
    restarts: int | None
    learners: int = 0  # in other processes. Each fetches its rollouts from the object store.
    # Until that env step, the next rollout is sampled while the learner updates.
    overlaps_until: float = 0


class EnvRunner:
    """The worker in each of the pool's actors."""

    def __init__(self, make_sampler: Callable[[], Sampler], settings: RunnerSettings) -> None:
        self.sampler, self._settings = make_sampler(), settings
        self._state_before_rollout: SamplerState = {}

    def process(self) -> str:
        return str(ray.get_runtime_context().get_worker_id())

    def collect(
        self, weights: Any, env_steps: int, prices: Any
    ) -> tuple[str, list[Experience[Any]], EnvReport]:
        if self._settings.overlaps_until:  # a checkpoint may be saved before this rollout is used
            self._state_before_rollout = self.sampler.get_state()
        self.sampler.prices = prices
        batch = self.sampler.collect(weights, env_steps)
        if self._settings.learners:
            batch = [replace(part, steps=ray.put(part.steps)) for part in batch]
        return self.process(), batch, self.sampler.take_report()

    def get_state(self, is_rollout_pending: bool) -> SamplerState:
        return self._state_before_rollout if is_rollout_pending else self.sampler.get_state()

    def close(self) -> None:
        self.sampler.close()


class RemoteSampler(Sampler):
    """A pool of `EnvRunner`s. Ray restarts a lost one, and until then the batches are smaller."""

    def __init__(self, pool: Pool, settings: RunnerSettings) -> None:
        self.pool, self._settings, self._report = pool, settings, EnvReport()
        self._request: tuple[Any, int, Any] | None = None  # the weights, env steps and prices
        self._calls: dict[int, ray.ObjectRef] = {}  # of that request, by the runner's index
        self._returning: dict[int, ray.ObjectRef] = {}  # answered once a lost runner is back
        self._losses = [0] * len(pool)
        self._processes = dict(enumerate(pool.on_all("process")))

    @classmethod
    def start(
        cls,
        make_sampler: Callable[[range, int], Sampler],
        num_envs: int,
        resources: Resources,
        settings: RunnerSettings,
    ) -> Self:
        """`make_sampler` takes a runner's share of the envs, and its worker index."""
        count = resources.env_runners
        samplers = (
            functools.partial(make_sampler, share_of(num_envs, index, count), index + 1)
            for index in range(count)
        )
        workers = [functools.partial(EnvRunner, each, settings) for each in samplers]
        pool = Pool.start(workers, IF_LOST, 1, restarts=0 if settings.restarts is None else -1)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(pool.close)
            sampler = cls(pool, settings)
            on_failure.pop_all()
        return sampler

    def describe(self) -> Any:
        return self.pool.result(self.pool.call(0, "sampler.describe"))

    def describe_each(self) -> list[Any]:
        return self.pool.on_all("sampler.describe")

    def collect(self, weights: Any, env_steps: int) -> list[Experience[Any]]:
        if self._request is None:
            self._begin(weights, env_steps, self.prices)
        batch = self._finish()
        later = env_steps + sum(part.env_steps for part in batch)
        if later < self._settings.overlaps_until:
            # Always the weights from before the update, so that it repeats.
            self._begin(weights, later, self.prices)
        return batch

    def take_report(self) -> EnvReport:
        report, self._report = self._report, EnvReport()
        return report

    def get_state(self) -> SamplerState:
        """A pending rollout is saved as its request and the episodes that it started from."""
        answers = self._answers(self._ask("get_state", self._request is not None))
        states = {worker: state for each in answers.values() for worker, state in each.items()}
        return states | {_PENDING: self._request}

    def set_state(self, state: SamplerState) -> None:
        self._request, self._calls = None, {}
        self._answers(self._ask("sampler.set_state", state))
        if state.get(_PENDING) and self._settings.overlaps_until:
            self._begin(*state[_PENDING])

    def close(self) -> None:
        self.pool.close()

    def _begin(self, weights: Any, env_steps: int, prices: Any = None) -> None:
        self._request = weights, env_steps, prices
        self._calls = self._ask("collect", *self._request)

    def _finish(self) -> list[Experience[Any]]:
        """Wait for the rollouts however long they take, and ask again if too few have come."""
        assert self._request is not None
        request, deadline = self._request, math.inf
        while True:
            calls, self._request, self._calls, batch = self._calls, None, {}, []
            for index, (process, parts, report) in self._answers(calls).items():
                if self._processes.setdefault(index, process) != process:  # it died while idle
                    self._processes[index] = process
                    self._count_loss(index)
                self._report.absorb(report)
                batch += parts
            if sum(len(part.envs) for part in batch) >= max(self._settings.learners, 1):
                return batch
            deadline = min(deadline, time.monotonic() + _RECOVERY_SECONDS)
            if time.monotonic() > deadline:
                raise ProcessLostError(f"The env runners did not return in {_RECOVERY_SECONDS} s.")
            time.sleep(0.5)
            self._begin(*request)

    def _ask(self, method: str, *arguments: Any) -> dict[int, ray.ObjectRef]:
        """Begin a call of each runner that is alive."""
        for index, call in list(self._returning.items()):
            if ray.wait([call], timeout=0)[0]:
                del self._returning[index]
                try:
                    self.pool.result(call)
                except RollyardError:  # its env may not open until the lost copy is released
                    self._replace(index)
        shared = [ray.put(arguments[0]), *arguments[1:]]
        alive = (index for index in range(len(self.pool)) if index not in self._returning)
        return {index: self.pool.call(index, method, *shared) for index in alive}

    def _answers(self, calls: dict[int, ray.ObjectRef]) -> dict[int, Any]:
        answers = {}
        for index, call in calls.items():
            try:
                answers[index] = self.pool.result(call)
            except ActorLostError:
                if self._settings.restarts is None:
                    raise
                if index not in self._returning:
                    self._replace(index)
        return answers

    def _replace(self, index: int) -> None:
        self._count_loss(index)
        self._processes.pop(index, None)
        self._returning[index] = self.pool.call_once_alive(index, "process")

    def _count_loss(self, index: int) -> None:
        self._losses[index] += 1
        name, losses, limit = (
            f"Env runner {index + 1}",
            self._losses[index],
            self._settings.restarts,
        )
        if 0 <= (limit or 0) < losses:
            raise RunError(
                f"{name} was lost, and resources.restarts allows no more than {limit} restarts. "
                "The env may have crashed or hung, or its node has gone."
            )
        text = f"{name} was lost and is being replaced (restart {losses} of {limit})."
        self._report.note(f"runner {index + 1} lost {losses}", text)
