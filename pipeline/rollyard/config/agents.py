"""The settings of an env with several agents. docs/multi-agent.md explains them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rollyard.config.fields import AnyCase, Count, OrNoKeys, OrNone, Section, Switch, Text
from rollyard.config.places import anchored_reference, anchored_run

RANDOM = "random"
# The package behind each namespace of PettingZoo's registry.
_PACKAGES = {name: f"pettingzoo.{name}" for name in ("atari", "butterfly", "classic", "sisl")}
_PACKAGES["mpe"] = "mpe2"


def _as_text(name: Any) -> Any:
    """RLlib's agents may be numbers."""
    return str(name) if type(name) is int else name


def _as_list(patterns: Any) -> Any:
    return patterns if isinstance(patterns, list) else [patterns]


# An agent's name, in which * stands for any text.
Pattern = Annotated[Text, BeforeValidator(_as_text)]
Patterns = Annotated[list[Pattern], BeforeValidator(_as_list), Field(min_length=1)]


class AgentSettings(Section):
    """`check` fills in `sides`, and `seats` and `respawn` where the env calls for them.

    An agent that the sides omit plays for itself.
    """

    policies: Annotated[dict[Pattern, Patterns], OrNoKeys] = {}
    fixed: Annotated[dict[Pattern, Text], OrNoKeys] = {}
    identity: Switch = True
    sides: list[Patterns] | None = None
    seats: dict[Pattern, Count] | None = None
    respawn: Switch | None = None
    self_play: Annotated[Literal["none", "latest", "league"], AnyCase, OrNone] = "none"
    league_size: Annotated[Count, Field(le=200)] = 20
    league_every: Count | None = None


def is_rule(player: str) -> bool:
    """A player is `random`, a rule's reference, or the folder of a run or a policy."""
    return bool(re.fullmatch(r"(.+\.(py|pkl)(:\w*)?|[\w.]+:[A-Za-z_]\w*)", player))


def is_run(player: str) -> bool:
    return player != RANDOM and not is_rule(player)


def anchored_player(player: Any, folder: Path) -> Any:
    """The player with its file or folder as an `anchored_path`."""
    if not isinstance(player, str) or not player or re.match(r"\w{2,}:/", player):
        return player
    if player.lower() == RANDOM:
        return RANDOM
    return anchored_reference(player, folder) if is_rule(player) else anchored_run(player, folder)


def packaged_game(env: str) -> str | None:
    """For an env of PettingZoo's or mpe2's, its module and any `:factory`. Otherwise None."""
    if (named := re.fullmatch(r"(\w+)/(\w+?)(?:[-_](v\d+))?", env)) and named[1] in _PACKAGES:
        return f"{_PACKAGES[named[1]]}.{'_'.join(filter(None, named.group(2, 3)))}"
    match = re.fullmatch(r"((?:pettingzoo|mpe2)(?:\.\w+)*?)[.:](\w+_v\d+)(:\w+)?", env)
    return f"{match[1]}.{match[2]}{match[3] or ''}" if match else None
