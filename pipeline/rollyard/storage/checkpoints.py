"""A run's checkpoints. Each is a folder in one zip file, whose checksums show if it is whole."""

import contextlib
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollyard.core import trust
from rollyard.core.errors import StoreError
from rollyard.storage.files import Disk, sync

_BEST = "_best"


@dataclass(frozen=True)
class Checkpoints:
    """A trial calls `put` and `get`, through `disk`. The driver calls the rest, on its own disk."""

    folder: Path
    disk: Disk = field(default_factory=Disk)

    def put(self, folder: Path) -> str:
        """Store a draft, and return the name by which the trial's report refers to it.

        It counts only once the report's metrics are recorded, so it is never ahead of its curve.
        """
        with _as_store_error():
            draft = self.disk.call(_new_draft, self._drafts)
            try:
                with (
                    self.disk.open(draft, "wb") as stream,
                    zipfile.ZipFile(stream, "w", strict_timestamps=False) as archive,
                ):
                    for path in sorted(folder.rglob("*")):
                        archive.write(path, path.relative_to(folder))
                self.disk.call(sync, draft)
            except OSError:
                self.disk.call(Path.unlink, draft, True)  # on a full disk, the space is needed
                raise
        return draft.name

    def get(self, folder: Path) -> list[str]:
        """Fill `folder` from the newest whole checkpoint. Returns the names of damaged ones."""
        with _as_store_error():
            file, damaged = self.disk.call(Checkpoints(self.folder).newest)
            if file is not None:
                with self.disk.open(file, "rb") as stream, zipfile.ZipFile(stream) as archive:
                    archive.extractall(folder)
        return damaged

    @property
    def files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("checkpoint_*.zip"), key=_number_of)

    @property
    def next_number(self) -> int:
        return max(map(_number_of, self.files), default=0) + 1

    def commit(self, draft: str, is_best: bool = False) -> None:
        """Make a draft the newest checkpoint. The one before stays, in case this is damaged."""
        self.folder.mkdir(exist_ok=True)
        trust.remember([trust.digest_of_file(self._drafts / draft)])
        mark = _BEST if is_best else ""
        (self._drafts / draft).replace(self.folder / f"checkpoint_{self.next_number:06}{mark}.zip")
        self.keep(latest=2)

    def add_copy_of(self, checkpoint: Path) -> None:
        draft = _new_draft(self._drafts)
        shutil.copyfile(checkpoint, draft)
        sync(draft)
        self.commit(draft.name)

    def unpack_draft(self, draft: str, folder: Path) -> None:
        with zipfile.ZipFile(self._drafts / draft) as archive:
            archive.extractall(folder)

    def discard_draft(self, draft: str) -> None:
        (self._drafts / draft).unlink()

    def open_for_drafts(self, is_on_cluster: bool) -> None:
        self.discard_all_drafts()
        self._drafts.mkdir(exist_ok=True)
        if is_on_cluster:
            # Ray may run as another user. Others may add a file, but cannot learn a draft's name.
            with contextlib.suppress(PermissionError):  # some shared disks have no modes
                self._drafts.chmod(0o733)

    def discard_all_drafts(self) -> None:
        """A trial that dies may leave one that no report names."""
        shutil.rmtree(self._drafts, ignore_errors=True)

    def keep(self, latest: int) -> None:
        """Delete all but that many of the newest, and the best."""
        files = self.files
        best = [file for file in files if file.stem.endswith(_BEST)][-1:]
        for file in set(files[:-latest]) - set(best):
            file.unlink()

    def newest(self) -> tuple[Path | None, list[str]]:
        """The newest that is whole, and the names of any later ones, which are set aside."""
        damaged: list[str] = []
        for file in reversed(self.files):
            if is_whole(file):
                return file, damaged
            file.replace(self.folder / "torn")
            damaged.append(file.name)
        return None, damaged

    @property
    def _drafts(self) -> Path:
        return self.folder.with_name(".drafts")


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"The run's checkpoints cannot be reached: {error}") from error


def _new_draft(drafts: Path) -> Path:
    drafts.mkdir(exist_ok=True)
    return drafts / f"{secrets.token_hex(8)}.zip"


def is_whole(file: Path) -> bool:
    with file.open("rb") as stream:
        try:
            return zipfile.ZipFile(stream).testzip() is None
        except Exception:  # the exception's type depends on which byte is corrupt
            return False


def _number_of(file: Path) -> int:
    digits = file.stem.removeprefix("checkpoint_").removesuffix(_BEST)
    return int(digits) if digits.isdecimal() else 0
