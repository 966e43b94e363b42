"""A Minari dataset as a sheet, so that it passes the same checks as a file of logs."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import Space

from rollyard.config.places import local_path
from rollyard.core.errors import InputError
from rollyard.data.columns import MASK
from rollyard.data.sheet import Sheet

_PREFIX, _METADATA = "minari:", "metadata.json"


def minari_folder(path: str) -> Path | None:
    """The folder with the data, if `path` is `minari:ID` or leads to a Minari dataset."""
    if path.startswith(_PREFIX):
        name = path.removeprefix(_PREFIX)
        root = os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets"
        if not Path(root, name, "data", _METADATA).is_file():
            raise InputError(f"{name} is not in {root}. Fetch it with `minari download {name}`.")
        return Path(root, name, "data")
    local = local_path(path)
    for folder in (local / "data", local, *([local.parent] if local.suffix == ".hdf5" else [])):
        if (file := folder / _METADATA).is_file() and b'"total_episodes"' in file.read_bytes():
            return folder
    return None


def read_minari(folder: Path, most_rows: int, *env_spaces: Space[Any]) -> Sheet | None:
    """Returns None if it has more than `most_rows` steps."""
    try:
        dataset = _opened(folder, env_spaces)
        if dataset.total_steps > most_rows:
            return None
        tables, unread = [], dict[str, None]()
        for episode in dataset.iterate_episodes():
            columns = dict(_columns_of(episode))
            tables.append(pa.table({name: c for name, c in columns.items() if c is not None}))
            unread |= {name: None for name, column in columns.items() if column is None}
        table = pa.concat_tables(tables, promote_options="permissive")
    except ImportError:
        raise InputError(
            "a Minari dataset needs an extra: pip install 'rollyard[minari]'"
        ) from None
    except Exception as error:  # each of its formats raises its own
        raise InputError(
            f"{folder} cannot be read ({error!r:.300}). Check that it was logged on this env, or "
            "copy it again."
        ) from None
    named = [*zip(table.column_names, table.columns, strict=True), *unread.items()]
    return Sheet(folder, named, range(1, table.num_rows + 1), "step")


def _opened(folder: Path, env_spaces: tuple[Space[Any], ...]) -> Any:
    """Given a folder whose metadata lacks a space, Minari would run the entry point named there."""
    import minari
    from minari.dataset._storages import get_minari_storage  # type: ignore[import-untyped]
    from minari.serialization import deserialize_space  # type: ignore[import-untyped]

    metadata = json.loads((folder / _METADATA).read_bytes())
    keys = "observation_space", "action_space"
    spaces = dict(zip(keys, env_spaces, strict=False))
    spaces |= {key: deserialize_space(metadata[key]) for key in keys if key in metadata}
    storage = get_minari_storage(metadata["data_format"])
    is_jpeg = bool(metadata.get("jpeg_encoding", True))
    return minari.MinariDataset(
        storage(folder, *(spaces[key] for key in keys), jpeg_encoding=is_jpeg)
    )


def _columns_of(episode: Any) -> Iterator[tuple[str, np.ndarray | None]]:
    """An episode has one observation more than it has steps. None is for what is not read."""
    steps = len(episode.rewards)
    yield "episode", np.full(steps, episode.id)
    yield from _flat("obs", episode.observations, slice(steps))
    yield from _flat("next_obs", episode.observations, slice(1, steps + 1))
    yield from _flat("action", episode.actions, slice(steps))
    yield "reward", np.asarray(episode.rewards)
    yield "terminated", np.asarray(episode.terminations)
    yield "truncated", np.asarray(episode.truncations)
    for key, value in (episode.infos or {}).items():
        if (name := f"infos.{key}") in MASK and len(value) == steps + 1:  # with that of the reset
            yield from _flat(name, value, slice(steps))
        else:
            yield name, None


def _flat(name: str, value: Any, rows: slice) -> Iterator[tuple[str, np.ndarray | None]]:
    if isinstance(value, dict | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(f"{name}.{key}", part, rows)
    elif (array := np.asarray(value)[rows]).dtype.kind in "fiub":
        columns = array.reshape(len(array), -1).T
        for index, column in enumerate(columns):
            yield name if len(columns) == 1 else f"{name}_{index}", column
    else:
        yield name, None
