"""The public interface of the Rollyard on the path, as plain values.

python -m tests.compatibility.interface > tests/stored/interface-VERSION.json
"""

import dataclasses
import inspect
import json

import typer

from rollyard.cli.app import app
from rollyard.config.explanations import setting_keys
from rollyard.config.registry import ALGORITHMS


def parameters_of(function):
    """In order: each one's name, kind, and whether it may be left out."""
    return [
        [each.name, each.kind.name, each.default is not each.empty]
        for each in inspect.signature(function).parameters.values()
    ]


def members_of(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("rollyard")]
    names = {name for base in own for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def interface():
    import rollyard.rllib

    public = {name: getattr(rollyard, name) for name in rollyard.__all__}
    public |= {f"rllib.{name}": getattr(rollyard.rllib, name) for name in rollyard.rllib.__all__}
    classes = {name: each for name, each in public.items() if inspect.isclass(each)}
    functions = {name: each for name, each in public.items() if name not in classes}
    for name, kind in classes.items():
        for member in members_of(kind):
            if inspect.isfunction(method := getattr(kind, member, None)):
                functions[f"{name}.{member}"] = method
    functions |= {name: classes[name] for name in ("CompiledEnv", "Score")}
    return {
        "members": {name: members_of(kind) for name, kind in classes.items()},
        "signatures": {name: parameters_of(function) for name, function in functions.items()},
        "commands": {
            name: [[*each.opts, *each.secondary_opts] for each in command.params]
            for name, command in typer.main.get_command(app).commands.items()
        },
        "settings": {
            name: [key for key in setting_keys(spec) if name == "ppo" or key.startswith("params.")]
            for name, spec in ALGORITHMS.items()
        },
    }


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
