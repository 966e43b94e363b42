"""Sampling from env runners in other processes, any of which may be lost."""

import math
import time
from typing import Any, NamedTuple

import ray

from rollyard.core.errors import ProcessLostError, RollyardError, RunError
from rollyard.nn.network import Snapshot
from rollyard.sampling.env_runner import CollectingRunner, Sampled

# How long to wait for runners to come back, when too few are left to go on with.
_RECOVERY_SECONDS = 300
_TAG = "rollout"

_Answer = tuple[str, Sampled | RollyardError]  # with the id of the process that gave it


class Request(NamedTuple):
    """The arguments of `CollectingRunner.collect`. The weights come with it, so none are stale."""

    snapshot: Snapshot
    steps: int
    env_steps: int


class RemoteRunners:
    """The remote env runners. RLlib restarts a lost runner; until then, batches are smaller."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm, self._group = algorithm, algorithm.env_runner_group
        self._processes: dict[int, str] = {}  # the worker id of each runner that last answered
        self._losses: dict[int, int] = {}
        self._asked: list[int] = []
        self._received: list[tuple[int, _Answer]] = []
        self.pending: Request | None = None  # what the runners are working on
        for failure in self._group.foreach_env_runner(lambda runner: runner.failure):
            if failure is not None:
                algorithm.cleanup()
                raise failure

    def start(self, request: Request) -> None:
        """Have each runner that is alive begin a rollout."""
        self.pending, self._asked = request, self._group.healthy_env_runner_ids()
        self._group.foreach_env_runner_async(_collect, _TAG, kwargs={"request": ray.put(request)})

    def receive(self) -> None:
        """Wait for their answers now, and keep them for `finish`."""
        self._received += self._group.fetch_ready_async_reqs(tags=_TAG, timeout_seconds=None)

    def finish(self) -> list[Sampled]:
        """Wait for those rollouts, however long they take. They stay in the object store."""
        deadline, least = math.inf, max(1, self._algorithm.config.num_learners)
        notices: dict[str, str] = {}
        while True:
            request, answers = self.pending, self._answers()
            notices |= self._count_losses({index: id for index, (id, _) in answers})
            replies: list[Sampled] = [unless_error(reply) for _, (_, reply) in answers]
            if sum(reply.envs for reply in replies) >= least:
                replies[0].report.notices |= notices
                return replies
            deadline = min(deadline, time.monotonic() + _RECOVERY_SECONDS)
            if time.monotonic() > deadline:
                raise ProcessLostError(f"The env runners did not return in {_RECOVERY_SECONDS} s.")
            time.sleep(0.5)
            self._algorithm.restore_env_runners(self._group)
            assert request is not None
            self.start(request)

    def get_state(self) -> dict[str, Any]:
        """A pending rollout is saved as its request and the episodes that it started from."""
        is_pending = self.pending is not None
        collectors = self._group.foreach_env_runner(
            lambda runner: (
                runner.worker_index,
                runner.state_before_rollout if is_pending else runner.collector.get_state(),
            ),
            local_env_runner=False,
        )
        pending = self.pending and (tuple(self.pending.snapshot), *self.pending[1:])
        return {"remote_collectors": dict(collectors), "pending_request": pending}

    def set_state(self, state: dict[str, Any]) -> None:
        if self.pending is not None:
            self._answers()
        collectors = state.get("remote_collectors", {})
        self._group.foreach_env_runner(
            lambda runner: runner.collector.set_state(
                collectors.get(runner.worker_index, {"envs": None})
            ),
            local_env_runner=False,
        )
        if state.get("pending_request") and self._algorithm.config.overlap_sampling:
            snapshot, steps, env_steps = state["pending_request"]
            self.start(Request(Snapshot._make(snapshot), steps, env_steps))

    def _answers(self) -> list[tuple[int, _Answer]]:
        self.receive()
        answers, self._received, self.pending = self._received, [], None
        return sorted(answers, key=lambda answer: answer[0])

    def _count_losses(self, processes: dict[int, str]) -> dict[str, str]:
        """A runner was lost if it did not answer, or did so from a new process."""
        before, self._processes, notices = self._processes, processes, {}
        limit = self._algorithm.config.max_num_env_runner_restarts
        for index in {*self._asked, *before}:
            if index in processes and before.get(index, processes[index]) == processes[index]:
                continue
            losses = self._losses[index] = self._losses.get(index, 0) + 1
            if 0 <= limit < losses:
                raise RunError(
                    f"Env runner {index} was lost, and resources.restarts allows no more than "
                    f"{limit} restarts. The env may have crashed or hung, or its node has gone."
                )
            notices[f"runner {index} lost {losses}"] = (
                f"Env runner {index} was lost and is being replaced (restart {losses} of {limit})."
            )
        return notices


def _collect(runner: CollectingRunner, request: Request) -> _Answer:
    """This runs in the runner's process."""
    process = ray.get_runtime_context().get_worker_id()
    try:
        return process, runner.collect(*request).in_object_store()
    except RollyardError as error:
        return process, error  # if raised, RLlib would restart the runner and fail again


def unless_error(reply: Any) -> Any:
    if isinstance(reply, RollyardError):
        raise reply
    return reply
