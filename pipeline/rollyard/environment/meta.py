"""RL² (Duan et al., 2016, arXiv:1611.02779): several episodes of one task, as one long episode.

A policy with memory that maximises their sum has to explore in the first ones, and use what it
found in the later ones.
"""

import contextlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollyard.core.errors import InputError
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.masks import observes_mask
from rollyard.seeds import (
    Episodes,
    generators_of,
    global_generators_mark,
    global_generators_seeded,
    next_episode_seed,
)


def return_key(episode: int) -> str:
    """Where `info` has the return of that episode of the task, counted from 1, as it ends."""
    return f"episode_{episode}_return"


class SameTask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The task is what the env's `reset_task(seed)` draws, or else all that its `reset` draws."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], episodes: int, huge_bound: float | None = None
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise InputError("meta: this takes a single env, and not a vector env.")
        super().__init__(env)
        self.episodes, self._has_mask = episodes, observes_mask(env.observation_space)
        fields = {
            "observation": env.observation_space,
            "last_action": env.action_space,
            "last_reward": spaces.Box(-np.inf, np.inf, (1,)),
            "episodes_done": spaces.Box(0, episodes, (1,)),
            "is_first_step": spaces.Discrete(2),
        }
        if self._has_mask:
            fields[MASK_KEY] = env.observation_space[MASK_KEY]  # type: ignore[index]
        self.observation_space = spaces.Dict(fields)
        self._no_action = ActionDecoder(env.action_space, huge_bound).neutral_action()
        self._has_own_tasks = env.has_wrapper_attr("reset_task")
        self._uses_global_generators: bool | None = None  # until the first task has shown it
        self._task = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # The next seed is of the same purpose, so training never meets a task that is scored.
        self._task = next_episode_seed(self._task) if seed is None else seed
        self._noise = np.random.default_rng([self._task, 1])
        self._done, self._return, self._options = 0, 0.0, options
        if self._has_own_tasks:
            self.env.get_wrapper_attr("reset_task")(self._task)
        elif self._uses_global_generators is None:
            before = global_generators_mark()
            self.env.reset(seed=self._task, options=options)
            self._uses_global_generators = global_generators_mark() != before
        observation, info = self._next_episode()
        return self._shown(observation, self._no_action, 0.0, is_first_step=True), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        self._return += float(reward)
        if has_ended := bool(terminated or truncated):
            self._done += 1
            info, self._return = info | {return_key(self._done): self._return}, 0.0
            if self._done < self.episodes:
                observation, first = self._next_episode()
                info.pop(MASK_KEY, None)
                info |= {MASK_KEY: first[MASK_KEY]} if MASK_KEY in first else {}
        shown = self._shown(observation, action, reward, is_first_step=has_ended)
        return shown, reward, self._done == self.episodes, False, info

    def _next_episode(self) -> tuple[Any, dict[str, Any]]:
        if self._has_own_tasks:
            return self.env.reset(seed=int(self._noise.integers(2**31)), options=self._options)
        same_draws: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._uses_global_generators:
            same_draws = global_generators_seeded(self._task, Episodes.TRAINING)
        _reseed(self.unwrapped, self._task)
        with same_draws:
            first = self.env.reset(seed=self._task, options=self._options)
        # Otherwise the steps' luck would repeat too, and the policy would learn to replay it.
        _reseed(self.unwrapped, int(self._noise.integers(2**31)))
        return first

    def _shown(self, observation: Any, action: Any, reward: Any, is_first_step: bool) -> Any:
        shown = {
            "observation": observation,
            "last_action": action,
            "last_reward": np.array([reward], np.float32),
            "episodes_done": np.array([self._done], np.float32),
            "is_first_step": int(is_first_step),
        }
        if self._has_mask:
            shown[MASK_KEY] = observation[MASK_KEY]
        return shown


def _reseed(env: Any, seed: int) -> None:
    """The generators that the env itself holds, of which `np_random` is one."""
    for index, name in enumerate(generators_of(env)):
        held = getattr(env, name)
        if isinstance(held, np.random.Generator):
            held.bit_generator.state = type(held.bit_generator)([seed, index]).state
        else:
            held.seed(seed + index)
