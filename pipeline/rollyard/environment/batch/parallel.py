"""A batch of slow Python envs, shared out among processes. Its steps equal a `PythonBatch`'s."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from rollyard.core.errors import RollyardError
from rollyard.environment.batch.base import EnvBatch, Reading
from rollyard.environment.batch.processes import BatchShare, EnvProcess, StepBuffers
from rollyard.environment.batch.python import PythonBatch, time_limit_of
from rollyard.environment.batch.saving import STARTS_ANEW
from rollyard.environment.loading.watchdog import calls_the_env
from rollyard.environment.report import EnvReport
from rollyard.environment.spaces.structure import rebuild
from rollyard.seeds import global_generators_mark

Env = gymnasium.Env[Any, Any]

_NOT_MOVABLE = "The env could not be made in a second process, so one steps all its copies."


class ParallelBatch(EnvBatch):
    """This process steps the first share. The policy still acts once for all the envs."""

    kind = "python"
    _is_saved = False

    def __init__(
        self, first: Env, make: Callable[[int], Env], size: int, processes: int, reading: Reading
    ) -> None:
        spaces = first.observation_space, first.action_space
        super().__init__(*spaces, size, time_limit_of(first), reading)
        own, *others = (
            range(*ends) for ends in pairwise(i * size // processes for i in range(processes + 1))
        )
        self._shares: list[_LocalShare | EnvProcess] = []
        self.env = first
        try:
            elsewhere = [EnvProcess(make, envs, reading) for envs in others]
            self._shares += elsewhere
            self._shares.insert(0, _LocalShare([first, *map(make, own[1:])], own, reading))
            for place, share in enumerate(elsewhere, 1):
                try:
                    share.make()
                except RollyardError:  # it may need something that only this process has
                    share.close()
                    self._shares[place] = _LocalShare([*map(make, share.envs)], share.envs, reading)
                    self.report.note("processes", _NOT_MOVABLE)
        except BaseException:
            self.close()
            raise
        self.processes += sum(isinstance(share, EnvProcess) for share in self._shares)
        self._buffers = [StepBuffers(self, share.envs) for share in self._shares]

    def take_report(self) -> EnvReport:
        report, self.report = self.report, EnvReport()
        for share_report in self._ask("take_report"):
            report.absorb(share_report)
        return report

    def step_infos(self, keys: Sequence[str] | None) -> list[dict[str, Any]]:
        return [info for share in self._ask("step_infos", lambda envs: (keys,)) for info in share]

    def reset_infos(self) -> list[dict[str, Any]]:
        return [info for share in self._ask("reset_infos") for info in share]

    def whole_infos(self) -> list[dict[str, Any]]:
        return [info for share in self._ask("whole_infos") for info in share]

    def save_in_shares(self, new_batch: Callable[[], EnvBatch], settings: str) -> None:
        """Give each share a `BatchSaver`, whose arguments these are."""
        self._ask("keep_state", lambda envs: (cloudpickle.dumps(new_batch), settings))
        self._is_saved = True

    def get_state(self) -> dict[str, Any] | None:
        if not self._is_saved:
            return None
        return {"shares": self._ask("get_state")}

    def set_state(self, state: dict[str, Any]) -> bool:
        if not self._is_saved:
            return False
        if len(shares := state.get("shares", ())) != len(self._shares):
            self.report.note("env state", STARTS_ANEW.format("their processes have changed"))
            return False
        by_first_env = {
            share.envs.start: each for share, each in zip(self._shares, shares, strict=True)
        }
        replies = self._ask("set_state", lambda envs: (by_first_env[envs.start],))
        if None in replies:
            return False
        self._gather(replies)
        self._find_mask_source()
        return True

    def close(self) -> None:
        for share in self._shares:
            share.request("close", ())  # so that they wind down side by side
        while self._shares:
            self._shares.pop().close()

    @calls_the_env
    def _guarded(self, call: Any, *arguments: Any) -> None:
        """Each share checks its own steps."""
        call(*arguments)

    def _reset(self, seeds: Sequence[int]) -> None:
        mark = global_generators_mark()
        self._gather(self._ask("reset", lambda envs: (list(seeds)[envs], mark)))
        self._find_mask_source()

    def _find_mask_source(self) -> None:
        self.mask_source = next(filter(None, self._ask("mask_source")), None)

    def _step(self, values: np.ndarray, active: np.ndarray) -> None:
        values = np.asarray(values, np.float64)
        self._gather(
            self._ask("step", lambda envs: (values[envs].tobytes(), active[envs].tobytes()))
        )

    def _ask(
        self, method: str, arguments: Callable[[slice], tuple[Any, ...]] = lambda envs: ()
    ) -> list[Any]:
        """Call a method of every share. `arguments` makes those for one share's envs."""
        for share in self._shares:
            share.request(method, arguments(slice(share.envs.start, share.envs.stop)))
        return [share.reply() for share in self._shares]

    def _gather(self, replies: list[list[bytes]]) -> None:
        for buffers, reply in zip(self._buffers, replies, strict=True):
            buffers.write(reply)


class IsolatedBatch(ParallelBatch):
    """Each copy has a process to itself, and none is in this one."""

    def __init__(self, make: Callable[[int], Env], size: int, reading: Reading) -> None:
        processes: list[EnvProcess] = []
        try:
            for index in range(size):
                # There may be many more of them than cores, so none spins while it waits.
                processes.append(EnvProcess(make, range(index, index + 1), reading, False))
            for process in processes:
                process.make()
            processes[0].request("describe")
            observation_space, action_space, time_limit = processes[0].reply()
        except BaseException:
            for process in processes:
                process.close()
            raise
        spaces = rebuild(observation_space), rebuild(action_space)
        EnvBatch.__init__(self, *spaces, size, time_limit, reading)
        self._shares, self.processes = [*processes], size
        self._buffers = [StepBuffers(self, share.envs) for share in processes]


class _LocalShare:
    def __init__(self, made: list[Env], envs: range, reading: Reading) -> None:
        self.envs, self._share = envs, BatchShare(PythonBatch(made, reading))
        self.close = self._share.batch.close

    def request(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._request = method, arguments

    def reply(self) -> Any:
        method, arguments = self._request
        return getattr(self._share, method)(*arguments)
