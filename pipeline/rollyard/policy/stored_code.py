"""The code in a policy's folder, found without running any of it."""

import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollyard.core import trust
from rollyard.policy.loading import DESCRIPTION_FILE

SOURCE_DIR = "source"
MODEL_CODE = "the model's own code"


class StoredCode(NamedTuple):
    what: str  # as an error names it
    files: list[Path]
    digest: str


def code_of_policy(folder: Path) -> list[StoredCode]:
    """That of a team's policies and of options is included. Weights are no part of a digest."""
    codes: list[StoredCode] = []
    for each in _policy_folders(folder, set()):
        try:
            description = json.loads((each / DESCRIPTION_FILE).read_bytes())
        except (OSError, ValueError):  # loading it says that it is damaged
            continue
        try:
            codes += _code_in(each, description)
        except (AttributeError, TypeError, OSError, ValueError):  # it may still load
            what = f"whatever the malformed {each / DESCRIPTION_FILE} names"
            codes.append(StoredCode(what, [], secrets.token_hex(32)))
    return codes


def remember_code_of(folder: Path) -> None:
    """For a policy that this user has just stored."""
    trust.remember(code.digest for code in code_of_policy(folder))


def _policy_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """By the paths that loading takes, through any links."""
    if not (folder / DESCRIPTION_FILE).exists() or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    yield folder
    for each in (folder / "chooser", *folder.glob("policies/*"), *folder.glob("options/*")):
        yield from _policy_folders(each, seen)


def _code_in(folder: Path, description: dict[str, Any]) -> Iterator[StoredCode]:
    def code(what: str, named: Any, root: Path, names: list[str]) -> StoredCode:
        files = [root / name for name in names]
        texts = [trust.digest_of_file(file) if file.is_file() else None for file in files]
        digest = trust.digest_of_values(["policy", named, names, texts])
        return StoredCode(what, [folder / DESCRIPTION_FILE, *files], digest)

    settings = description.get("network", {}).get("settings", {})
    if (custom := settings.get("custom")) is not None:
        named, names = [custom, settings.get("custom_config")], description.get("source_files", [])
        yield code(f"the network {custom}", named, folder / SOURCE_DIR, names)
    elif names := description.get("source_files"):  # they would stand in for installed modules
        yield code(f"{SOURCE_DIR}/{names[0]}", None, folder / SOURCE_DIR, names)
    for index, option in enumerate(description.get("options", [])):
        if "rule" in option:
            root, rule = folder / "options" / str(index) / SOURCE_DIR, option["rule"]
            yield code(f"the rule {rule}", rule, root, option.get("source_files", []))
    if description.get("kind") == "language":
        configs = [json.loads(file.read_bytes()) for file in sorted(folder.glob("*config.json"))]
        classes = [config["auto_map"] for config in configs if "auto_map" in config]
        names = sorted(file.name for file in folder.glob("*.py"))
        if classes or names:
            yield code(MODEL_CODE, classes, folder, names)
