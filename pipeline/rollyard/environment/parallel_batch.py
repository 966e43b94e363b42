"""A batch of slow Python envs, shared out among processes. Its steps equal a `PythonBatch`'s."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from multiprocessing import Pipe
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from rollyard.environment import batch_share
from rollyard.environment.batch import EnvBatch, Reading
from rollyard.environment.batch_share import step_buffers
from rollyard.environment.python_batch import PythonBatch, time_limit_of
from rollyard.environment.report import EnvReport
from rollyard.environment.seeds import global_generators_mark
from rollyard.errors import ProcessLostError, RollyardError

Env = gymnasium.Env[Any, Any]

# A quicker env is not what its run spends most time on.
_LEAST_STEP_SECONDS = 30e-6
# Below this much of each step, a process costs more in messages and waking than it saves.
_LEAST_SHARE_SECONDS = 200e-6
# And below this much in all, more in starting.
_LEAST_TOTAL_SECONDS = 2.0
_CLOSING_SECONDS = 10


def worthwhile_processes(step_seconds: float, num_envs: int, env_steps: int) -> int:
    if step_seconds < _LEAST_STEP_SECONDS:
        return 1
    by_step = step_seconds * num_envs / _LEAST_SHARE_SECONDS
    return max(1, int(min(num_envs, by_step, step_seconds * env_steps / _LEAST_TOTAL_SECONDS)))


class ParallelBatch(EnvBatch):
    """This process steps the first share. The policy still acts once for all the envs."""

    kind = "python"

    def __init__(
        self, first: Env, make: Callable[[int], Env], size: int, processes: int, reading: Reading
    ) -> None:
        spaces = first.observation_space, first.action_space
        super().__init__(*spaces, size, time_limit_of(first), reading)
        own, *others = (
            range(*ends) for ends in pairwise(i * size // processes for i in range(processes + 1))
        )
        self._shares: list[_Here | _Elsewhere] = []
        self.env = first
        try:
            self._shares += [_Elsewhere(make, envs, reading) for envs in others]
            self._shares.insert(0, _Here([first, *map(make, own[1:])], own, reading))
            for place, share in enumerate(self._shares[1:], 1):
                try:
                    self._guarded(share.reply)
                except RollyardError:  # it may need something that only this process has
                    share.close()
                    self._shares[place] = _Here([*map(make, share.envs)], share.envs, reading)
                    self.report.note("processes", _NOT_MOVABLE)
        except BaseException:
            self.close()
            raise
        self._buffers = [step_buffers(self, share.envs) for share in self._shares]

    def take_report(self) -> EnvReport:
        report, self.report = self.report, EnvReport()
        for found in self._ask("report", lambda envs: ()):
            report.absorb(found)
        return report

    def close(self) -> None:
        while self._shares:
            self._shares.pop().close()

    def _guarded(self, call: Any, *arguments: Any) -> None:
        """Each share checks its own steps."""
        call(*arguments)

    def _reset(self, seeds: Sequence[int]) -> None:
        mark = global_generators_mark()
        self._gather(self._ask("reset", lambda envs: (list(seeds)[envs], mark)))

    def _step(self, values: np.ndarray, active: np.ndarray) -> None:
        values = np.asarray(values, np.float64)
        self._gather(
            self._ask("step", lambda envs: (values[envs].tobytes(), active[envs].tobytes()))
        )

    def _ask(self, method: str, arguments: Callable[[slice], tuple[Any, ...]]) -> list[Any]:
        for share in self._shares:
            share.request(method, arguments(slice(share.envs.start, share.envs.stop)))
        return [share.reply() for share in self._shares]

    def _gather(self, replies: list[list[bytes]]) -> None:
        for buffers, reply in zip(self._buffers, replies, strict=True):
            for buffer, content in zip(buffers, reply, strict=True):
                buffer[:] = content


_NOT_MOVABLE = "The env could not be made in a second process, so one steps all its copies."


class _Here:
    def __init__(self, made: list[Env], envs: range, reading: Reading) -> None:
        self.envs, self._share = envs, batch_share.Share(PythonBatch(made, reading))
        self.close = self._share.batch.close

    def request(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._request = method, arguments

    def reply(self) -> Any:
        method, arguments = self._request
        return getattr(self._share, method)(*arguments)


class _Elsewhere:
    """A new interpreter: a fork would copy Ray's and torch's locks without their threads."""

    def __init__(self, make: Callable[[int], Env], envs: range, reading: Reading) -> None:
        self.envs = envs
        self._connection, theirs = Pipe()
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", batch_share.__name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        self.request("make", (cloudpickle.dumps(make), envs, reading, global_generators_mark()))

    def request(self, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            self._connection.send((method, arguments))
        except OSError:
            raise self._lost() from None

    def reply(self) -> Any:
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if isinstance(reply, RollyardError):
            raise reply
        return reply

    def close(self) -> None:
        self._connection.close()
        try:
            self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._process.communicate()

    def _lost(self) -> ProcessLostError:
        return ProcessLostError(
            f"The process that steps copies {self.envs[0]} to {self.envs[-1]} of the env died. The "
            "env may have crashed, or the machine may have run out of memory."
        )
