"""A folder of logs as one dataset of arrays, checked against the env's spaces."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rollyard.config.places import SERVED_SUFFIX, TABLE_SUFFIXES, is_address, local_path
from rollyard.core.errors import InputError, errors_about
from rollyard.data.dataset import OfflineDataset
from rollyard.data.formats import read_sheet
from rollyard.data.minari_datasets import minari_folder, read_minari
from rollyard.data.served import read_served
from rollyard.data.sheet import Sheet
from rollyard.data.steps import steps_in
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder

# Every trial holds the dataset in memory.
MAX_STEPS, MAX_FEATURES = 10**7, 2**28


def most_steps(encoder: ObservationEncoder) -> int:
    return min(MAX_STEPS, MAX_FEATURES // (encoder.num_features or 1))


def read_dataset(
    path: str, encoder: ObservationEncoder, decoder: ActionDecoder, has_rewards: bool = True
) -> OfflineDataset:
    return read_dataset_with_notices(path, encoder, decoder, has_rewards)[0]


def read_dataset_with_notices(
    path: str, encoder: ObservationEncoder, decoder: ActionDecoder, has_rewards: bool = True
) -> tuple[OfflineDataset, list[str]]:
    """Without `has_rewards` they are all zero, and their column is not read."""
    parts, unused, notices = list[OfflineDataset](), list[str](), list[str]()
    spaces = encoder.space, decoder.space

    def room() -> int:
        return most_steps(encoder) - sum(len(part.rewards) for part in parts)

    with errors_about("dataset"):
        for file, sheet in sheets_in(path, room, notices, spaces=spaces):
            if sheet is None:
                raise InputError(
                    f"{path} is past the limit of {most_steps(encoder):,} steps for this env. "
                    "Leave some episodes out."
                )
            if sheet.size:
                part, left_over = steps_in(sheet, encoder, decoder, has_rewards)
                if parts and part.masks.shape[1] != parts[0].masks.shape[1]:
                    raise InputError(
                        f"of {file} and the files before it, only some have action masks. Give "
                        "them to all, or to none."
                    )
                parts.append(part)
                unused += left_over
            notices += sheet.notices
        if not any(len(part.rewards) for part in parts):
            raise InputError(f"{path} has no rows. Fill it, as with `rollyard record`.")
    if unused:
        notices.append(f"dataset: these columns are not used: {', '.join(dict.fromkeys(unused))}.")
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return OfflineDataset(*map(np.concatenate, columns)), notices


def sheets_in(
    path: str,
    room: Callable[[], int],
    notices: list[str],
    names: Sequence[str] | None = None,
    spaces: Sequence[Space[Any]] = (),
) -> Iterator[tuple[Path, Sheet | None]]:
    """Each with its file, or None for one with more rows than there is `room` for by then.

    It adds to `notices` what it has not read.
    """
    if minari := minari_folder(path):
        yield minari, read_minari(minari, room(), *spaces)
        return
    files, other_files = files_of(path)
    served = [file for file in files if file.name.endswith(SERVED_SUFFIX)]
    for file in files:
        if file not in served:
            yield file, read_sheet(file, room(), names)
    if served:
        yield served[0].parent, read_served(served, room())
    if unread := ", ".join(file.name for file in other_files):
        notices.append(f"dataset: only Parquet and CSV are read, so not {unread:.200}.")


def check_masks(dataset: OfflineDataset, env_has_masks: bool, action_masks: bool) -> list[str]:
    """A policy that learned under masks must act under them. `action_masks` is the setting."""
    if env_has_masks or dataset.masks.all():
        return []
    if action_masks:
        raise InputError(
            "dataset: it has action masks and this env gives none, so the policy could take "
            "actions that the logs forbid. Have the env give them, or set action_masks=false."
        )
    return ["dataset: its action masks are not used, since action_masks is false."]


def files_of(path: str) -> tuple[list[Path], list[Path]]:
    """The files that are read, and those that are not. Hidden and marker files are in neither."""
    if is_address(path):
        raise InputError(f"{path} is an address. Copy it to a folder, and name that.")
    if (minari := minari_folder(path)) is not None:
        return sorted(filter(Path.is_file, minari.rglob("*"))), []
    if (root := local_path(path)).is_file():
        return [root], []
    if not root.is_dir():
        raise InputError(f"{root} does not exist. Name a folder of Parquet or CSV files, or one.")
    files = [
        file
        for file in sorted(root.rglob("*"))
        if file.is_file()
        and not any(part.startswith((".", "_", "~$")) for part in file.relative_to(root).parts)
    ]
    if not (read := [file for file in files if _is_read(file)]):
        raise InputError(f"{root} has no .parquet or .csv file. `rollyard record` writes one.")
    return read, [file for file in files if not _is_read(file)]


def _is_read(file: Path) -> bool:
    return file.name.lower().endswith((*TABLE_SUFFIXES, SERVED_SUFFIX))
