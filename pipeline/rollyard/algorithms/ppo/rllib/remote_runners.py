"""Sampling from env runners in other processes, any of which may be lost."""

import math
import time
from typing import Any

import ray

from rollyard.algorithms.ppo.rllib.env_runner import ArrayEnvRunner
from rollyard.algorithms.ppo.rollout import Rollout
from rollyard.core.errors import ProcessLostError, RollyardError, RunError
from rollyard.environment.report import EnvReport
from rollyard.nn.network import Snapshot

# How long to wait for runners to come back, when too few are left to go on with.
_RECOVERY_SECONDS = 300

Reply = tuple[Rollout, EnvReport]


class RemoteRunners:
    """The remote env runners. RLlib restarts a lost runner; until then, batches are smaller."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm, self._group = algorithm, algorithm.env_runner_group
        self._processes: dict[int, str] = {}  # the worker id of each runner that last answered
        self._losses: dict[int, int] = {}
        for failure in self._group.foreach_env_runner(lambda runner: runner.failure):
            if failure is not None:
                algorithm.cleanup()
                raise failure

    def collect(self, snapshot: Snapshot, steps: int, env_steps: int) -> list[Reply]:
        """One rollout from each runner that is alive, however long it takes."""
        snapshot_ref = ray.put(snapshot)

        def collect(runner: ArrayEnvRunner) -> tuple[int, str, Reply | RollyardError]:
            who = runner.worker_index, ray.get_runtime_context().get_worker_id()
            try:
                return *who, runner.collect(ray.get(snapshot_ref), steps, env_steps)
            except RollyardError as error:
                return *who, error  # if raised, RLlib would restart the runner and fail again

        deadline, least = math.inf, max(1, self._algorithm.config.num_learners)
        notices: dict[str, str] = {}
        while True:
            asked = self._group.healthy_env_runner_ids()
            answers = self._group.foreach_env_runner(collect, local_env_runner=False)
            notices |= self._count_losses(asked, {index: id for index, id, _ in answers})
            replies: list[Reply] = [unless_error(reply) for _, _, reply in answers]
            if sum(rollout.real.shape[1] for rollout, _ in replies) >= least:
                replies[0][1].notices |= notices
                return replies
            deadline = min(deadline, time.monotonic() + _RECOVERY_SECONDS)
            if time.monotonic() > deadline:
                raise ProcessLostError(f"The env runners did not return in {_RECOVERY_SECONDS} s.")
            time.sleep(0.5)
            self._algorithm.restore_env_runners(self._group)

    def get_state(self) -> dict[int, Any]:
        """The episodes in flight, by runner."""
        return dict(
            self._group.foreach_env_runner(
                lambda runner: (runner.worker_index, runner.collector.get_state()),
                local_env_runner=False,
            )
        )

    def set_state(self, states: dict[int, Any]) -> None:
        self._group.foreach_env_runner(
            lambda runner: runner.collector.set_state(
                states.get(runner.worker_index, {"envs": None})
            ),
            local_env_runner=False,
        )

    def _count_losses(self, asked: list[int], processes: dict[int, str]) -> dict[str, str]:
        """A runner was lost if it did not answer, or did so from a new process."""
        before, self._processes, notices = self._processes, processes, {}
        limit = self._algorithm.config.max_num_env_runner_restarts
        for index in {*asked, *before}:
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


def unless_error(reply: Any) -> Any:
    if isinstance(reply, RollyardError):
        raise reply
    return reply
