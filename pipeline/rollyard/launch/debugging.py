"""Running a single trial in the command's own process, where a debugger can reach it."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from rollyard.cluster.variables import driver_variables, worker_variables
from rollyard.config.changes import changed
from rollyard.config.places import cluster_address, start_folder, starting_from
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.scratch import Scratch
from rollyard.core.variables import expanded, variables_set
from rollyard.launch.endings import error_text
from rollyard.launch.local_trial import reports_of
from rollyard.storage.run_folder import RunFolder
from rollyard.training.recorder import Recorder


class _Storage(NamedTuple):
    """All that RLlib uses of Tune's storage. Without it, it leaves folders in the user's home."""

    trial_fs_path: str
    trial_working_directory: str

    def persist_artifacts(self) -> None:
        """There are none."""


def for_debugging(experiment: Experiment) -> Experiment:
    """Nothing probes the env's copies, since that would run them in other processes."""
    resources = experiment.resources
    elsewhere = {
        "RAY_ADDRESS": cluster_address(),
        "resources.env_runners": resources.env_runners,
        "resources.learners": resources.learners,
        "resources.env_processes": (resources.env_processes or 1) > 1,
        "resources.env_copies": resources.env_copies in ("one_per_process", "one_at_a_time"),
    }
    if keys := [key for key, is_set in elsewhere.items() if is_set]:
        raise InputError(
            f"--debug keeps all in this process, and {keys[0]} asks for others. Leave one out."
        )
    if experiment.model is not None:
        return experiment
    return changed(experiment, {"resources.env_copies": resources.env_copies or "any"}, "--debug")


def train_here(run: RunFolder, after_report: Callable[[], object]) -> None:
    """An error is recorded and then raised as it is, so that a debugger can look into it."""
    experiment = run.experiment()
    variables = driver_variables() | worker_variables(experiment.resources, is_sweep=False)
    variables |= expanded(experiment.runtime_env.env_vars)
    with variables_set(variables), starting_from(start_folder()):
        recorder = Recorder(run, experiment)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(threadpool_limits(experiment.resources.cpus))
                storage = None
                if experiment.spec.needs_ray(experiment):
                    from rollyard.cluster.local import local_ray

                    # RLlib would otherwise start a Ray of its own, with telemetry.
                    stack.enter_context(local_ray(1, {}))
                    scratch = str(stack.enter_context(Scratch()))
                    storage = _Storage(scratch, scratch)
                reports = reports_of(run, experiment, storage)
                for report in stack.enter_context(contextlib.closing(reports)):
                    recorder.record(report)
                    after_report()
        except Exception as error:
            recorder.fail(error_text(error, experiment))
            raise
