"""The environment variables that Ray, Tune and the workers run under."""

from rollyard.environment.env_pool import THREADS_VARIABLE
from rollyard.experiment.places import cluster_address
from rollyard.experiment.schema import Resources
from rollyard.offline import LOOPBACK_VARIABLE, MLFLOW_OFFLINE, RAY_OFFLINE

_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the journal takes their place
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # only some results hold an evaluation
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",  # short runs trip it
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the current folder
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # a job may have set the same variables
    "RAY_COLOR_PREFIX": "0",
}
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# An env's own, which a single run leaves the whole machine to.
_ENV_THREAD_POOLS = ("NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", THREADS_VARIABLE)
# By default glibc hands a CNN's tensors back to the system after each minibatch, and every page of
# them faults again in the next. 32 MiB is the most that all its versions accept for the first.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}


def worker_variables(resources: Resources, is_sweep: bool) -> dict[str, str]:
    pools = _THREAD_POOLS + _ENV_THREAD_POOLS * is_sweep
    threads = dict.fromkeys(pools, str(resources.cpus))
    # An env's relative paths start where the command did.
    return threads | _KEEP_FREED_MEMORY | {"RAY_CHDIR_TO_TRIAL_DIR": "0"}


def driver_variables() -> dict[str, str]:
    variables = RAY_OFFLINE | MLFLOW_OFFLINE | _TUNE | dict.fromkeys(_THREAD_POOLS, "1")
    if cluster_address():
        del variables[LOOPBACK_VARIABLE]
        return variables
    # Ray would start some workers and wait for them, but without the run's variables none is used.
    return variables | {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
