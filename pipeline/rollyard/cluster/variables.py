"""The environment variables that Ray, Tune and the workers run under."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from rollyard.config.places import cluster_address
from rollyard.config.schema import Resources
from rollyard.core.variables import LOOPBACK_VARIABLE, MLFLOW_NO_TELEMETRY, RAY_NO_TELEMETRY
from rollyard.environment.loading.vector_adapters import THREADS_VARIABLE

_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the journal takes their place
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # only some results hold an evaluation
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",  # short runs trip it
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the current folder
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # a job may have set the same variables
    "RAY_COLOR_PREFIX": "0",
}
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# The thread pools of an env. In a single run they may use the whole machine.
_ENV_THREAD_POOLS = ("NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", THREADS_VARIABLE)
# By default glibc hands a CNN's tensors back to the system after each minibatch, and every page of
# them faults again in the next. 32 MiB is the most that all its versions accept for the first.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
# A language model frees gigabytes after each micro-batch, and huge pages make fewer page faults.
FOR_LANGUAGE_MODELS = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "THP_MEM_ALLOC_ENABLE": "1"}


def worker_variables(resources: Resources, is_sweep: bool) -> dict[str, str]:
    pools = _THREAD_POOLS + _ENV_THREAD_POOLS if is_sweep else _THREAD_POOLS
    threads = dict.fromkeys(pools, str(resources.cpus))
    # An env's relative paths start where the command did.
    return threads | _KEEP_FREED_MEMORY | {"RAY_CHDIR_TO_TRIAL_DIR": "0"}


def driver_variables() -> dict[str, str]:
    variables = RAY_NO_TELEMETRY | MLFLOW_NO_TELEMETRY | _TUNE | dict.fromkeys(_THREAD_POOLS, "1")
    if cluster_address():
        del variables[LOOPBACK_VARIABLE]
        return variables
    # Ray would start some workers and wait for them, but without the run's variables none is used.
    return variables | {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def users_part(entries: Iterable[str]) -> str:
    """The user's part of an import path. Each interpreter finds its own packages by itself."""
    library = Path(sysconfig.get_path("stdlib"))
    zipped = library.with_name(f"python{sys.version_info.major}{sys.version_info.minor}.zip")
    own = [library, zipped, *map(Path, [*site.getsitepackages(), site.getusersitepackages()])]
    return os.pathsep.join(
        entry for entry in entries if not any(map(Path(entry).is_relative_to, own))
    )
