"""The env of one agent: one plain copy, or a batch that is as fast as it can be."""

import contextlib
import copy
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rollyard.config.changes import with_values
from rollyard.config.schema import wrapper_parts
from rollyard.core.errors import InputError
from rollyard.environment.batch.base import EnvBatch, close_env
from rollyard.environment.batch.parallel import IsolatedBatch, ParallelBatch
from rollyard.environment.batch.python import PythonBatch, has_mask_method
from rollyard.environment.batch.saving import BatchSaver
from rollyard.environment.batch.tracing import spread_over_cycle
from rollyard.environment.batch.vector import VectorBatch
from rollyard.environment.episode_order import EpisodeOrder
from rollyard.environment.loading import registry
from rollyard.environment.loading.constructors import EnvConfig, construct
from rollyard.environment.loading.jax_suites import Brax, Gymnax
from rollyard.environment.loading.old_api import CurrentApi, looks_like_an_env, with_current_api
from rollyard.environment.loading.references import find_factory
from rollyard.environment.loading.switches import with_switches
from rollyard.environment.loading.vector_adapters import (
    BatchedEnv,
    EnvPool,
    Sb3Env,
    is_batched_env,
    is_sb3_env,
)
from rollyard.environment.multi_agent.games import game_class
from rollyard.environment.randomized import Randomized, ShowDraws
from rollyard.environment.recipe import EnvRecipe
from rollyard.environment.spaces.fields import image_layout
from rollyard.environment.spaces.marking import NO_MARKS
from rollyard.environment.spaces.masks import observes_mask
from rollyard.environment.spaces.structure import all_fields

_COMPILED_TWINS = {
    "Acrobot-v1": ("acrobot", "Acrobot"),
    "CartPole-v0": ("cart_pole", "CartPole"),
    "CartPole-v1": ("cart_pole", "CartPole"),
    "MountainCar-v0": ("mountain_car", "MountainCar"),
    "MountainCarContinuous-v0": ("mountain_car", "MountainCarContinuous"),
    "Pendulum-v1": ("pendulum", "Pendulum"),
}

# By the prefix of a name such as envpool:Pong-v5.
_BATCHED_SUITES: dict[str, Callable[..., Any]] = {
    "envpool": EnvPool,
    "gymnax": Gymnax,
    "brax": Brax,
}
_VARIANTS = 1024  # of a compiled env under `randomize`
_KEEPS_ITS_TIME = (
    "max_episode_steps: a vector env keeps its own time. Give its constructor arguments named "
    "num_envs and max_episode_steps, or leave this out."
)


class SeveralAgentsError(InputError):
    """An env that was taken for one agent's has several."""


