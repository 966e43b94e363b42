"""References to classes and functions that no file defines, such as those of a notebook.

Each is pickled into a temporary file, which a run copies into its own folder.
"""

import functools
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from rollyard.core.scratch import Scratch

_FILE_NAME = re.compile(r"object-[0-9a-f]{12}\.pkl")


def reference_for(pickled: bytes, name: str) -> str:
    file = _folder().path / f"object-{hashlib.sha256(pickled).hexdigest()[:12]}.pkl"
    file.write_bytes(pickled)
    return f"{file}:{re.sub(r'[^A-Za-z0-9_]', '', name) or 'function'}"


def with_objects_in(folder: Path, value: Any) -> Any:
    """Nested settings that name their pickled objects in `folder`. A missing one is copied."""
    if isinstance(value, dict):
        return {with_objects_in(folder, k): with_objects_in(folder, v) for k, v in value.items()}
    if isinstance(value, list):
        return [with_objects_in(folder, item) for item in value]
    if not isinstance(value, str):
        return value
    file, _, name = value.rpartition(":")
    if not _FILE_NAME.fullmatch(Path(file).name):
        return value
    if not (own := folder / Path(file).name).is_file() and Path(file).is_file():
        folder.mkdir(exist_ok=True)
        shutil.copyfile(file, own)
    return f"{own}:{name}"


def without_folders(settings: dict[str, Any]) -> dict[str, Any]:
    """Each run has its own copy of an object, and equal objects have equal file names."""
    text = re.sub(rf'"/[^"]*/(?={_FILE_NAME.pattern})', '"', json.dumps(settings))
    return dict(json.loads(text))


@functools.cache  # which keeps the folder until this process ends
def _folder() -> Scratch:
    return Scratch("rollyard-objects")
