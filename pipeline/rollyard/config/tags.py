"""The labels that users put on their runs."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

_NAME = re.compile(r"\w[\w.\-]{0,99}")
# MLflow has one set of tags for a run, and these are MLflow's own or Rollyard's.
_TAKEN = re.compile(
    r"(mlflow|version|code|data|resumed)\..*|run_key|run_dir|root_run|sweep|trial_name|stage|outcome|error"
    r"|warnings|journal_bytes|git_dirty|engine|device|env_kind|env_processes|stopped_by"
)


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("a tag's name has up to 100 letters, digits, dots, dashes and underscores")
    if _TAKEN.fullmatch(name):
        raise ValueError(f"Rollyard or MLflow uses that name itself; try my_{name}")
    return name


def _as_text(value: Any) -> Any:
    """People write `data: 2024` without quotes."""
    return json.dumps(value) if isinstance(value, bool | int | float) else value


TagValue = Annotated[str, Field(max_length=1000), BeforeValidator(_as_text)]
Tags = Annotated[dict[Annotated[str, AfterValidator(checked_name)], TagValue], Field(max_length=50)]
