"""Crafter and NetHack, whose packages need an adapter to follow Gymnasium's rules."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

# What NetHack's characters show. Any other letter is a monster, and any other sign an item.
_SIGHTS = (" \0", "|-", ".", "#", "+", "$", "<", ">", "%", "`^}{")
_MONSTER, _ITEM = len(_SIGHTS), len(_SIGHTS) + 1


def adapted_spec(name: str) -> EnvSpec | None:
    """The package of that id has been imported."""
    if name in ("CrafterReward-v1", "CrafterNoReward-v1"):
        return EnvSpec(name, f"{__name__}:Crafter", kwargs={"reward": "No" not in name})
    if str(getattr(gymnasium.registry.get(name), "entry_point", "")).startswith("nle."):
        return EnvSpec(name, f"{__name__}:NetHack", kwargs={"name": name})
    return None


class Crafter(gymnasium.Env[np.ndarray, int]):
    """The package has the old API, and takes a seed only when it is made."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        import crafter

        self._make = lambda seed: crafter.Env(**settings | {"seed": seed})
        self._game, self.render_mode = self._make(0), render_mode
        self.observation_space = spaces.Box(0, 255, self._game.observation_space.shape, np.uint8)
        self.action_space = spaces.Discrete(self._game.action_space.n)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._game = self._make(seed)
        return self._game.reset(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, is_over, info = self._game.step(action)
        has_died = info["discount"] == 0
        return observation, reward, has_died, bool(is_over) and not has_died, info

    def render(self) -> Any:
        return self._game.render((512, 512))


class NetHack(gymnasium.Env[Any, int]):
    """The package ignores the seed of `reset`, and reports its time limit as a termination.

    With `view`, the observation is the status line and what lies in that many rows and columns
    around the player.
    """

    metadata = {"render_modes": []}  # noqa: RUF012

    def __init__(self, name: str, view: int | None = None, **settings: Any) -> None:
        if view is not None:
            settings["observation_keys"] = "chars", "blstats"
        # Without the last of these, the game would depend on the real date.
        self._game: Any = gymnasium.make(name, **{"fix_moon_phase": True} | settings).unwrapped
        self._view, self.action_space = view, self._game.action_space
        given: Any = self._game.observation_space
        self.observation_space = given
        if view is not None:
            around = spaces.MultiDiscrete(np.full((view, view), _ITEM + 1))
            self.observation_space = spaces.Dict(blstats=given["blstats"], view=around)
        self._sights = np.array([_sight_of(chr(code)) for code in range(256)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._game.seed(*self.np_random.integers(2**62, size=2).tolist(), reseed=False)
        observation, info = self._game.reset(options=options)
        return self._shown(observation), info

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, is_over, _, info = self._game.step(action)
        is_cut = info["end_status"] == self._game.StepStatus.ABORTED
        return self._shown(observation), reward, is_over and not is_cut, is_cut, info

    def close(self) -> None:
        self._game.close()

    def _shown(self, observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if (size := self._view) is None:
            return observation
        column, row = observation["blstats"][:2]
        around = np.pad(observation["chars"], size // 2)[row : row + size, column : column + size]
        return {"blstats": observation["blstats"].copy(), "view": self._sights[around]}


def _sight_of(character: str) -> int:
    for index, characters in enumerate(_SIGHTS):
        if character in characters:
            return index
    return _MONSTER if character.isalpha() or character in "@:;&'" else _ITEM
