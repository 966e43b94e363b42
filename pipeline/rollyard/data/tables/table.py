"""The files of some logs as one table, and the column that plays each part in each file."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rollyard.config.columns import Columns
from rollyard.core.errors import InputError, did_you_mean
from rollyard.data.columns import ACTION, NEXT_OBS, PROBABILITY, REWARD, loosely
from rollyard.data.reading import MAX_STEPS, sheets_in
from rollyard.data.sheet import Cells, Sheet

_USUAL_NAMES = {
    "reward": REWARD,
    "probability": PROBABILITY,
    "episode": ("episode",),
    "step": ("step",),
}
_EXAMPLE = "columns: {observation: [age, ward], action: dose, reward: outcome}"


class Table:
    """Its rows are those of each sheet in turn."""

    def __init__(self, paths: Sequence[str], settings: Columns) -> None:
        self.sheets, self.notices = list[Sheet](), list[str]()
        for path in paths:
            for file, sheet in sheets_in(path, self._room, self.notices, settings.names):
                self._add(sheet, file)
        if not self.sheets:
            raise InputError(f"{', '.join(paths)} has no rows.")
        self.starts = np.cumsum([0, *(sheet.size for sheet in self.sheets)])
        self.size = int(self.starts[-1])
        # A served log says what its columns are, where the experiment does not.
        declared = next((sheet.declared for sheet in self.sheets if sheet.declared), {})
        keys = "observation", "action", "categorical", "continuous"
        unset = {key: declared[key] for key in keys if key in declared and not dict(settings)[key]}
        self.settings = settings.model_copy(update=unset)

    def name_in(self, sheet: Sheet, part: str) -> str | None:
        """Of the column for a key of `Columns` that takes one name, if the sheet has it."""
        if sheet.declared:
            return sheet.declared.get(part)
        if (name := dict(self.settings)[part]) is not None:
            self.require(sheet, name, f"columns.{part}")
            return str(name)
        observed = set(map(loosely, self.settings.observation)) - {"step"}
        usual = (name for name in _USUAL_NAMES.get(part, ()) if name not in observed)
        name = next((name for name in usual if sheet.find(name) is not None), None)
        if name is None and part == "reward":
            raise self._unnamed(sheet, "reward")
        return name

    def names_for(self, part: str) -> list[str]:
        """Of the columns of the "observation" or the "action"."""
        if names := dict(self.settings)[part]:
            return list(names)
        roots = ("obs",) if part == "observation" else ACTION
        # As in obs, obs_3 and obs.speed, but not action_mask_0 or action_taken_by.
        pattern = re.compile(rf"({'|'.join(roots)})(_\d+)*")
        others = {*map(loosely, NEXT_OBS), *map(loosely, PROBABILITY)}
        sheet = self.sheets[0]
        names = [
            name
            for name in sheet.names
            if pattern.fullmatch(loosely(name.partition(".")[0])) and loosely(name) not in others
        ]
        if not names:
            raise self._unnamed(sheet, part)
        if all("." not in name for name in names):  # the order of an array, whatever the file's
            names.sort(key=lambda name: list(map(int, re.findall(r"\d+", name))))
        return names

    def require(self, sheet: Sheet, name: str, key: str) -> None:
        if sheet.find(name) is None:
            raise InputError(
                f"{sheet.file} has no column {name}, which is needed for {key}."
                f"{did_you_mean(name, sheet.names)} It has {', '.join(sheet.names):.300}."
            )

    def cells(self, name: str, key: str) -> Cells:
        """`key` is the setting that asks for the column."""
        for sheet in self.sheets:
            self.require(sheet, name, key)
        return Cells.joined([sheet.cells(name) for sheet in self.sheets])

    def place(self, row: int) -> str:
        index = int(np.searchsorted(self.starts, row, side="right")) - 1
        sheet = self.sheets[index]
        return f"{sheet.file}, {sheet.place(row - int(self.starts[index]))}"

    def error(self, row: int, text: str) -> InputError:
        return InputError(f"{self.place(row)}: {text}")

    def unused_columns(self) -> list[str]:
        names = [
            name.strip() or "one without a name"
            for sheet in self.sheets
            for index, name in enumerate(sheet.names)
            if index not in sheet.used and (name.strip() or not sheet.is_blank(index))
        ]
        return list(dict.fromkeys(names + [name for each in self.sheets for name in each.lists]))

    def _room(self) -> int:
        return MAX_STEPS - sum(sheet.size for sheet in self.sheets)

    def _add(self, sheet: Sheet | None, file: Path) -> None:
        if sheet is None:
            raise InputError(f"{file} is past the limit of {MAX_STEPS:,} rows. Leave some out.")
        if sheet.size:
            self.sheets.append(sheet)

    @staticmethod
    def _unnamed(sheet: Sheet, part: str) -> InputError:
        return InputError(
            f"{sheet.file} has the columns {', '.join(sheet.names):.300}, and nothing says which "
            f"holds the {part}. Set columns.{part}, as in `{_EXAMPLE}`."
        )
