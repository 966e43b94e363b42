"""Reading a stored score."""

import functools
import pkgutil
from dataclasses import fields
from typing import Any, TypeVar

from pydantic import TypeAdapter

from rollyard.core.scores import Score, ScorePart

# By name, since the tasks belong to a higher layer.
_PARTS = "rollyard.tasks.score_parts:PARTS"

Record = TypeVar("Record")
_adapter = functools.cache(TypeAdapter)


def read_score(stored: dict[str, Any], kind: type[Score] = Score) -> Score:
    scenarios = {name: read_score(each, kind) for name, each in stored.get("scenarios", {}).items()}
    return _read(kind, stored | {"scenarios": scenarios, "part": read_part(stored)})


def read_part(stored: dict[str, Any]) -> ScorePart:
    kinds = (kind for kind in pkgutil.resolve_name(_PARTS) if stored.get(fields(kind)[0].name))
    return _read(next(kinds, ScorePart), stored)


def _read(kind: type[Record], stored: dict[str, Any]) -> Record:
    record: Record = _adapter(kind).validate_python(stored)  # type: ignore[arg-type]
    return record
