"""The process of a single trial that needs no Ray, which trains and writes the journal itself.

If it dies, the launcher starts it again, and it goes on from its last checkpoint.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

from rollyard.cluster.resources import cores
from rollyard.cluster.variables import driver_variables
from rollyard.config.changes import changed
from rollyard.config.places import cluster_address
from rollyard.config.schema import Experiment
from rollyard.core.errors import ProcessLostError
from rollyard.core.records import TrialReport
from rollyard.core.variables import SPARE_CORE_VARIABLE, expanded
from rollyard.launch import worker
from rollyard.launch.endings import recording_its_end
from rollyard.policy.loading import read_policy
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder
from rollyard.training.recorder import Recorder, failure_report
from rollyard.training.trial import Trial

_RESTARTS_VARIABLE = "ROLLYARD_RESTARTS_LEFT"
_EXIT_SECONDS = 3
_USUAL_THRESHOLD = 700  # Python's own, for collecting garbage


def runs_without_ray(run: RunFolder, experiment: Experiment) -> bool:
    """Ray is kept for sweeps and clusters, to assign GPUs, and for code that calls it."""
    if run.kind != "train" or cluster_address() or experiment.resources.gpus:
        return False
    return not (experiment.spec.needs_ray(experiment) or run.manifest().get("code_imports_ray"))


def variables_for(run: RunFolder, experiment: Experiment, restarts_left: int) -> dict[str, str]:
    variables = driver_variables() | worker.variables_for(run, experiment)
    variables |= expanded(experiment.runtime_env.env_vars)
    variables[_RESTARTS_VARIABLE] = str(restarts_left)
    # Or a call to Ray would start one that asks cloud metadata services where it runs.
    variables["RAY_ENABLE_AUTO_CONNECT"] = "0"
    if cores() > 1:
        variables[SPARE_CORE_VARIABLE] = "1"
    return variables


def main(run_path: str, launcher_gone: threading.Event) -> int:
    run = RunFolder(Path(run_path))
    experiment = run.experiment()
    recorder = Recorder(run, experiment)
    worker.enter()
    with (
        recording_its_end(recorder, launcher_gone),
        contextlib.closing(reports_of(run, experiment, reports_failure=True)) as reports,
    ):
        for report in reports:
            recorder.record(report)
            if gc.get_threshold()[0] > _USUAL_THRESHOLD:  # it was raised for the imports
                gc.freeze()
                gc.set_threshold(_USUAL_THRESHOLD)
            if launcher_gone.is_set():  # the env may have swallowed the interruption
                raise KeyboardInterrupt
    status = 0 if run.end() else 1
    # Python would wait for ever for a thread that the env has left running.
    ending = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    ending.daemon = True
    ending.start()
    return status


def reports_of(
    run: RunFolder, experiment: Experiment, tune_storage: Any = None, reports_failure: bool = False
) -> Generator[TrialReport, None, None]:
    """Run the trial in this process. With `reports_failure`, an error is its last report."""
    processes = {"resources.env_processes": run.manifest()["env_processes"]}
    experiment, trial = changed(experiment, processes, "this run"), None
    attempt = journal.attempts_in(run.events())
    try:
        trial = Trial(experiment, run.checkpoints, attempt=attempt, tune_storage=tune_storage)
        with contextlib.closing(trial):
            if experiment.init_from is not None and not trial.is_restored:
                trial.start_from(read_policy(run.initial_policy_dir))
            while not (report := trial.advance()).is_last:
                yield report
    except (Exception, SystemExit) as error:
        if not reports_failure:
            raise
        if isinstance(error, ProcessLostError) and int(os.environ[_RESTARTS_VARIABLE]):
            return
        report = failure_report(error, experiment, trial)
    yield report
