"""What an experiment says about its env, whether that has one agent or several."""

import abc
import contextlib
import copy
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollyard.config.conflicts import given_among
from rollyard.config.goals import info_keys_of
from rollyard.config.places import start_folder
from rollyard.config.schema import Copies, Experiment, Wrapper, wrapper_parts
from rollyard.config.scrubbed_output import prints_scrubbed
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError, RunError, is_users_failure, user_traceback
from rollyard.core.variables import FIRST_WORKER_VARIABLE, expanded, variables_set
from rollyard.environment.batch.base import Batch, Reading, close_env
from rollyard.environment.batch.tracing import DEFAULT_MAX_STEPS, difference_in, order_of
from rollyard.environment.episode_order import EpisodeOrder
from rollyard.environment.generators import torch_generator_kept
from rollyard.environment.loading.constructors import EnvConfig, Factory
from rollyard.environment.loading.normalizing_wrappers import without_normalizers
from rollyard.environment.loading.references import find_callable
from rollyard.environment.loading.switches import with_switches
from rollyard.environment.loading.watchdog import makes_the_env
from rollyard.environment.randomized import Distributions, Randomized, ShowDraws
from rollyard.environment.spaces.marking import Marks
from rollyard.seeds import Episodes, global_generators_seeded

_SAME_TASK = "rollyard.environment.meta:SameTask"
# By name, since it loads policies, which belong to a higher layer.
_WITH_OPTIONS = "rollyard.tasks.env.single.options:WithOptions"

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
    randomize: Distributions | None = None
    shows_draws: bool = False  # whether the observation has those, for a critic

    @classmethod
    def of(cls, experiment: Experiment, env: Factory | EnvSpec | None = None) -> Self:
        """`env` stands in for one that the experiment cannot name."""
        if (named := env or experiment.env) is None:
            raise InputError(f"{experiment.algorithm} learns without an env, so there is none.")
        wrappers, huge_bound = experiment.wrappers, experiment.policy.huge_bound
        if experiment.meta is not None:
            settings = experiment.meta.model_dump() | {"huge_bound": huge_bound}
            wrappers = [*wrappers, {_SAME_TASK: settings}]
        reading = Reading(experiment.action_masks, experiment.info_metrics, huge_bound=huge_bound)
        return cls(
            named,
            experiment.env_config,
            experiment.max_episode_steps,
            wrappers,
            replace(reading, marks=Marks(experiment.policy.sets, experiment.policy.picks)),
            processes=experiment.resources.env_processes or 1,
            copies=experiment.resources.env_copies,
            keeps_normalizers=experiment.keep_normalizers,
            has_cycle=experiment.resources.env_has_cycle,
            first_worker=int(os.environ.get(FIRST_WORKER_VARIABLE, 0)),
            randomize=experiment.randomize,
        )

    @classmethod
    def for_training(cls, experiment: Experiment) -> Self:
        """As the algorithm sees the env: where there are options, they are its actions."""
        source = cls.of(experiment)
        cost_keys = info_keys_of(bound.measure for bound in experiment.taught_bounds)
        reading = replace(source.reading, cost_keys=cost_keys)
        source = replace(source, reading=reading, shows_draws=_can_hide_draws(experiment))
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

    @makes_the_env
    def make(self, index: int = 0, size: int = 1, fast: bool = False) -> Any:
        """The env with its wrappers. Where that is a vector env, `size` is asked of it.

        `fast` prefers an id's vector version to its single one.
        """
        with contextlib.suppress(FileNotFoundError):
            os.chdir(start_folder())  # an earlier copy may have left it
        key, name = "env", getattr(self.env, "id", self.env)
        try:
            env = core = self._core(index, size, fast)
            key = "wrappers"
            for name, settings in map(wrapper_parts, self.wrappers):
                wrapper = find_callable(name, key)
                env = wrapper(env, **with_switches(wrapper, copy.deepcopy(settings)))
                if not self._is_env(env):
                    raise InputError(f"wrappers: {name} must give an env, not {env!r:.80}.")
            if not self.keeps_normalizers:
                env, _ = without_normalizers(env)
            if self.randomize and self.shows_draws:
                env = ShowDraws(env, core)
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

    def _core(self, index: int, size: int, fast: bool) -> Any:
        """What the wrappers go around."""
        if not self.randomize:
            return self._made_from(self.config, index, size, fast)

        def make(values: dict[str, Any]) -> Any:
            if not isinstance(env := self._made_from(values, index, 1, False), gymnasium.Env):
                close_env(env)
                raise InputError(
                    "randomize: a batched env resets its own copies, so no draw can be given to "
                    "one of them. Name a single env, or let this one draw for itself."
                )
            return env

        return Randomized(make, self.config, self.randomize)

    def _made_from(self, values: dict[str, Any], index: int, size: int, fast: bool) -> Any:
        config = EnvConfig(copy.deepcopy(values))  # envs keep and change what they get
        config.worker_index = self.first_worker + self.worker_index
        config.num_workers, config.vector_index = self.num_workers, index
        env = self._unwrapped(config, size, fast)
        core = getattr(env, "unwrapped", env)
        if self.max_episode_steps and hasattr(core, "_own_time_limit"):
            core._own_time_limit = None  # a CompiledEnv's, which the setting replaces
        return env

    def episode_order(self, first_steps: int = DEFAULT_MAX_STEPS) -> EpisodeOrder:
        """What decides the episodes of one copy, unless the seed decides their `first_steps`."""

        def open_one() -> Batch:
            with global_generators_seeded(0, Episodes.REPORT):
                return self.for_whole_episodes()._batch_of_one()

        with global_generators_seeded(0, Episodes.REPORT), torch_generator_kept():
            with contextlib.closing(open_one()) as envs:
                steps = envs.time_limit or DEFAULT_MAX_STEPS
                shown = difference_in(envs.trace, min(steps, first_steps))
            return EpisodeOrder() if shown is None else order_of(open_one, shown, steps)

    @property
    def batch_reading(self) -> Reading:
        return replace(self.reading, is_users=not self.is_standard)

    @property
    def settings_digest(self) -> str:
        """The digest leaves out folders, which change when a project is moved."""
        wrappers = [settings for _, settings in map(wrapper_parts, self.wrappers)]
        text = re.sub(r"'/[^']*/", "'", repr((self.config, wrappers, self.max_episode_steps)))
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    @abc.abstractmethod
    def is_standard(self) -> bool:
        """Whether making it runs only code of Gymnasium's and of the packages known here."""

    @abc.abstractmethod
    def _batch_of_one(self) -> Batch: ...

    @abc.abstractmethod
    def _unwrapped(self, config: EnvConfig, size: int, fast: bool) -> Any: ...

    @abc.abstractmethod
    def _is_env(self, made: Any) -> bool: ...


def _can_hide_draws(experiment: Experiment) -> bool:
    """Whether all that reads a training observation knows to keep some of it from the policy."""
    readers = "policy.custom", "options", "dataset", "reward_from"
    has_other_reader = given_among(experiment, readers) or dict(experiment.params).get("her")
    return "policy.critic_only" in experiment.spec.uses and not has_other_reader


def missing_dependency(error: Exception, key: str = "env") -> InputError:
    """Gymnasium raises its `DependencyNotInstalled` from the import that failed."""
    cause = error.__cause__
    module = str(cause.name).partition(".")[0] if isinstance(cause, ImportError) else None
    if module in _INSTALL:
        return InputError(
            f"{key}: this needs packages that are missing: pip install {_INSTALL[module]}"
        )
    return InputError(f"{key}: {error}")


@contextlib.contextmanager
def users_code(experiment: Experiment) -> Iterator[None]:
    """Inside the block the experiment's variables are set, and its secrets are not shown."""
    secrets = known_secrets(experiment.model_dump())
    try:
        with variables_set(expanded(experiment.runtime_env.env_vars)), prints_scrubbed(secrets):
            yield
    except (InputError, RunError) as error:
        raise type(error)(scrub(str(error), known_secrets(experiment.model_dump()))) from None
