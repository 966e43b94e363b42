"""Running the real command, and watching what it starts."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rollyard.storage.journal import JournalReader, series
from rollyard.storage.run_folder import runs_under

ROOT = Path(__file__).parents[2]
ROLLYARD = str(Path(sys.executable).with_name("rollyard"))
PATIENCE = 300


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def curve(run_dir, name="train/return_mean"):
    return series(JournalReader(Path(run_dir, "journal.jsonl")).read(), name)


def runs_of_sweep(client, parent):
    """Every MLflow run beneath it, by name. No name has two."""
    experiment = client.get_run(parent).info.experiment_id
    runs = client.search_runs([experiment], f"tags.root_run = '{parent}'")
    by_name = {run.data.tags["trial_name"]: run for run in runs}
    assert len(by_name) == len(runs)
    return by_name


def assert_one_curve(client, run_id, run, steps):
    """MLflow has the journal's curve, at just those steps, and no metric repeats a step."""
    for name in client.get_run(run_id).data.metrics:
        history = sorted((at.step, at.value) for at in client.get_metric_history(run_id, name))
        assert len(dict(history)) == len(history), name
        if name == "train/episodes":
            assert history == curve(run.path, name)
    assert [step for step, _ in curve(run.path, "train/episodes")] == list(steps)


def newest_run(folder):
    return wait_for(lambda: runs_under(folder / "runs"), "a run folder")[-1]


class Command:
    """A running `rollyard ...`. It notes every process under it and, if asked, their sockets."""

    def __init__(self, *arguments, cwd, program=(ROLLYARD,), variables=None, sockets=False):
        self._watches_sockets = sockets
        self._out, self._err = (tempfile.TemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        self.process = psutil.Popen(
            [*program, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            # Tests run as a background job would pass on "ignore Ctrl-C".
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.started, self.listening, self.peers, self.bootstrapped = {}, set(), set(), set()

    @property
    def stdout(self):
        return os.pread(self._out.fileno(), 2**20, 0).decode()

    @property
    def stderr(self):
        return os.pread(self._err.fileno(), 2**20, 0).decode()

    def observe(self):
        children = {child.pid: child for child in self.process.children(recursive=True)}
        for child in children.values():
            with contextlib.suppress(psutil.Error):
                command, variables = " ".join(child.cmdline()), child.environ()
                self.started[child] = command, variables
                if Path(variables.get("HOME", ""), "ray_bootstrap_config.yaml").is_file():
                    self.bootstrapped.add(child)
        # One call for all the children, since each call reads the system's whole table of sockets.
        for link in psutil.net_connections() if self._watches_sockets else ():
            if link.pid not in children:
                continue
            if link.raddr:
                self.peers.add(link.raddr)
            elif link.status in (psutil.CONN_LISTEN, psutil.CONN_NONE):
                self.listening.add(link.laddr)

    def finish(self, status=0):
        def has_ended():
            with contextlib.suppress(psutil.NoSuchProcess):
                self.observe()
            with contextlib.suppress(psutil.TimeoutExpired):
                self.process.wait(0.4)
            return self.process.poll() is not None

        try:
            wait_for(has_ended, "the command to end")
        except AssertionError as error:
            error.add_note(f"It printed:\n{self.stdout[-2000:]}\n{self.stderr[-4000:]}")
            raise
        finally:
            if self.process.poll() is None:
                self.process.terminate()
        assert self.process.returncode == status, self.stderr
        return self

    def json(self):
        return json.loads(self.stdout)

    def survivors(self):
        def lives(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            return False

        return [command for process, (command, _) in self.started.items() if lives(process)]
