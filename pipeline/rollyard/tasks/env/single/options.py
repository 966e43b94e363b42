"""An env whose actions are options, for an algorithm to train their chooser in."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from rollyard.config.agents import RANDOM, is_rule
from rollyard.core.errors import InputError
from rollyard.environment.batch.python import has_mask_method, mask_from
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import MASK_KEY
from rollyard.environment.spaces.masks import (
    BY_METHOD,
    IN_INFO,
    IN_OBSERVATION,
    observes_mask,
    write_mask,
)
from rollyard.environment.spaces.observations import form_of
from rollyard.nn.sources import read_sources
from rollyard.policy.options import Execution, Options, RuleOption, chooser_space
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.tasks.env.single.other_runs import policy_of_run


def load_options(
    references: Mapping[str, str], observation_space: Space[Any], action_space: Space[Any]
) -> Options:
    options: dict[str, SingleAgentPolicy | RuleOption] = {}
    for name, reference in references.items():
        key = f"options.{name}"
        if reference == RANDOM:
            raise InputError(f"{key}: an option is a run, or a rule as file.py:name.")
        if is_rule(reference):
            options[name] = RuleOption(name, read_sources(reference, key))
            continue
        options[name] = policy = policy_of_run(reference, key)
        for kind, trained, given in (
            ("observation", policy.observation_space, observation_space),
            ("action", policy.action_space, action_space),
        ):
            if form_of(trained, kind) != form_of(given, kind):
                raise InputError(
                    f"{key}: that policy is trained on the {kind} space {trained}, and this env "
                    f"has {given}. The two must agree."
                )
    return options


class WithOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """One of its steps is one of the env's."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], options: Mapping[str, str], option_steps: int
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise InputError("options: this takes a single env, and not a vector env.")
        super().__init__(env)
        loaded = load_options(options, env.observation_space, env.action_space)
        self._decoder = ActionDecoder(env.action_space)
        self._execution = Execution(loaded, option_steps, self._decoder)
        self.observation_space = chooser_space(env.observation_space, len(options), option_steps)
        self.action_space = spaces.Discrete(len(options))
        self._mask_source = BY_METHOD if has_mask_method(env) else IN_INFO
        if observes_mask(env.observation_space):
            self._mask_source = IN_OBSERVATION

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._execution.reset(seed)
        return self._shown(observation, info), info

    def step(self, choice: int) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        action = self._execution.action_of(choice)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            return self._shown(observation, info), reward, False, False, info
        # A rule need not make sense of the last observation, so all options count as allowed.
        allowed, steps = np.ones(len(self._execution.names), np.int8), np.zeros(1, np.float32)
        shown = {"observation": observation, MASK_KEY: allowed, "option_steps": steps}
        return shown, reward, terminated, truncated, info

    def _shown(self, observation: Any, info: Any) -> dict[str, Any]:
        given = mask_from(self._mask_source, self.env, observation, info)
        mask = np.ones(self._decoder.num_options, bool)
        if given is not None and mask.size:
            write_mask(self._decoder, given, mask, MASK_KEY)
        return self._execution.show(observation, mask, self.env)
