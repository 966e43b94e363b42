"""A Stable-Baselines3 `VecEnv` as a Gymnasium vector env."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


def is_sb3_env(thing: Any) -> bool:
    return any(kind.__name__ == "VecEnv" for kind in type(thing).__mro__)


class Sb3Env(VectorEnv[Any, Any, Any]):
    """It resets within an episode's last step, and gives one info for each copy."""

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
    """As Gymnasium has them: each key's values in a list, and under `_key` who has one."""
    batch: dict[str, Any] = {}
    for key in {key for info in infos for key in info}:
        batch[key] = [info.get(key) for info in infos]
        batch[f"_{key}"] = [key in info for info in infos]
    return batch
