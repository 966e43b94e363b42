"""Starting a run, and seeing it to its end.

Training and MLflow each get a process of their own. They start side by side, their settings and
their output stay out of the caller's process, and the journal is all that connects them.
"""

import contextlib
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollyard.cluster.resources import cores, local_cpus
from rollyard.cluster.variables import driver_variables
from rollyard.config.places import cluster_address, is_address, is_job
from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError, RunError
from rollyard.core.records import Checked, Plan
from rollyard.core.variables import MLFLOW_NO_TELEMETRY
from rollyard.environment.child_process import ChildProcess
from rollyard.launch import local_trial
from rollyard.launch.debugging import for_debugging, train_here
from rollyard.launch.endings import death_text, full_disk_text, restart_text
from rollyard.policy.loading import StartingPolicy
from rollyard.storage import journal
from rollyard.storage.bucket import Bucket, address_under
from rollyard.storage.dependents import note_dependent
from rollyard.storage.files import is_full_disk
from rollyard.storage.mirror import Mirror
from rollyard.storage.origin import origin
from rollyard.storage.ownership import owned
from rollyard.storage.provenance import Provenance, keep
from rollyard.storage.run_folder import RunFolder
from rollyard.tracking import writer
from rollyard.tracking.addresses import sqlite_file, store_under, tracking_address

_POLL_SECONDS = 0.05
_DRIVER_EXIT_SECONDS = 30
# The wait for a slow MLflow store. The writer itself gives up on a store that is down or hangs.
_WRITER_EXIT_SECONDS = 300
_RESERVED_BYTES = 2**21

# Hears the journal's events, and {"kind": "started", "run_dir", "steps", "past": earlier events}.
Listener = Callable[[journal.Event], None]


class EarlyNotices:
    """Shows the notices that come before the journal can take them, and keeps them for it."""

    def __init__(self, listen: Listener, experiment: Experiment) -> None:
        self._listen, self._secrets = listen, known_secrets(experiment.model_dump())
        self.events: list[journal.Event] = []

    def add(self, text: str, **details: str) -> None:
        self.events += journal.scrubbed([journal.notice(text) | details], self._secrets)
        self._listen(self.events[-1])


def launch(
    experiment: Experiment,
    factory: Any,
    initial: StartingPolicy | None,
    listen: Listener,
    notices: Sequence[str] = (),
    is_debugged: bool = False,
    **facts: Any,
) -> RunFolder:
    """Returns the finished run. `facts` go into its manifest, and give a sweep its `kind`."""
    early = EarlyNotices(listen, experiment)
    for text in notices:
        early.add(text)
    uri, storage = tracking_address(experiment.tracking_uri, experiment.storage), experiment.storage
    if is_address(storage):
        Bucket(storage).require()
    plan = Plan(facts.get("kind", "train"), initial.spaces if initial else [], "init_from:")
    if is_debugged:
        experiment, plan = for_debugging(experiment), replace(plan, is_debugged=True)
    checked, processes = check_before_start(experiment, factory, plan, early)
    experiment = experiment if checked is None else checked.experiment
    run = RunFolder.create(experiment, uri, factory, env_processes=processes, **facts)
    note_dependent(run, experiment.model_dump())
    if checked is not None:
        keep_provenance(run, checked)
    if initial is not None:
        initial.policy.save(run.initial_policy_dir)
    if is_job() and not (is_address(storage) or Path(storage).is_absolute()):
        early.add(f"A job's own folder is temporary, so storage is {run.storage}.")
    mirror = None
    if is_address(storage):
        mirror = Mirror(run, Bucket(address_under(storage, *run.path.parts[-2:])))
    with owned(run.path) as lock, mirrored(mirror, listen):
        Supervisor(run, uri, lock, mirror, listen, is_debugged).run_to_end(early.events)
    return run


def keep_provenance(run: RunFolder, checked: Checked) -> None:
    used, here = checked.provenance or Provenance(), origin()
    used = replace(used, versions=used.versions | here["versions"], git=here["git"])
    keep(run, used, checked.sources)
    run.record(code_imports_ray=checked.imports_ray)


