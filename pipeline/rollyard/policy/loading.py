"""Opening a policy's folder, whatever kind of policy it holds."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy
from rollyard.core.registry import policy_class

DESCRIPTION_FILE = "policy.json"


def read_policy(folder: Path) -> Policy:
    try:
        # The policies of release 0.1.0 name no kind.
        kind = dict(json.loads((folder / DESCRIPTION_FILE).read_bytes())).get(
            "kind", "single_agent"
        )
        if (found := policy_class(kind)) is None:
            raise InputError(
                f"{folder} holds a policy of the kind {kind!r}, which is not known here. Upgrade "
                "Rollyard, or install the package that trained it."
            )
        return found.load(folder)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The policy in {folder} is damaged or incomplete ({type(error).__name__}: {error}). "
            "Copy its whole folder again from the run."
        ) from None


def stored_spaces(folder: Path) -> list[dict[str, Any]]:
    """The observation and the action space that policy.json describes, if its kind has them."""
    description = json.loads((folder / DESCRIPTION_FILE).read_bytes())
    return [description[key] for key in ("observation_space", "action_space") if key in description]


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
