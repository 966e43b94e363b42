"""What the user's code prints, with its secrets hidden on the way to the terminal."""

import contextlib
import os
import select
import sys
import threading
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from rollyard.config.secrets import scrub

# A line that is not finished is shown after this long, or once it is this large.
_QUIET_SECONDS, _LONGEST_LINE = 0.5, 2**16
_LAST_WORDS_SECONDS = 1.0


class _ScrubbedStream:
    def __init__(self, stream: TextIO, secrets: Collection[str]) -> None:
        self._stream, self._secrets = stream, secrets

    def write(self, text: str) -> int:
        self._stream.write(scrub(text, self._secrets))
        return len(text)

    def close(self) -> None:
        """A logging handler may close the stream that it was made with, which is not its own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def prints_scrubbed(secrets: Collection[str]) -> Iterator[None]:
    """For Python code in this process."""
    out: Any = _ScrubbedStream(sys.stdout, secrets)
    err: Any = _ScrubbedStream(sys.stderr, secrets)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


@contextlib.contextmanager
def scrubbed_pipe(target: int, secrets: Collection[str]) -> Iterator[int]:
    """A descriptor for another process to write to, which leads to the descriptor `target`."""
    reading, writing = os.pipe()
    copier = threading.Thread(target=_copy, args=(reading, os.dup(target), secrets), daemon=True)
    copier.start()
    try:
        yield writing
    finally:
        os.close(writing)
        copier.join(_LAST_WORDS_SECONDS)  # a simulator that was left running keeps the pipe open


def _copy(reading: int, writing: int, secrets: Collection[str]) -> None:
    """By whole lines, so that no secret is cut in two."""
    with open(reading, "rb", buffering=0) as source, open(writing, "wb") as target:
        held, is_open = b"", True
        while is_open:
            is_quiet = not select.select([source], [], [], _QUIET_SECONDS)[0]
            if not is_quiet:
                held += (more := source.read(_LONGEST_LINE))
                is_open = bool(more)
            end = held.rfind(b"\n") + 1
            if is_quiet or not is_open or len(held) - end > _LONGEST_LINE:
                end = len(held)
            lines, held = held[:end], held[end:]
            with contextlib.suppress(OSError):
                target.write(scrub(lines.decode(errors="replace"), secrets).encode())
                target.flush()