def check_before_start(
    experiment: Experiment, factory: Any, plan: Plan, early: EarlyNotices
) -> tuple[Checked | None, int]:
    """What trying the task has found, and the number of processes for a single run's envs."""
    resources, is_sweep = experiment.resources, plan.kind != "train"
    if not cluster_address():
        local_cpus(resources, is_sweep)
    elif experiment.runtime_env.pip:
        return None, resources.env_processes or 1  # it is checked on a node that has the packages
    has_its_processes = resources.env_runners or resources.env_processes or plan.is_debugged
    if not (is_sweep or cluster_address() or has_its_processes):
        plan = replace(plan, idle_cores=cores())
    checked = experiment.task(factory).check(plan)
    for subject, text in checked.notices.items():
        early.add(text, subject=subject)
    return checked, resources.env_processes or checked.env_processes


def mirrored(mirror: Mirror | None, listen: Listener) -> contextlib.AbstractContextManager[None]:
    if mirror is None:
        return contextlib.nullcontext()
    return mirror.running(lambda text: listen(journal.notice(text)))


def start_process(
    module: str, run: RunFolder, variables: Mapping[str, str], lock: int, replies: bool = False
) -> ChildProcess:
    """Start one of the run's processes. Each holds the run's lock, and prints to the run's log."""
    with run.log_file.open("ab") as log:
        streams = {"stdout": subprocess.PIPE if replies else log, "stderr": log, "pass_fds": [lock]}
        return ChildProcess(module, str(run.path), variables, is_detached=True, **streams)


