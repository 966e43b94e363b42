"""EnvPool's envs, named `envpool:Id`, as Gymnasium vector envs."""

import os
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollyard.errors import InputError

PREFIX = "envpool:"
# Left to itself a pool takes every core, and it reads no variable of its own.
THREADS_VARIABLE = "ROLLYARD_ENVPOOL_THREADS"


class EnvPool(VectorEnv[Any, Any, Any]):
    """A pool gives the spaces of one env as its own, and takes a seed only when it is made."""

    def __init__(self, task: str, num_envs: int, **settings: Any) -> None:
        try:
            import envpool
        except ImportError:
            raise InputError(
                "env: this needs a package that is missing: pip install envpool"
            ) from None
        if task not in envpool.list_all_envs():
            raise InputError(f"env: EnvPool has no {task}. `envpool.list_all_envs()` names them.")
        settings.setdefault("num_threads", int(os.environ.get(THREADS_VARIABLE, 0)))
        self._make = lambda seed: envpool.make_gymnasium(
            task, num_envs=num_envs, **settings | {"seed": seed}
        )
        self._pool = pool = self._make(0)
        self.num_envs, self.max_episode_steps = num_envs, pool.config["max_episode_steps"]
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        self.observation_space = batch_space(pool.observation_space, num_envs)
        self.action_space = batch_space(pool.action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._pool.close()
            self._pool = self._make(seed)
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()
