"""The digests of the code that this user's runs have stored.

They are kept apart from every run, so that no folder can vouch for itself. They are of contents
alone, so they hold for any copy, wherever it lies.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import pwd
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FILE_VARIABLE = "ROLLYARD_TRUST_FILE"
_IN_HOME = ".local/state/rollyard/trusted"

# Those that this process could write nowhere.
_unwritten: set[str] = set()


def digest_of_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest_of_values(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()


def remember(digests: Iterable[str]) -> None:
    """A run does not fail for want of a home: its code is then known only where it was written."""
    if not (new := unknown_among(digests)):
        return
    for file in _files():
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            with os.fdopen(descriptor, "w") as stream:
                with contextlib.suppress(OSError):  # appending is not atomic on a network disk
                    fcntl.flock(stream, fcntl.LOCK_EX)
                # A line that a full disk has cut short must not spoil the next.
                stream.write("".join(f"\n{digest}" for digest in sorted(new)))
            return
    _unwritten.update(new)


def unknown_among(digests: Iterable[str]) -> set[str]:
    unknown = set(digests) - _unwritten
    for file in _files() if unknown else ():
        with contextlib.suppress(OSError):
            if FILE_VARIABLE in os.environ or file.stat().st_uid == os.geteuid():
                unknown.difference_update(file.read_text("ascii", "replace").split())
    return unknown


def _files() -> list[Path]:
    """The account's home comes first, since schedulers and sandboxes give each command a HOME."""
    if named := os.environ.get(FILE_VARIABLE):
        return [Path(named)]
    homes = [os.environ.get("HOME", "")]
    with contextlib.suppress(KeyError):  # a container's user may have no account
        homes.insert(0, pwd.getpwuid(os.geteuid()).pw_dir)
    return [Path(home, _IN_HOME) for home in dict.fromkeys(homes) if Path(home).is_absolute()]