@dataclass
class Supervisor:
    run: RunFolder
    tracking_uri: str
    lock: int
    mirror: Mirror | None
    listen: Listener
    is_debugged: bool = False
    _driver: ChildProcess | None = None  # Ray's driver, or else the trial's own process

    def run_to_end(self, notices: Sequence[journal.Event], is_resumed: bool = False) -> None:
        run = self.run
        try:
            run.reserve_file.write_bytes(bytes(_RESERVED_BYTES))
            reader = journal.JournalReader(run.journal_file)
            facts = {"run_dir": run.located(run.path), "steps": run.experiment().steps}
            self.listen({"kind": "started", "past": reader.read()} | facts)
            if is_resumed:
                run.append({"kind": "resumed"})
            run.append(*notices)
            end = self._supervise(reader, is_resumed)
        except (OSError, InputError) as error:
            if not run.manifest_file.exists():
                raise RunError(
                    f"{run.path} was renamed, moved or deleted while the run was going, so the run "
                    "has stopped. If the folder still exists, give its new place to `rollyard "
                    "resume`."
                ) from None
            if not is_full_disk(error):
                raise
            end = {"status": journal.FAILED, "error": full_disk_text(run)}
        finally:
            run.reserve_file.unlink(missing_ok=True)
        if end.get("bad_input"):
            raise InputError(end["error"])
        if end["status"] != journal.FINISHED:
            cause = end.get("error", "The run was stopped.")
            raise RunError(f"{cause}\nLog: {run.located(run.log_file)}\n{self._what_is_kept()}")

    def catch_up(self) -> None:
        self.listen(journal.notice("This run has already finished. Bringing MLflow up to date."))
        tracker = self._start_writer()
        try:
            if reason := tracker.wait(None):
                raise RunError(self._behind(reason))
        finally:
            tracker.wait(0)

    def _supervise(self, reader: journal.JournalReader, is_resumed: bool) -> journal.Event:
        run, tracker = self.run, self._start_writer()

        def check() -> None:
            if not (is_resumed or tracker.running or run.mlflow_ids() or run.end()):
                raise InputError(
                    f"tracking_uri: cannot record a run in {scrub(self.tracking_uri)}: "
                    f"{tracker.wait(0)}\nCheck that the store is up and can be written to, or set "
                    "another tracking_uri."
                )
            if self.mirror is not None and self.mirror.is_superseded:
                raise RunError("Another machine has resumed this run, so it is stopped here.")

        try:
            # A store of the user's is checked before training starts; ours is beside the run.
            is_ours = self.tracking_uri == store_under(run.storage)
            while not (is_ours or is_resumed or run.mlflow_ids()):
                check()
                time.sleep(_POLL_SECONDS)
            if self.is_debugged:
                train_here(run, lambda: self._pass_on(reader))
                end = run.end() or {}
            else:
                end = self._follow(reader, check)
            self.listen({"kind": "phase", "text": "saving"})
            if self._driver is not None:
                self._driver.wait(_DRIVER_EXIT_SECONDS)
            if reason := tracker.wait(_WRITER_EXIT_SECONDS):
                self.listen(journal.notice(self._behind(reason)))
        except BaseException as error:
            self._stop(tracker, is_interrupted=not isinstance(error, Exception))
            raise
        finally:  # at once, after a second Ctrl-C
            for child in filter(None, (self._driver, tracker)):
                child.wait(0)
        return end

    def _stop(self, tracker: ChildProcess, is_interrupted: bool) -> None:
        self.listen({"kind": "phase", "text": "stopping"})
        if self._driver is not None:
            self._driver.dismiss()
            self._driver.wait(_DRIVER_EXIT_SECONDS)
        try:
            self._close_journal(journal.KILLED if is_interrupted else journal.FAILED)
        finally:
            tracker.dismiss()
            reason = tracker.wait(_WRITER_EXIT_SECONDS)
        if is_interrupted:
            if reason:
                self.listen(journal.notice(self._behind(reason)))
            self.listen(journal.notice(self._what_is_kept()))

    def _start_writer(self) -> ChildProcess:
        variables = MLFLOW_NO_TELEMETRY | writer.VARIABLES
        variables["MLFLOW_TRACKING_URI"] = self.tracking_uri
        return start_process(writer.__name__, self.run, variables, self.lock, replies=True)

    def _follow(self, reader: journal.JournalReader, check: Callable[[], None]) -> journal.Event:
        run, experiment = self.run, self.run.experiment()
        is_local = local_trial.runs_without_ray(run, experiment)
        limit = restarts_left = experiment.resources.restarts

        def start() -> ChildProcess:
            if not is_local:
                return start_process("rollyard.launch.driver", run, driver_variables(), self.lock)
            variables = local_trial.variables_for(run, experiment, restarts_left)
            return start_process(local_trial.__name__, run, variables, self.lock)

        self._driver = driver = start()
        while True:
            was_running = driver.running
            if (end := self._pass_on(reader)) is not None:
                return end
            if not was_running:
                reason = driver.wait(0)
                if shutil.disk_usage(run.path).free < _RESERVED_BYTES:
                    self._close_journal(journal.FAILED, error=full_disk_text(run))
                elif not is_local:
                    status = journal.KILLED if driver.was_killed else journal.FAILED
                    self._close_journal(status, error=f"Ray's driver died ({reason}).")
                elif restarts_left:
                    restarts_left -= 1
                    run.notify(restart_text("The trial", limit - restarts_left, limit))
                    self._driver = driver = start()
                else:
                    self._close_journal(journal.FAILED, error=death_text(limit))
            check()
            time.sleep(_POLL_SECONDS)

    def _pass_on(self, reader: journal.JournalReader) -> journal.Event | None:
        """Tell the listener of the new events. Returns the end, if that is among them."""
        for event in reader.read():
            if event["kind"] == "end":
                return event
            self.listen(event)
        return None

    def _close_journal(self, status: str, **details: str) -> None:
        self.run.reserve_file.unlink(missing_ok=True)
        if self.run.end() is None:
            self.run.append({"kind": "end", "status": status, **details})

    def _what_is_kept(self) -> str:
        run, kept = self.run, ""
        if run.policy_dir.is_dir():
            kept = f"The best policy so far is in {run.located(run.policy_dir)}\n"
        return f"{kept}To go on from here: {run.resume_command}"

    def _behind(self, reason: str | None) -> str:
        login = ""
        if sqlite_file(self.tracking_uri) is None:
            login = " Give any login that it needs in MLFLOW_TRACKING_URI."
        return (
            f"MLflow does not have all of this run ({reason}). The run's folder is complete."
            f"{login} To catch up once the store is back: {self.run.resume_command}"
        )
