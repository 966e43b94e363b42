"""Tables from a command: the list of runs, and episodes and steps as CSV files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.core.errors import InputError
from rollyard.core.scores import Score
from rollyard.reports.wording import number
from rollyard.storage.files import write_whole
from rollyard.storage.trials import value_text

if TYPE_CHECKING:
    import pandas as pd

_HEADINGS = "run", "kind", "status", "algorithm", "seed", "steps", "return", "tags"


def runs_text(rows: list[dict[str, Any]]) -> str:
    """The table is laid out by hand, since rich takes a second for a thousand rows."""
    if not rows:
        return "There are no runs there."
    lines = [_HEADINGS, *map(_cells_of, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def tags_text(tags: dict[str, str]) -> str:
    return value_text(" ".join(f"{name}={value}" for name, value in tags.items()))


def _cells_of(row: dict[str, Any]) -> tuple[str, ...]:
    steps, mean = row["env_steps"], row["eval_return_mean"]
    return (
        value_text(row["run_dir"].removeprefix(f"{Path.cwd()}{os.sep}")),
        *(
            "" if row[key] is None else str(row[key])
            for key in ("kind", "status", "algorithm", "seed")
        ),
        "" if steps is None else f"{steps:,}",
        "" if mean is None else number(mean),
        tags_text(row["tags"]),
    )


def require_csv(*files: Path | None) -> None:
    given = [file.resolve() for file in files if file is not None]
    if len(set(given)) < len(given):
        raise InputError(f"Both tables would be written to {given[0]}. Give each its own file.")
    for file in given:
        if file.suffix.lower() != ".csv" or not file.parent.is_dir():
            raise InputError(f"{file} must end in .csv, and lie in a folder that exists.")


def write_episodes(score: Score, file: Path) -> None:
    """Those of any scenarios follow the others, with their name in the first column."""
    import pandas as pd

    table = score.table
    if score.scenarios:
        parts = {"": table} | {name: each.table for name, each in score.scenarios.items()}
        table = pd.concat(parts, names=["scenario"]).reset_index("scenario")
    write_csv(table, file)


def write_csv(table: "pd.DataFrame", file: Path) -> None:
    from rollyard.reports.trial_table import as_csv

    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    try:
        write_whole(file, as_csv(rows).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
