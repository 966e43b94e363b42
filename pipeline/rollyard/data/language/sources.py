"""What a `dataset` setting stands for: files, folders that `datasets` saved, or the Hub."""

import contextlib
import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rollyard.config.places import hub_dataset, local_path
from rollyard.core.errors import InputError
from rollyard.core.variables import HUB_NO_TELEMETRY, variables_set

Kind = Literal["json", "csv", "arrow"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("parquet", "pq", "arrow"), "arrow"),
}
# The splits that are taken from a dataset with several, in the order of preference.
FOR_TRAINING, FOR_SCORING = ("train",), ("test", "validation")
_FOR_TESTS = re.compile("test|val|eval|dev")
_SHARD = re.compile(r"(.+)-\d+-of-\d+.*")


@dataclass(frozen=True)
class Part:
    """One file, one folder of `save_to_disk`, or one split on the Hub."""

    name: str
    kind: Kind
    on_hub: tuple[str, str | None, str] | None = None  # the repository, its config, the split

    def __str__(self) -> str:
        return self.name

    @property
    def files(self) -> list[Path]:
        if self.on_hub:
            return []
        path = Path(self.name)
        return sorted(path.glob("*.arrow")) if path.is_dir() else [path]


def parts_of(given: str | Sequence[str], splits: Sequence[str]) -> tuple[list[Part], list[str]]:
    """Also returns the names of the splits and the files that lie there and are not taken."""
    parts, passed_over = list[Part](), list[str]()
    for name in [given] if isinstance(given, str) else given:
        path = local_path(name)
        if on_hub := hub_dataset(name):
            repository, config, split = on_hub
            parts.append(Part(name, "arrow", (repository, config, split or splits[0])))
            continue
        matching = glob.iglob(str(path), recursive=True)  # noqa: PTH207  (it may be absolute)
        matches = [path] if path.exists() else sorted(map(Path, matching))
        if not matches:
            raise InputError(
                f"There is no file {path}. In an experiment file the path starts from that file's "
                "folder; elsewhere from the current folder."
            )
        for match in matches:
            if match.is_file():
                parts.append(_part_for(match))
            elif match == path or "**" not in name:  # that also matches each file in the folder
                own, others = _in_folder(match, splits)
                parts, passed_over = parts + own, passed_over + others
    return list(dict.fromkeys(parts)), passed_over


def opened(part: Part) -> Any:
    """A part of the kind "arrow", whose rows stay on the disk."""
    with _library() as datasets:
        if part.on_hub:
            return _from_hub(datasets, *part.on_hub)
        if Path(part.name).is_dir():
            return datasets.load_from_disk(part.name).with_format(None)
        if part.name.endswith(".arrow"):
            return datasets.Dataset.from_file(part.name)
        reader = datasets.IterableDataset.from_parquet
        return reader(glob.escape(part.name), batch_size=1000)


def row_count(part: Part) -> int:
    """The rows of a part of the kind "arrow"."""
    if part.on_hub or not part.name.lower().endswith((".parquet", ".pq")):
        return len(opened(part))
    from pyarrow import parquet  # slow to import

    return int(parquet.read_metadata(part.name).num_rows)


def _kind_of(file: Path) -> Kind | None:
    return _KINDS.get(re.sub(r"\.(gz|bz2|xz)$", "", file.name.lower()).rpartition(".")[2])


def _part_for(file: Path) -> Part:
    if (kind := _kind_of(file)) is None:
        raise InputError(f"{file} must end in .jsonl, .json, .csv, .tsv or .parquet.")
    return Part(str(file), kind)


def _in_folder(folder: Path, splits: Sequence[str]) -> tuple[list[Part], list[str]]:
    """As on the Hub, the names of its files and folders may say which split they are of."""
    if (folder / "state.json").is_file():
        return [Part(str(folder), "arrow")], []
    saved = sorted(each.parent.name for each in folder.glob("*/state.json"))
    if (folder / "dataset_dict.json").is_file():
        split = _chosen(saved, splits, folder)
        return [Part(str(folder / split), "arrow")], [each for each in saved if each != split]
    if saved:
        raise _holds_several(folder, saved)
    with _library() as datasets:
        try:
            patterns = datasets.data_files.get_data_patterns(str(folder))
            by_split = datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder))
        except FileNotFoundError:
            by_split = {"train": []}
    taken = by_split[_chosen(list(by_split), splits, folder)]
    if not (files := sorted(filter(_kind_of, map(Path, taken)))):
        raise InputError(f"{folder} holds no .jsonl, .json, .csv, .tsv or .parquet file.")
    shards = (_SHARD.fullmatch(str(file.relative_to(folder))) for file in files)
    if len(series := sorted({shard[1] for shard in shards if shard})) > 1:
        raise _holds_several(folder, series)
    others = {file for file in folder.rglob("*") if _kind_of(file)} - set(files)
    names = sorted(str(file.relative_to(folder)) for file in others)
    return list(map(_part_for, files)), [name for name in names if not name.startswith(".")]


def _holds_several(folder: Path, names: list[str]) -> InputError:
    return InputError(
        f"{folder} holds several datasets or splits: {', '.join(names):.300}. Name one, as in "
        f"{folder.name}/{names[0]}*, or list those that you want."
    )


def _chosen(present: Sequence[str], wanted: Sequence[str], folder: Path) -> str:
    """A single split is taken for the score whatever its name, but "test" is never trained on."""
    names = list(map(str, present))
    if len(names) == 1 and (wanted == FOR_SCORING or not _FOR_TESTS.match(names[0])):
        return names[0]
    if (split := next((name for name in wanted if name in names), None)) is None:
        raise InputError(
            f"{folder} has the splits {', '.join(names)}, and no {wanted[0]}. Name the folder or "
            "the files of the one to use."
        )
    return split


def _from_hub(datasets: Any, repository: str, config: str | None, split: str) -> Any:
    try:
        return datasets.load_dataset(repository, config, split=split)
    except Exception as error:  # those of the network, the Hub and each format have no common base
        reason = " ".join(str(error).split())
        raise InputError(
            f"There is no file or folder {repository}, so it was looked for on the Hub: "
            f"{reason:.400} A config and a split are named as OWNER/NAME:CONFIG:SPLIT."
        ) from None


@contextlib.contextmanager
def _library() -> Iterator[Any]:
    with variables_set(HUB_NO_TELEMETRY):
        import datasets  # slow to import

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report each use to a server
        yield datasets
