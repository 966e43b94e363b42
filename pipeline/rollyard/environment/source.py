"""How to make an env: one plain copy, or a batch that is as fast as it can be."""

import abc
import contextlib
import copy
import hashlib
import importlib
import inspect
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rollyard.config.places import start_folder
from rollyard.config.schema import Copies, Experiment, Wrapper, wrapper_parts
from rollyard.config.scrubbed_output import prints_scrubbed
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError, RunError, is_users_failure, user_traceback
from rollyard.core.variables import expanded, variables_set
from rollyard.environment.batch.base import EnvBatch, Reading, close_env
from rollyard.environment.batch.parallel import IsolatedBatch, ParallelBatch
from rollyard.environment.batch.python import PythonBatch, has_mask_method
from rollyard.environment.batch.saving import BatchSaver
from rollyard.environment.batch.tracing import (
    DEFAULT_MAX_STEPS,
    difference_in,
    order_of,
    spread_over_cycle,
    trace,
)
from rollyard.environment.batch.vector import VectorBatch
from rollyard.environment.episode_order import DecidedBy, EpisodeOrder
from rollyard.environment.generators import torch_generator_kept
from rollyard.environment.loading import registry, vector_adapters
from rollyard.environment.loading.constructors import EnvConfig, Factory, construct
from rollyard.environment.loading.normalizing_wrappers import without_normalizers
from rollyard.environment.loading.old_api import CurrentApi, looks_like_an_env, with_current_api
from rollyard.environment.loading.references import find_callable, find_factory
from rollyard.environment.loading.switches import with_switches
from rollyard.environment.loading.vector_adapters import Sb3Env, is_sb3_env
from rollyard.environment.multi_agent.games import game_class
from rollyard.environment.spaces.observations import image_layout
from rollyard.seeds import Episodes, global_generators_seeded

FIRST_WORKER_VARIABLE = "ROLLYARD_FIRST_WORKER"

_SAME_TASK = "rollyard.environment.meta:SameTask"
# By name, since it loads policies, which belong to a higher layer.
_WITH_OPTIONS = "rollyard.tasks.single_agent.options:WithOptions"

_COMPILED_TWINS = {
    "Acrobot-v1": ("acrobot", "Acrobot"),
    "CartPole-v0": ("cart_pole", "CartPole"),
    "CartPole-v1": ("cart_pole", "CartPole"),
    "MountainCar-v0": ("mountain_car", "MountainCar"),
    "MountainCarContinuous-v0": ("mountain_car", "MountainCarContinuous"),
    "Pendulum-v1": ("pendulum", "Pendulum"),
}

# What to install for each module that Gymnasium may miss.
_INSTALL = {
    "Box2D": "Box2D pygame-ce",
    "mujoco": "mujoco imageio",
    "pygame": "pygame-ce",
    "cv2": "opencv-python-headless",
}


