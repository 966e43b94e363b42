"""Running a command as a Ray job, through the cluster's dashboard."""

import asyncio
import contextlib
import json
import logging
import os
import queue
import re
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from rollyard.cluster.shipping import INSTALL_TIMEOUT, shipment
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError, RunError
from rollyard.core.variables import variables_set

_ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_POLL_SECONDS, _PATIENCE_SECONDS = 1.0, 60.0
_STOPPED_STATUS = 143
# Otherwise a job that is stopped is killed after 3 s, before MLflow and the storage are up to date.
_JOB_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "90"}
_ASK_FOR_VERSIONS = (
    "import sys, json, importlib.metadata as m; print('versions:', json.dumps("
    "{n: m.version(n) for n in sys.argv[1:] if any(m.distributions(name=n))}))"
)


class Jobs:
    def __init__(self, address: str | None) -> None:
        address = address or next(filter(None, map(os.environ.get, _ADDRESS_VARIABLES)), None)
        if address and not address.startswith(("http://", "https://")):
            # A head's own port, or no port, leads to the dashboard beside it.
            host, _, port = address.rpartition("://")[2].partition(":")
            port = "8265" if port in ("", "6379", "10001") else port
            address = None if host in ("auto", "local") else f"http://{host}:{port}"
        address = (address or _DEFAULT_ADDRESS).rstrip("/")
        self.address = scrub(address)
        logging.getLogger("ray").setLevel(logging.ERROR)
        # Ray's client lets the variable override the argument.
        with self._as_input_errors(), variables_set({_ADDRESS_VARIABLES[0]: address}):
            self._client = JobSubmissionClient(address)

    def installed(self, packages: Iterable[str]) -> dict[str, str]:
        """The versions of those of `packages` that are installed on the head node."""
        with self._as_input_errors():
            entrypoint = shlex.join(["python", "-c", _ASK_FOR_VERSIONS, *packages])
            job = self._client.submit_job(
                entrypoint=entrypoint, submission_id=f"rollyard-check-{secrets.token_hex(6)}"
            )
        status, log = self.follow(job, lambda text: None)
        if status or not (answer := re.search("^versions:(.*)", log, re.MULTILINE)):
            raise RunError(f"The cluster cannot run `python`:\n{log[-1000:]}")
        return dict(json.loads(answer[1]))

    def submit(
        self,
        arguments: Sequence[tuple[str, bool]],
        variables: Mapping[str, str],
        packages: Sequence[str],
        storage: Path,
    ) -> str:
        """Start `rollyard` and return the job's id. Each argument says whether it is secret."""
        words, variables = ["python", "-P", "-m", "rollyard"], _JOB_VARIABLES | dict(variables)
        for index, (argument, is_secret) in enumerate(arguments):
            if is_secret:  # Ray logs the command, and shows it in every list of jobs
                variables[f"ROLLYARD_ARGUMENT_{index}"] = argument
            words.append(f'"$ROLLYARD_ARGUMENT_{index}"' if is_secret else shlex.quote(argument))
        with shipment(storage) as code, self._as_input_errors():
            runtime_env = code | {"env_vars": variables}
            if packages:
                runtime_env |= {"pip": packages, "config": INSTALL_TIMEOUT}
            return str(self._client.submit_job(entrypoint=" ".join(words), runtime_env=runtime_env))

    def follow(self, job: str, show: Callable[[str], Any]) -> tuple[int, str]:
        """Show the job's log as it grows, and return its exit status and the whole log."""
        parts: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        stream = threading.Thread(target=self._stream_log, args=(job, parts), daemon=True)
        stream.start()
        shown, last_answer = 0, time.monotonic()
        while True:
            try:
                info = self._client.get_job_info(job)
                if info.status.is_terminal():
                    log = self._client.get_job_logs(job)
                    break
                last_answer = time.monotonic()
                if not stream.is_alive():  # as behind a proxy that takes no websocket
                    parts.put((0, self._client.get_job_logs(job)))
            except (OSError, RuntimeError) as error:
                if time.monotonic() - last_answer > _PATIENCE_SECONDS:
                    raise RunError(
                        f"Lost touch with {self.address} ({scrub(str(error))[:200]}). The job may "
                        f"still be running.\n{self.how_to_reach(job)}"
                    ) from None
            time.sleep(_POLL_SECONDS)
            while not parts.empty():
                start, text = parts.get()
                show(text[shown - start :])
                shown = max(shown, start + len(text))
        show(log[shown:])
        if info.status == JobStatus.STOPPED:
            return _STOPPED_STATUS, log
        if info.driver_exit_code is None:  # it never started, or its node died
            raise RunError(f"The job failed: {scrub(info.message or '')[-3000:]}")
        code = int(info.driver_exit_code)
        return code if code >= 0 else 128 - code, log

    def _stream_log(self, job: str, parts: "queue.SimpleQueue[tuple[int, str]]") -> None:
        """Queue each part of the log with its offset, until the connection ends."""

        async def stream() -> None:
            start = 0
            async for text in self._client.tail_job_logs(job):
                parts.put((start, text))
                start += len(text)

        with contextlib.suppress(Exception):  # `follow` finds out whether the cluster has gone
            asyncio.run(stream())

    def how_to_reach(self, job: str) -> str:
        where = f"--address {shlex.quote(self.address)} {job}"
        return f"  ray job logs --follow {where}\n  ray job stop {where}"

    @contextlib.contextmanager
    def _as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"The cluster at {self.address} does not accept this machine's token. Put the "
                "head's ~/.ray/auth_token into the same file here, or into RAY_AUTH_TOKEN."
            ) from None
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                scrub(f"Cannot submit to {self.address}: {error}")
                + "\nGive the dashboard's address with --address. `ray dashboard cluster.yaml` "
                "opens a tunnel to it."
            ) from None
