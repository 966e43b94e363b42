"""Whether to share an env's copies out among processes unasked, and among how many."""

import contextlib
import time
from typing import Any

from rollyard.environment.batch_share import GLOBAL_DRAWS
from rollyard.environment.env_process import EnvProcess
from rollyard.environment.source import EnvSource
from rollyard.errors import RollyardError

# A quicker env is not what its run spends most time on.
_LEAST_STEP_SECONDS = 30e-6
# Below this much of each step, a process costs more in messages and waking than it saves.
_LEAST_SHARE_SECONDS = 200e-6
# And below this much in all, more in starting.
_LEAST_TOTAL_SECONDS = 4.0
_TRACE_STEPS, _TRACE_SECONDS, _PATIENCE_SECONDS = 500, 0.25, 120


def worthwhile_processes(step_seconds: float, num_envs: int, env_steps: int) -> int:
    if step_seconds < _LEAST_STEP_SECONDS:
        return 1
    by_step = step_seconds * num_envs / _LEAST_SHARE_SECONDS
    return max(1, int(min(num_envs, by_step, step_seconds * env_steps / _LEAST_TOTAL_SECONDS)))


def steps_alike_anywhere(source: EnvSource, step_seconds: float) -> bool:
    """Whether two copies in one process and one in another do the same, from one seed.

    They do not if they share a generator or a counter, or if each process draws data of its own.
    """

    def make(index: int) -> Any:
        return source.make()

    steps = max(3, min(_TRACE_STEPS, int(_TRACE_SECONDS / step_seconds)))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.ExitStack() as stack, contextlib.suppress(RollyardError):
        processes, traces = [], set()
        for envs in (range(2), range(2, 3)):
            processes.append(process := EnvProcess(make, envs, source.reading))
            stack.callback(process.close, 10)
            process.request("trace", (steps,))
            process.request("report")
        for process in processes:
            process.make(deadline)
            traces.update(process.reply(deadline))
            if GLOBAL_DRAWS in process.reply(deadline).notices:
                return False
        return len(traces) == 1
    return False
