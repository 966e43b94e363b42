"""A run's checkpoints. Each is one zip file, whose checksums show whether it is whole."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

from rollyard.tracking.files import write_whole

_BEST = "_best"


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    @property
    def files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("checkpoint_*.zip"), key=_number_of)

    @property
    def next_number(self) -> int:
        return max(map(_number_of, self.files), default=0) + 1

    def add(self, content: bytes, is_best: bool = False) -> None:
        """The one before stays too, in case this one is found torn."""
        self.folder.mkdir(parents=True, exist_ok=True)
        name = f"checkpoint_{self.next_number:06}{_BEST * is_best}.zip"
        write_whole(self.folder / name, content, is_synced=True)
        self.keep(latest=2)

    def keep(self, latest: int) -> None:
        """That many, and the best."""
        files = self.files
        best = [file for file in files if file.stem.endswith(_BEST)][-1:]
        for file in set(files[:-latest]) - set(best):
            file.unlink()

    def newest(self) -> tuple[bytes | None, list[str]]:
        """The newest that is whole, and the names of the later ones, which are set aside."""
        torn: list[str] = []
        for file in reversed(self.files):
            if _is_whole(content := file.read_bytes()):
                return content, torn
            file.replace(self.folder / "torn")
            torn.append(file.name)
        return None, torn


def packed(folder: Path) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))
    return stream.getvalue()


def unpack(content: bytes, folder: Path) -> None:
    zipfile.ZipFile(io.BytesIO(content)).extractall(folder)


def _is_whole(content: bytes) -> bool:
    try:
        return zipfile.ZipFile(io.BytesIO(content)).testzip() is None
    except Exception:  # which one depends on the byte that is wrong
        return False


def _number_of(file: Path) -> int:
    digits = file.stem.removeprefix("checkpoint_").removesuffix(_BEST)
    return int(digits) if digits.isdecimal() else 0