@dataclass(frozen=True)
class EnvRecipe(abc.ABC):
    """What the experiment says about an env, and making one copy of it."""

    env: str | Factory | EnvSpec
    config: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    wrappers: Sequence[Wrapper] = ()
    reading: Reading = field(default_factory=Reading)
    worker_index: int = 0
    num_workers: int = 0
    processes: int = 1  # among which the copies of a Python env are shared out
    copies: Copies | None = None  # None where nobody has found out
    keeps_normalizers: bool = False
    # Added to `worker_index`, so that the trials on a machine have different ones.
    first_worker: int = 0
    has_cycle: bool = False  # whether it is known to walk through its data

    @classmethod
    def of(cls, experiment: Experiment, env: Factory | EnvSpec | None = None) -> Self:
        """`env` stands in for one that the experiment cannot name."""
        if (named := env or experiment.env) is None:
            raise InputError(f"{experiment.algorithm} learns without an env, so there is none.")
        wrappers, huge_bound = experiment.wrappers, experiment.policy.huge_bound
        if experiment.meta is not None:
            settings = experiment.meta.model_dump() | {"huge_bound": huge_bound}
            wrappers = [*wrappers, {_SAME_TASK: settings}]
        return cls(
            named,
            experiment.env_config,
            experiment.max_episode_steps,
            wrappers,
            Reading(experiment.action_masks, experiment.info_metrics, huge_bound=huge_bound),
            processes=experiment.resources.env_processes or 1,
            copies=experiment.resources.env_copies,
            keeps_normalizers=experiment.keep_normalizers,
            has_cycle=experiment.resources.env_has_cycle,
            first_worker=int(os.environ.get(FIRST_WORKER_VARIABLE, 0)),
        )

    @classmethod
    def for_training(cls, experiment: Experiment) -> Self:
        """As the algorithm sees the env: where there are options, they are its actions."""
        source = cls.of(experiment)
        if not experiment.options:
            return source
        settings = experiment.model_dump(include={"options", "option_steps"})
        return replace(source, wrappers=[*source.wrappers, {_WITH_OPTIONS: settings}])

    def for_evaluation(self, experiment: Experiment) -> Self:
        return replace(self, config=experiment.scored_env_config)

    def beside_training(self, experiment: Experiment) -> Self:
        """The source for evaluating while the training copies are open, as one more worker."""
        runners = experiment.resources.env_runners
        return replace(self.for_evaluation(experiment), worker_index=runners + 1)

    def for_whole_episodes(self) -> Self:
        """A copy whose episode has ended then waits, since a reset may use up another episode."""
        return replace(self, reading=replace(self.reading, restarts=False))

    def with_settings(self, **settings: Any) -> Self:
        return replace(self, config=self.config | settings)

    def make(self, index: int = 0, size: int = 1, fast: bool = False) -> Any:
        """The env with its wrappers. Where that is a vector env, `size` is asked of it.

        `fast` prefers an id's vector version to its single one.
        """
        config = EnvConfig(copy.deepcopy(self.config))  # envs keep and change what they get
        config.worker_index = self.first_worker + self.worker_index
        config.num_workers, config.vector_index = self.num_workers, index
        with contextlib.suppress(FileNotFoundError):
            os.chdir(start_folder())  # an earlier copy may have left it
        key, name = "env", getattr(self.env, "id", self.env)
        try:
            env = self._unwrapped(config, size, fast)
            core = getattr(env, "unwrapped", env)
            if self.max_episode_steps and hasattr(core, "_own_time_limit"):
                core._own_time_limit = None  # a CompiledEnv's, which the setting replaces
            key = "wrappers"
            for name, settings in map(wrapper_parts, self.wrappers):
                wrapper = find_callable(name, key)
                env = wrapper(env, **with_switches(wrapper, copy.deepcopy(settings)))
                if not self._is_env(env):
                    raise InputError(f"wrappers: {name} must give an env, not {env!r:.80}.")
            if not self.keeps_normalizers:
                env, _ = without_normalizers(env)
        except InputError:
            raise
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_dependency(error) from None
        except gymnasium.error.Error as error:
            raise InputError(f"{key}: {error}") from None
        except BaseException as error:
            if not is_users_failure(error):
                raise
            raise InputError(f"{key}: cannot make {name}:\n{user_traceback(error)}") from error
        return env

    @abc.abstractmethod
    def _unwrapped(self, config: EnvConfig, size: int, fast: bool) -> Any: ...

    @abc.abstractmethod
    def _is_env(self, made: Any) -> bool: ...


class SeveralAgentsError(InputError):
    """An env that was taken for one agent's has several."""


