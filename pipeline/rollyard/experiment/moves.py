"""Finding a stored run's files again, after its project has been moved, renamed or copied."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollyard.experiment.places import is_address, split_file_reference

_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Moves:
    """Each pair is a folder as it was, and where it is now."""

    pairs: tuple[tuple[Path, Path], ...] = ()

    @classmethod
    def of_storage(cls, stored: Any, now: Path) -> "Moves":
        """The names that both paths end in have moved along, and so has all that lay beside."""
        old, new = Path(str(stored)), now
        if is_address(stored) or not old.is_absolute() or old.resolve() == new:
            return cls()
        while old.name and old.name == new.name:
            old, new = old.parent, new.parent
        return cls(((Path(stored), now), (old, new)))

    def path(self, path: Path) -> Path:
        """A file that was left behind is still looked for where it was."""
        for old, new in self.pairs:
            if path.is_relative_to(old) and os.path.exists(new / path.relative_to(old)):  # noqa: PTH110
                return new / path.relative_to(old)
        return path

    def settings(self, value: Any) -> Any:
        """Nested settings with every absolute path in them followed."""
        if isinstance(value, dict):
            return {self.settings(key): self.settings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.settings(item) for item in value]
        if isinstance(value, str) and value.startswith(_SQLITE):
            return _SQLITE + self.settings(value.removeprefix(_SQLITE))
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        file, _ = split_file_reference(value) or (Path(value), "")
        return value.replace(str(file), str(self.path(file)), 1)


def storage_around(run_path: Path) -> Path:
    """A run lies at STORAGE/NAME/ID, and a sweep's trial under that at trials/NAME."""
    path = run_path.resolve()
    if path.parent.name == "trials" and (path.parent.parent / "run.json").is_file():
        path = path.parent.parent
    return path.parent.parent