@dataclass(frozen=True)
class EnvSource(EnvRecipe):
    """The env of one agent."""

    @property
    def is_standard(self) -> bool:
        names = [wrapper_parts(wrapper)[0] for wrapper in self.wrappers]
        if not isinstance(self.env, str) or not all(n.startswith("gymnasium.") for n in names):
            return False
        return _batched_suite(self.env) is not None or registry.is_standard(self.env)

    @property
    def is_isolated(self) -> bool:
        """Whether each copy needs a process of its own."""
        return self.copies in ("one_per_process", "one_at_a_time")

    @property
    def has_twin(self) -> bool:
        """Whether it may train on a compiled version."""
        return isinstance(self.env, str) and self.env in _COMPILED_TWINS and not self.wrappers

    def with_final_masks(self) -> "EnvSource":
        """For action values, which at a time limit bootstrap from the best allowed action."""
        return replace(self, reading=replace(self.reading, final_masks=True))

    def plain_batch(self, size: int) -> EnvBatch:
        """A batch of the env as its author wrote it. A vector env may insist on its own size."""
        return self.batch_of(self.make(size=size), size)

    def fastest_batch(
        self, size: int, most_in_python: int | None = None, or_vector: bool = True
    ) -> EnvBatch:
        """Without `or_vector`, an id is never its vector version, whose `info` may differ."""
        # Imported here so that loading a policy or checking a file does not import numba.
        from rollyard.environment.batch.compiled import CompiledBatch, Variants

        python_size = min(size, most_in_python or size)
        if self.is_isolated:
            return self.array_batch(python_size)
        is_classic = isinstance(self.env, str) and self.env in _COMPILED_TWINS
        env = self.make(size=python_size, fast=or_vector and not (is_classic or self.wrappers))
        if self.reading.marks == NO_MARKS and (compiled := self._compiled_versions(env)):
            cores, points = compiled
            draws = np.array(points, np.float32)[:, : len(self.randomize or ()) * self.shows_draws]
            variants = Variants(np.stack([core.parameters for core in cores]), draws.copy())
            return CompiledBatch(env, cores[0], size, self.reading, variants)
        return self.parallel_batch_of(env, python_size)

    def spread_batch(self, size: int) -> EnvBatch:
        """`fastest_batch` for training: spread over any cycle of data, and able to be saved."""
        order = self.episode_order() if self.has_cycle else EpisodeOrder()
        envs = self.fastest_batch(size)
        if envs.kind != "compiled" and not self.is_standard and self.copies in (None, "any"):
            self._save_with_checkpoints(envs)
        spread_over_cycle(envs, order, self.worker_index)
        return envs

    def training_batch(self, size: int) -> EnvBatch:
        """`spread_batch`, of exactly that size."""
        envs = self.spread_batch(size)
        if envs.size != size:
            envs.close()
            raise InputError(
                f"num_envs: {size} copies are needed here, but the vector env has {envs.size}. "
                "Give its constructor an argument named num_envs."
            )
        return envs

    def array_batch(self, size: int) -> EnvBatch:
        """`plain_batch`, for a caller that needs only the arrays and not the envs themselves."""
        if not self.is_isolated:
            return self.parallel_batch_of(self.make(size=size), size)
        size = 1 if self.copies == "one_at_a_time" else size
        return IsolatedBatch(self.make, size, self.batch_reading)

    def parallel_batch_of(self, first: Any, size: int) -> EnvBatch:
        """`batch_of`, in as many processes as this source has."""
        if (processes := min(self.processes, size)) == 1 or isinstance(first, VectorEnv):
            return self.batch_of(first, size)
        return ParallelBatch(first, self.make, size, processes, self.batch_reading)

    def batch_of(self, first: Any, size: int = 1) -> EnvBatch:
        """`first` and further copies up to `size`, unless it is a vector env."""
        if isinstance(first, VectorEnv):
            return VectorBatch(first, self.batch_reading)
        made = [first]
        try:
            for index in range(1, 1 if self.is_isolated else size):
                made.append(self.make(index))
        except InputError as error:
            for env in made:
                close_env(env)
            raise InputError(
                f"{error}\nThat was copy {len(made) + 1} of {size}. If only so many can be open "
                "at once, lower params.num_envs. Evaluation opens up to as many again."
            ) from error
        return PythonBatch(made, self.batch_reading)

    def _save_with_checkpoints(self, envs: EnvBatch) -> None:
        new_batch, settings = partial(self.plain_batch, 1), self.settings_digest
        if isinstance(envs, ParallelBatch):
            envs.save_in_shares(new_batch, settings)
        else:
            envs.saver = BatchSaver(envs, new_batch, settings)

    def _batch_of_one(self) -> EnvBatch:
        return self.array_batch(1)

    def _is_env(self, made: Any) -> bool:
        return isinstance(made, gymnasium.Env | VectorEnv)

    def _unwrapped(self, config: EnvConfig, size: int, fast: bool) -> Any:
        limit, named = self.max_episode_steps, self.env
        if isinstance(named, str) and (suite := _batched_suite(named)):
            settings = {"num_envs": size} | config | ({"max_episode_steps": limit} if limit else {})
            return suite(**settings)
        if isinstance(named, str):
            named = find_factory(named) or registry.find_spec(named)
        if isinstance(named, EnvSpec):
            # ALE's vector env has a preprocessing of its own, so it is not the same env.
            has_twin = named.vector_entry_point and "ale_py" not in str(named.entry_point)
            if fast and has_twin and named.entry_point:
                with contextlib.suppress(Exception):  # it may not take the single env's settings
                    return registry.make_registered(named, copy.deepcopy(config), limit, size)
            env = registry.make_registered(named, config, limit, 0 if named.entry_point else size)
            if not is_batched_env(env):
                return env
            if limit:
                close_env(env)
                raise InputError(_KEEPS_ITS_TIME)
            return BatchedEnv(env)
        takes = inspect.signature(named).parameters
        if "num_envs" in takes:
            config.setdefault("num_envs", size)
            if limit and "max_episode_steps" in takes:
                config["max_episode_steps"] = limit
        env = construct(named, config)
        if game_class(env) is not None:
            close_env(env)
            raise SeveralAgentsError(f"env: {self.env} has several agents, and one is needed here.")
        if is_sb3_env(env):
            env = Sb3Env(env)
        elif is_batched_env(env):
            env = BatchedEnv(env)
        if isinstance(env, VectorEnv):
            if limit and config.get("max_episode_steps") != limit:
                raise InputError(_KEEPS_ITS_TIME)
            return env
        if not (isinstance(env, gymnasium.Env) or looks_like_an_env(env)):
            raise InputError(
                f"env: {self.env} gave a {type(env).__name__}. It must give a gymnasium.Env or a "
                "gymnasium.vector.VectorEnv, a PettingZoo env or an RLlib MultiAgentEnv. If it is "
                "a text env, name a language model as `model`."
            )
        for space in ("observation_space", "action_space"):
            if getattr(env, space, None) is None:
                raise InputError(f"env: it has no {space}. Set `self.{space}` in its constructor.")
        env = with_current_api(env)
        return TimeLimit(env, limit) if limit else env

    def _compiled_versions(self, env: Any) -> tuple[list[Any], list[np.ndarray]] | None:
        """The compiled envs that can stand in for `env`, and the point of each one's draw."""
        if not self.randomize:
            only = self._twin() or _bare(env)
            return ([only], [np.zeros(0)]) if _runs_compiled(only, only) else None
        if not isinstance(randomized := _bare(env), Randomized):
            return None
        # A Latin hypercube, so that each key's range is covered evenly.
        ranks = np.tile(np.arange(_VARIANTS), (len(self.randomize), 1))
        cores, points = list[Any](), []
        for point in (np.random.default_rng(0).permuted(ranks, axis=1).T + 0.5) / _VARIANTS:
            config = with_values(self.config, randomized.move_to(point))
            core: Any = replace(self, config=config)._twin() or _bare(randomized.env)
            if not _runs_compiled(core, cores[0] if cores else core):
                return None
            cores.append(core := copy.copy(core))  # `configure` changes one env again and again
            core.parameters = core.parameters.copy()
            points.append(randomized.point)
        return cores, points

    def _twin(self) -> gymnasium.Env[Any, Any] | None:
        """Our compiled version of one of Gymnasium's envs, if it takes the same settings."""
        if not self.has_twin:
            return None
        module, name = _COMPILED_TWINS[str(self.env)]
        twin = getattr(importlib.import_module(f"rollyard.environment.classic.{module}"), name)
        takes_config = self.config.keys() <= inspect.signature(twin).parameters.keys()
        return twin(**with_switches(twin, self.config)) if takes_config else None


def _batched_suite(reference: str) -> Callable[..., Any] | None:
    prefix, _, name = reference.partition(":")
    return partial(_BATCHED_SUITES[prefix], name) if name and prefix in _BATCHED_SUITES else None


def _runs_compiled(core: Any, first: Any) -> bool:
    """Whether a batch can step `core` in machine code, beside copies of `first`."""
    from rollyard.environment.compiled import CompiledEnv  # imports numba

    # A subclass with Python methods of its own must have them called.
    if (type(core).step, type(core).reset) != (CompiledEnv.step, CompiledEnv.reset):
        return False
    space = core.observation_space
    has_images = any(image_layout(field) for _, field in all_fields(space))
    if has_images or has_mask_method(core) or observes_mask(space):
        return False
    shapes = [
        (each._step, each._reset, each.state.shape, each.parameters.shape, each._own_time_limit)
        for each in (core, first)
    ]
    return shapes[0] == shapes[1]


def _bare(env: Any) -> Any:
    """`env` without the outer wrappers whose work a batch does itself."""
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker, CurrentApi, ShowDraws):
        env = env.env
    return env