@dataclass(frozen=True)
class EnvSource(EnvRecipe):
    """The env of one agent."""

    @property
    def is_standard(self) -> bool:
        """Whether making it runs only code of Gymnasium's and of the packages known here."""
        names = [wrapper_parts(wrapper)[0] for wrapper in self.wrappers]
        if not isinstance(self.env, str) or not all(n.startswith("gymnasium.") for n in names):
            return False
        return self.env.startswith(vector_adapters.ENVPOOL_PREFIX) or registry.is_standard(self.env)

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

    def fastest_batch(self, size: int, most_in_python: int | None = None) -> EnvBatch:
        # Imported here so that loading a policy or checking a file does not import numba.
        from rollyard.environment.batch.compiled import CompiledBatch
        from rollyard.environment.compiled import CompiledEnv

        python_size = min(size, most_in_python or size)
        if self.is_isolated:
            return self.array_batch(python_size)
        is_classic = isinstance(self.env, str) and self.env in _COMPILED_TWINS
        env = self.make(size=python_size, fast=not (is_classic or self.wrappers))
        core = self._twin() or _bare(env)
        # A subclass with Python methods of its own must have them called.
        is_compiled = (type(core).step, type(core).reset) == (CompiledEnv.step, CompiledEnv.reset)
        if is_compiled and not has_mask_method(core) and not image_layout(env.observation_space):
            assert isinstance(core, CompiledEnv)
            return CompiledBatch(env, core, size, self.reading.huge_bound)
        return self.parallel_batch_of(env, python_size)

    def spread_batch(self, size: int) -> EnvBatch:
        """`fastest_batch` for training: spread over any cycle of data, and able to be saved."""
        order = self.episode_order() if self.has_cycle else EpisodeOrder()
        envs = self.fastest_batch(size)
        if envs.kind != "compiled" and not self.is_standard and self.copies in (None, "any"):
            self._save_with_checkpoints(envs)
        if order.decided_by is DecidedBy.CYCLE and envs.kind == "python":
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

    def episode_order(self, first_steps: int = DEFAULT_MAX_STEPS) -> EpisodeOrder:
        """What decides the episodes of one copy, unless the seed decides their `first_steps`."""

        def open_one() -> EnvBatch:
            with global_generators_seeded(0, Episodes.REPORT):
                return self.for_whole_episodes().array_batch(1)

        with global_generators_seeded(0, Episodes.REPORT), torch_generator_kept():
            with contextlib.closing(open_one()) as envs:
                steps = envs.time_limit or DEFAULT_MAX_STEPS
                shown = difference_in(partial(trace, envs), min(steps, first_steps))
            return EpisodeOrder() if shown is None else order_of(open_one, shown, steps)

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

    @property
    def batch_reading(self) -> Reading:
        return replace(self.reading, is_users=not self.is_standard)

    def _save_with_checkpoints(self, envs: EnvBatch) -> None:
        wrappers = [settings for _, settings in map(wrapper_parts, self.wrappers)]
        # Without paths, which change when a project is moved, and as a digest, for any secrets.
        text = re.sub(r"'/[^']*/", "'", repr((self.config, wrappers, self.max_episode_steps)))
        new_batch, settings = (
            partial(self.plain_batch, 1),
            hashlib.sha256(text.encode()).hexdigest(),
        )
        if isinstance(envs, ParallelBatch):
            envs.save_in_shares(new_batch, settings)
        else:
            envs.saver = BatchSaver(envs, new_batch, settings)

    def _is_env(self, made: Any) -> bool:
        return isinstance(made, gymnasium.Env | VectorEnv)

    def _unwrapped(self, config: EnvConfig, size: int, fast: bool) -> Any:
        limit, named = self.max_episode_steps, self.env
        if isinstance(named, str) and named.startswith(vector_adapters.ENVPOOL_PREFIX):
            settings = {"num_envs": size} | config | ({"max_episode_steps": limit} if limit else {})
            return vector_adapters.EnvPool(
                named.removeprefix(vector_adapters.ENVPOOL_PREFIX), **settings
            )
        if isinstance(named, str):
            named = find_factory(named) or registry.find_spec(named)
        if isinstance(named, EnvSpec):
            # ALE's vector env has a preprocessing of its own, so it is not the same env.
            has_twin = named.vector_entry_point and "ale_py" not in str(named.entry_point)
            if fast and has_twin and named.entry_point:
                with contextlib.suppress(Exception):  # it may not take the single env's settings
                    return registry.make_registered(named, copy.deepcopy(config), limit, size)
            return registry.make_registered(named, config, limit, 0 if named.entry_point else size)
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
        if isinstance(env, VectorEnv):
            if limit and config.get("max_episode_steps") != limit:
                raise InputError(
                    "max_episode_steps: a vector env keeps its own time. Give its constructor "
                    "arguments named num_envs and max_episode_steps, or leave this out."
                )
            return env
        if not (isinstance(env, gymnasium.Env) or looks_like_an_env(env)):
            raise InputError(
                f"env: {self.env} gave a {type(env).__name__}. It must give a gymnasium.Env or a "
                "gymnasium.vector.VectorEnv, a PettingZoo env or an RLlib MultiAgentEnv."
            )
        for space in ("observation_space", "action_space"):
            if getattr(env, space, None) is None:
                raise InputError(f"env: it has no {space}. Set `self.{space}` in its constructor.")
        env = with_current_api(env)
        return TimeLimit(env, limit) if limit else env

    def _twin(self) -> gymnasium.Env[Any, Any] | None:
        """Our compiled version of one of Gymnasium's envs, if it takes the same settings."""
        if not self.has_twin:
            return None
        module, name = _COMPILED_TWINS[str(self.env)]
        twin = getattr(importlib.import_module(f"rollyard.environment.classic.{module}"), name)
        takes_config = self.config.keys() <= inspect.signature(twin).parameters.keys()
        return twin(**with_switches(twin, self.config)) if takes_config else None


def missing_dependency(error: Exception, key: str = "env") -> InputError:
    """Gymnasium raises its `DependencyNotInstalled` from the import that failed."""
    cause = error.__cause__
    module = str(cause.name).partition(".")[0] if isinstance(cause, ImportError) else None
    if module in _INSTALL:
        return InputError(
            f"{key}: this needs packages that are missing: pip install {_INSTALL[module]}"
        )
    return InputError(f"{key}: {error}")


def _bare(env: Any) -> Any:
    """`env` without the outer wrappers whose work a batch does itself."""
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker, CurrentApi):
        env = env.env
    return env


@contextlib.contextmanager
def users_code(experiment: Experiment) -> Iterator[None]:
    """Inside the block the experiment's variables are set, and its secrets are not shown."""
    secrets = known_secrets(experiment.model_dump())
    try:
        with variables_set(expanded(experiment.runtime_env.env_vars)), prints_scrubbed(secrets):
            yield
    except (InputError, RunError) as error:
        raise type(error)(scrub(str(error), known_secrets(experiment.model_dump()))) from None
