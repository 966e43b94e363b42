"""Starting a run and seeing it to its end.

Ray and MLflow each get a process of their own. They start side by side, their settings and their
chatter stay out of the caller's process, and the journal is all that connects them.
"""

import time
from collections.abc import Callable
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollyard.cluster.resources import local_cpus
from rollyard.cluster.variables import cluster_address, driver_variables
from rollyard.environment.constructors import Factory
from rollyard.environment.source import EnvSource
from rollyard.errors import InputError, RunError
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import scrub
from rollyard.offline import MLFLOW_OFFLINE
from rollyard.sweep.child import Child
from rollyard.sweep.preflight import check_searched_arguments, preflight
from rollyard.tracking import journal, writer
from rollyard.tracking.addresses import store_under, tracking_address
from rollyard.tracking.run_folder import RunFolder

_POLL_SECONDS = 0.1
_DRIVER_EXIT_SECONDS = 30
_WRITER_EXIT_SECONDS = 300

Listener = Callable[[journal.Event], None]


def launch(
    experiment: Experiment, factory: Factory | EnvSpec | None, listen: Listener, **facts: Any
) -> RunFolder:
    """The folder of the finished run. `facts` go into its manifest, and give a sweep its `kind`.

    Besides the journal's events, `listen` hears {"kind": "started", "run_dir": ...}.
    """
    uri = tracking_address(experiment.tracking_uri, experiment.storage)
    if not cluster_address():
        local_cpus(experiment.resources, is_sweep="kind" in facts)
    source = EnvSource.of(experiment, factory)
    if facts.get("kind") == "tune":
        check_searched_arguments(experiment, source)
    experiment, notices = preflight(experiment, source)
    for subject, text in notices.items():
        listen({"kind": "notice", "subject": subject, "text": text})
    run = RunFolder.create(experiment, uri, factory, **facts)
    listen({"kind": "started", "run_dir": run.path})

    variables = MLFLOW_OFFLINE | writer.VARIABLES | {"MLFLOW_TRACKING_URI": uri}
    tracker = Child("rollyard.tracking.writer", run, variables, replies=True)
    driver = None
    try:
        # A store of the user's is checked before Ray starts; ours is in a folder just written to.
        while uri != store_under(experiment.storage) and not run.mlflow_ids():
            _require_tracker(tracker, run, uri)
            time.sleep(_POLL_SECONDS)
        driver = Child("rollyard.sweep.driver", run, driver_variables())
        end = _follow(run, driver, listen, lambda: _require_tracker(tracker, run, uri))
    except BaseException as error:
        listen({"kind": "phase", "text": "stopping"})
        if driver is not None:
            driver.dismiss()
            driver.wait(_DRIVER_EXIT_SECONDS)
        _close_journal(run, journal.FAILED if isinstance(error, Exception) else journal.KILLED)
        tracker.wait(_WRITER_EXIT_SECONDS)
        if run.policy_dir.is_dir():
            listen({"kind": "notice", "text": _what_is_kept(run)})
        raise
    listen({"kind": "phase", "text": "saving"})
    driver.wait(_DRIVER_EXIT_SECONDS)
    if reason := tracker.wait(_WRITER_EXIT_SECONDS):
        text = f"MLflow does not have all of this run ({reason}). Its folder is complete."
        listen({"kind": "notice", "text": text})
    _require_finished(run, end)
    return run


def _require_tracker(tracker: Child, run: RunFolder, uri: str) -> None:
    if not tracker.running and not run.mlflow_ids():
        raise InputError(
            f"tracking_uri: cannot record a run in {scrub(uri)}: {tracker.wait(0)}\n"
            "Check that the store is up and can be written to, or set another tracking_uri."
        )


def _follow(
    run: RunFolder, driver: Child, listen: Listener, check: Callable[[], None]
) -> journal.Event:
    reader = journal.JournalReader(run.journal_file)
    while True:
        was_running = driver.running
        for event in reader.read():
            if event["kind"] == "end":
                return event
            listen(event)
        if not was_running:
            _close_journal(run, journal.FAILED, error=f"Ray's driver died ({driver.wait(0)}).")
        check()
        time.sleep(_POLL_SECONDS)


def _close_journal(run: RunFolder, status: str, **details: str) -> None:
    if run.end() is None:
        journal.append(run.journal_file, {"kind": "end", "status": status, **details})


def _what_is_kept(run: RunFolder) -> str:
    return f"The best policy so far is in {run.policy_dir}"


def _require_finished(run: RunFolder, end: journal.Event) -> None:
    if end.get("bad_input"):
        raise InputError(end["error"])
    if end["status"] != journal.FINISHED:
        kept = f"\n{_what_is_kept(run)}" if run.policy_dir.is_dir() else ""
        raise RunError(f"{end.get('error', 'The run was stopped.')}\nLog: {run.log_file}{kept}")
