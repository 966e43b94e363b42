"""Opening a policy's folder, whatever kind of policy it holds."""

import json
import pkgutil
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.storage import migrations

DESCRIPTION_FILE = "policy.json"
# By name, so that opening a policy imports only what its own kind needs.
_KINDS = {
    "single_agent": "rollyard.policy.policy:SingleAgentPolicy",
    "options": "rollyard.policy.options:OptionsPolicy",
    "logs": "rollyard.policy.logs:LogsPolicy",
    "multi_agent": "rollyard.policy.team:Team",
    "language": "rollyard.policy.language:LanguagePolicy",
}


def read_policy(folder: Path) -> Policy:
    try:
        kind = migrations.policy_kind(dict(json.loads((folder / DESCRIPTION_FILE).read_bytes())))
        if (policy_class := _class_of(kind)) is None:
            raise InputError(
                f"{folder} holds a policy of the kind {kind!r}, which is not known here. Upgrade "
                "Rollyard, or install the package that trained it."
            )
        return policy_class.load(folder)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The policy in {folder} is damaged or incomplete ({type(error).__name__}: {error}). "
            "Copy its whole folder again from the run."
        ) from None


def stored_spaces(folder: Path) -> list[dict[str, Any]]:
    """The observation and the action space that policy.json describes, if its kind has them.

    A policy of a table has its layout in place of both.
    """
    description = json.loads((folder / DESCRIPTION_FILE).read_bytes())
    if "layout" in description:
        return [description["layout"]]
    return [description[key] for key in ("observation_space", "action_space") if key in description]


def kind_of(folder: Path) -> str:
    return migrations.policy_kind(_description(folder))


def is_compact(folder: Path) -> bool:
    """Whether `Policy.save_compact` has left something out of it."""
    return bool(_description(folder).get("is_compact"))


def own_files(folder: Path) -> list[str]:
    """Those of the policy that is there, if another policy of its kind may not have them."""
    return list(_description(folder).get("files", []))


def _description(folder: Path) -> dict[str, Any]:
    """Empty where there is no policy, or a damaged one that is about to be replaced."""
    try:
        return dict(json.loads((folder / DESCRIPTION_FILE).read_bytes()))
    except (OSError, ValueError):
        return {}


class StartingPolicy(NamedTuple):
    """What `init_from` names."""

    policy: Policy
    spaces: list[dict[str, Any]]


def _class_of(kind: str) -> type[Policy] | None:
    if kind in _KINDS:
        built_in: type[Policy] = pkgutil.resolve_name(_KINDS[kind])
        return built_in
    added = entry_points(group="rollyard.policies", name=kind)
    return added[kind].load() if added else None
