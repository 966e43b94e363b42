"""`rollyard export --adapter` and `--model`."""

from pathlib import Path
from typing import TYPE_CHECKING

from rollyard.core.errors import InputError
from rollyard.policy.stored_code import remember_code_of
from rollyard.storage.files import written_together

if TYPE_CHECKING:
    from rollyard.policy.language import LanguagePolicy


def require_fitting_options(
    kind: str,
    files: list[Path],
    agent: str | None,
    adapter: Path | None,
    model: Path | None,
    dtype: str | None,
) -> None:
    """`kind` is the policy's, and `files` are those of --onnx and --c."""
    if kind != "language":
        if adapter or model or dtype or not files:
            raise InputError(
                "This is no language model. Export it with --onnx FILE or --c FILE alone."
            )
    elif files or agent or not (adapter or model):
        raise InputError("This is a language model. Export it with --adapter DIR or --model DIR.")
    elif dtype and not model:
        raise InputError("--dtype is for --model. An adapter is written in float32.")
    elif adapter and model and adapter.resolve() == model.resolve():
        raise InputError("--adapter and --model need a folder each, or it would be applied twice.")


def export_language_model(
    policy: "LanguagePolicy", adapter: Path | None, model: Path | None, dtype: str
) -> dict[str, str]:
    """Returns what was written where. A folder appears whole or not at all."""
    folders = {"adapter": adapter, "model": model}
    chosen = {name: each.expanduser().resolve() for name, each in folders.items() if each}
    for name, folder in chosen.items():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"--{name}: {folder} is in the way. Name a new or an empty folder.")
    written = {name: str(folder) for name, folder in chosen.items()}
    for name, folder in chosen.items():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with written_together(folder) as draft:
            if name == "adapter":
                written["base"] = policy.save_adapter(draft)
            else:
                policy.save(draft, dtype)
                remember_code_of(draft)
                written["dtype"] = dtype
    return written
