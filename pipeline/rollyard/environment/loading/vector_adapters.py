"""EnvPool's envs, Stable-Baselines3's `VecEnv` and Isaac Lab's kind as Gymnasium vector envs."""

import os
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rollyard.core.errors import InputError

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


def is_batched_env(thing: Any) -> bool:
    names = "num_envs", "single_observation_space", "single_action_space"
    return isinstance(thing, gymnasium.Env) and all(hasattr(thing.unwrapped, n) for n in names)


class BatchedEnv(VectorEnv[Any, Any, Any]):
    """A `gymnasium.Env` that holds `num_envs` copies, and resets each as its episode ends."""

    def __init__(self, env: Any) -> None:
        core = env.unwrapped
        self.env, self.num_envs, self.device = env, core.num_envs, getattr(core, "device", None)
        self.render_mode = env.render_mode
        self.metadata = env.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = core.single_observation_space
        self.single_action_space = core.single_action_space
        self.observation_space = batch_space(core.single_observation_space, self.num_envs)
        self.action_space = batch_space(core.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return [self.env.render()]

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()


def is_sb3_env(thing: Any) -> bool:
    return any(kind.__name__ == "VecEnv" for kind in type(thing).__mro__)


class Sb3Env(VectorEnv[Any, Any, Any]):
    """SB3's VecEnv, which resets in an episode's last step and gives an info for each copy."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.num_envs = inner, inner.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = inner.observation_space
        self.single_action_space = inner.action_space
        self.observation_space = batch_space(inner.observation_space, self.num_envs)
        self.action_space = batch_space(inner.action_space, self.num_envs)
        if inner.has_attr("action_masks"):
            self.action_masks = lambda: tuple(self.inner.env_method("action_masks"))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.inner.seed(seed)
        return self.inner.reset(), _batched(self._reset_infos())

    def step(self, actions: Any) -> Any:
        observations, rewards, dones, infos = self.inner.step(actions)
        truncated = np.array([bool(info.get("TimeLimit.truncated")) for info in infos]) & dones
        infos = list(infos)
        for env in np.flatnonzero(dones):
            last = {"final_obs": infos[env]["terminal_observation"], "final_info": infos[env]}
            infos[env] = self._reset_infos()[env] | last
        return observations, rewards, dones & ~truncated, truncated, _batched(infos)

    def render(self) -> Any:
        return self.inner.get_images()

    def close_extras(self, **kwargs: Any) -> None:
        self.inner.close()

    def _reset_infos(self) -> list[dict[str, Any]]:
        return list(self.inner.unwrapped.reset_infos)


def _batched(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Infos in Gymnasium's form: each key's values in a list, and under `_key` who has it."""
    batch: dict[str, Any] = {}
    for key in {key for info in infos for key in info}:
        batch[key] = [info.get(key) for info in infos]
        batch[f"_{key}"] = [key in info for info in infos]
    return batch
