"""How to make a game: one plain copy, or a batch that is as fast as it can be."""

import contextlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gymnasium.envs.registration import EnvSpec

from rollyard.config.agents import AgentSettings, packaged_game
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.environment.batch.base import close_env
from rollyard.environment.batch.tracing import spread_over_cycle
from rollyard.environment.loading.constructors import EnvConfig, Factory, construct
from rollyard.environment.loading.references import find_factory, find_module
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.discovery import find_seats
from rollyard.environment.multi_agent.games import Game, RLlibGame, Spaces, game_class
from rollyard.environment.multi_agent.python import PythonGames
from rollyard.environment.recipe import EnvRecipe
from rollyard.environment.spaces.fields import image_layout
from rollyard.environment.spaces.marks import PaddedRows
from rollyard.environment.spaces.structure import describe

Groups = Sequence[Sequence[str]]

_WITH_TWIN = r"mpe2\.simple_spread_v4(:parallel_env)?"


@dataclass(frozen=True)
class GameSource(EnvRecipe):
    agents: AgentSettings = field(default_factory=AgentSettings)

    @classmethod
    def of(cls, experiment: Experiment, env: Factory | EnvSpec | None = None) -> Self:
        return replace(super().of(experiment, env), agents=experiment.agents or AgentSettings())

    def make(self, index: int = 0, size: int = 1, fast: bool = False) -> Any:
        """Gymnasium's normalising wrappers take no game, so there are none to look for."""
        return EnvRecipe.make(replace(self, keeps_normalizers=True), index)

    @property
    def is_standard(self) -> bool:
        return isinstance(self.env, str) and bool(packaged_game(self.env)) and not self.wrappers

    def prepare_for_training(self, envs: GameBatch) -> None:
        """Let new copies be saved with a checkpoint, and spread them over any cycle of data."""
        if isinstance(envs, PythonGames) and not self.is_standard:
            envs.keep_attributes(self.settings_digest)
        if self.has_cycle:
            spread_over_cycle(envs, self.episode_order(), self.worker_index)

    def game(self, index: int = 0) -> Game:
        env = self.make(index)
        kind = game_class(env)
        assert kind is not None
        try:
            settings = self.agents
            if kind is RLlibGame and settings.seats is None and not RLlibGame.listed_agents(env):
                seats = find_seats(env, self.max_episode_steps)
                settings = settings.model_copy(update={"seats": seats})
            game = kind(env, self.max_episode_steps, settings)
            game.spaces = self.reading.marks.on_each(game.spaces)
            return game
        except InputError:
            close_env(env)
            raise

    def plain_batch(
        self, first: Game, size: int, groups: Groups | None = None, with_states: bool = False
    ) -> PythonGames:
        """`first` and further copies. By default, agents with equal spaces are a group."""
        with contextlib.ExitStack() as stack:
            games, alike = [first], replace(self, agents=first.settings)
            stack.callback(close_env, first)
            for index in range(1, size):
                games.append(alike.game(index))
                stack.callback(close_env, games[-1])
            envs = PythonGames(
                games, groups or _alike(first.spaces), self.batch_reading, with_states
            )
            stack.pop_all()
        return envs

    def fastest_batch(
        self,
        first: Game,
        size: int,
        groups: Groups | None = None,
        with_states: bool = False,
        most_in_python: int | None = None,
    ) -> GameBatch:
        # Imported here so that checking a file does not import numba.
        from rollyard.environment.compiled import CompiledParallelEnv
        from rollyard.environment.multi_agent.compiled import CompiledGames

        core = self._twin() or first.env
        # A subclass with Python methods of its own must have them called.
        is_compiled = all(
            getattr(type(core), name, None) is getattr(CompiledParallelEnv, name)
            for name in ("reset", "step", "state")
        )
        observations = next(iter(first.spaces.values()))[0]
        if not is_compiled or isinstance(observations, PaddedRows) or image_layout(observations):
            return self.plain_batch(first, min(size, most_in_python or size), groups, with_states)
        close_env(first)
        groups = groups or _alike(first.spaces)
        return CompiledGames(first, core, groups, size, with_states, self.reading.huge_bound)

    def _batch_of_one(self) -> PythonGames:
        return self.plain_batch(self.game(), 1)

    def _is_env(self, made: Any) -> bool:
        return game_class(made) is not None

    def _unwrapped(self, config: EnvConfig, size: int, fast: bool) -> Any:
        named: Any = self.env
        if isinstance(named, str):
            named = _packaged_factory(named) or find_factory(named) or _registered(named)
        env = None if named is None or isinstance(named, EnvSpec) else construct(named, config)
        if not self._is_env(env):
            if hasattr(env, "close"):
                close_env(env)
            raise InputError(
                f"env: {getattr(self.env, '__name__', self.env)} is no env of several agents: a "
                "PettingZoo env or an RLlib MultiAgentEnv, named as file.py:Name or module:name. "
                "For one agent, leave `agents` out and choose an algorithm such as ppo."
            )
        return env

    def _twin(self) -> Any:
        """Our compiled version of mpe2's simple_spread, if it takes the same settings."""
        reference = packaged_game(self.env) if isinstance(self.env, str) else None
        if self.wrappers or not re.fullmatch(_WITH_TWIN, reference or ""):
            return None
        from rollyard.environment.classic.simple_spread import SimpleSpread

        if not self.config.keys() <= inspect.signature(SimpleSpread).parameters.keys():
            return None
        twin = SimpleSpread(**self.config)
        if self.max_episode_steps and self.max_episode_steps > (twin._own_time_limit or 0):
            return None  # the original would keep its own, shorter limit
        return twin


def _packaged_factory(given: str) -> Any:
    """A module of PettingZoo's or mpe2's stands for its Parallel env, or else for its AEC env."""
    if (reference := packaged_game(given)) is None:
        return None
    if importlib.util.find_spec(re.split(r"[.:]", reference)[0]) is None:
        raise InputError(f"env: {given} needs: pip install pettingzoo mpe2 pygame-ce")
    if "/" in given:
        importlib.import_module(reference.partition(".")[0])  # which registers its envs
        return _registered(given)
    if ":" in reference:
        return find_factory(reference)
    module, _ = find_module(f"{reference}:", "env")
    return find_factory(
        f"{reference}:{'parallel_env' if hasattr(module, 'parallel_env') else 'env'}"
    )


def _registered(given: str) -> Factory | None:
    """What makes that id of PettingZoo's registry: the Parallel env, or else the AEC env."""
    if (pettingzoo := sys.modules.get("pettingzoo")) is None:
        return None
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    name = given.rpartition(":")[2]
    for api in ("parallel", "aec"):
        try:
            pettingzoo.spec(api, name)
        except PettingZooRegistryError as error:
            failure = str(error)
        else:
            return lambda **settings: pettingzoo.make(api, name, **settings)
    if packaged_game(given):
        raise InputError(f"env: {failure}")
    return None


def _alike(spaces: dict[str, Spaces]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for agent, both in spaces.items():
        groups.setdefault(str(list(map(describe, both))), []).append(agent)
    return list(groups.values())
