"""What every task does to try an experiment, before anything slow is started."""

import contextlib
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from rollyard.config.changes import searched
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.core.errors import InputError
from rollyard.core.records import Checked, Plan
from rollyard.environment.recipe import users_code
from rollyard.tasks.used_files import UsedFiles


@contextlib.contextmanager
def checking(
    experiment: Experiment, is_alone_in_process: bool
) -> Iterator[tuple[Checked, UsedFiles]]:
    """Try the user's code inside this. What it opens and imports shows in a process of its own."""
    checked, files = Checked(experiment), UsedFiles(experiment)
    if is_alone_in_process:
        files.watch()
    with users_code(experiment):
        yield checked, files
    checked.imports_ray = is_alone_in_process and "ray" in sys.modules


def with_searched_algorithms(experiment: Experiment, plan: Plan) -> list[Experiment]:
    """The experiment with each algorithm that its search tries."""
    names = search_of(experiment)[0].per_algorithm if plan.kind == "tune" else {}
    return [searched(experiment, {"algorithm": name}, "search") for name in names]


def require_room_for(needs: dict[str, int]) -> None:
    """The sizes are lower bounds, so nothing that could run is refused."""
    if (total := sum(needs.values())) > (limit := memory_limit()):
        keys, largest = max(needs.items(), key=lambda entry: entry[1])
        raise InputError(
            f"{keys}: this takes at least {largest / 2**30:,.1f} GiB of memory, and the run "
            f"{total / 2**30:,.1f} GiB in all, where {limit / 2**30:,.1f} GiB can be had. Make it "
            "smaller, or use a larger machine."
        )


def memory_limit() -> int:
    """The machine's, or a container's or a `ulimit`'s if that is less."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError, ValueError):  # "max" where there is none
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)
