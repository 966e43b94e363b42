"""What the commands share: their arguments, and how they answer."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollyard.core.errors import InputError

if TYPE_CHECKING:
    from rollyard.config.layers import Layer

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
ExperimentName = Annotated[
    str, typer.Argument(help="A YAML file, or an env: CartPole-v1, file.py:Name, module:Name.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as steps=2e5 or params.lr=1e-3."),
]
ScoredOverrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as env_config.wind=3.")
]
Seeds = Annotated[
    int | None, typer.Option(metavar="N", help="Train on this many seeds, side by side.")
]
Sample = Annotated[
    bool | None,
    typer.Option(
        "--sample/--greedy",
        help="Sample each action, or take the most likely. [default: the run's]",
    ),
]
Trust = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run stored code that no run of yours has stored."),
]
RunName = Annotated[
    str, typer.Argument(help="A run's folder, a policy folder, or a runs:/ or models:/ address.")
]


def layer_to_train(overrides: list[str] | None, trust: bool) -> "Layer":
    """For a command that trains, the flag is the setting of its name."""
    from rollyard.config.layers import command_line_layer

    return command_line_layer([*(overrides or []), *(["trust_remote_code=true"] if trust else [])])


def as_keywords(overrides: "Layer") -> dict[str, Any]:
    """A key that is also an option of the command would be taken for that."""
    options = {"episodes", "video", "output", "report", "run", "trust_remote_code"}
    if keys := overrides.values.keys() & options:
        raise InputError(f"{min(keys)} is not a setting. For the options, see --help.")
    return overrides.values


def answer(text: str, as_json: dict[str, Any] | None) -> None:
    print(text, file=sys.stdout if as_json is None else sys.stderr)
    if as_json is not None:
        print(json.dumps(as_json, default=os.fspath))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Envs print, from C as well as from Python; standard output is kept for the answer."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
