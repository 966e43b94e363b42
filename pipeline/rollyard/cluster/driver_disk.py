"""How a worker reaches the run's folder, which its own node need not be able to see."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollyard.storage.files import Disk, Result

_NAME = "rollyard-driver-disk"
_PART_BYTES = 2**23


@contextlib.contextmanager
def serving_disk() -> Iterator[None]:
    """Run an actor on the driver's node that reads and writes files for the workers."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"name": _NAME, "num_cpus": 0, "max_restarts": -1, "max_task_retries": 3}
    actor = ray.remote(Disk).options(scheduling_strategy=here, **options).remote()
    try:
        yield
    finally:
        ray.kill(actor)


def driver_disk() -> Disk:
    """The driver's disk through `serving_disk`'s actor, or the local disk on a run's own Ray."""
    try:
        return _RemoteDisk(ray.get_actor(_NAME))
    except ValueError:
        return Disk()


class _RemoteDisk(Disk):
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            result: Result = ray.get(self._actor.call.remote(function, *arguments))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        return result

    def open(self, file: Path, mode: Literal["rb", "wb"]) -> IO[bytes]:
        if mode == "rb":
            return io.BufferedReader(_RemoteFile(self, file), _PART_BYTES)
        self.call(Path.write_bytes, file, b"")
        return io.BufferedWriter(_RemoteFile(self, file), _PART_BYTES)


class _RemoteFile(io.RawIOBase):
    """A file on the driver's disk. Each call gives its offset, so Ray may safely repeat it."""

    def __init__(self, disk: Disk, file: Path) -> None:
        self._disk, self._file, self._position = disk, file, 0

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._disk.call(os.path.getsize, self._file)
        elif whence == os.SEEK_CUR:
            offset += self._position
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        part = self._disk.call(_read_at, self._file, self._position, len(buffer))
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def write(self, content: Any) -> int:
        self._position += self._disk.call(_write_at, self._file, self._position, bytes(content))
        return len(content)


def _read_at(file: Path, position: int, size: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(position)
        return stream.read(size)


def _write_at(file: Path, position: int, content: bytes) -> int:
    with file.open("r+b") as stream:
        stream.seek(position)
        return stream.write(content)
