"""Reading the table that an env publishes as `P`, as Gymnasium's toy-text envs do."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from rollyard.algorithms.tabular.maths import Model
from rollyard.core.errors import InputError

_FORM = "P[state][action] must be a list of (probability, next state, reward, terminated)"


def publishes_table(env: Any) -> bool:
    core = env.unwrapped
    both = getattr(core, "observation_space", None), getattr(core, "action_space", None)
    return hasattr(core, "P") and all(isinstance(space, spaces.Discrete) for space in both)


def read_model(env: Any) -> Model:
    """An action that a state lacks is never chosen. A state with none is worth nothing."""
    table, both = env.unwrapped.P, (env.observation_space, env.action_space)
    states, actions = (range(int(space.start), int(space.start + space.n)) for space in both)
    rewards, entries = np.full((len(states), len(actions)), -np.inf), [(0.0, 0, 0)]
    for row, (state, action) in enumerate((s, a) for s in states for a in actions):
        try:
            if not len(outcomes := _outcomes(table, state, action)):
                continue
            probabilities, next_states, gains, ends = np.array(outcomes, float).T
        except (LookupError, TypeError, ValueError):
            raise InputError(f"env: P[{state}][{action}] cannot be read. {_FORM}.") from None
        if not (abs(probabilities.sum() - 1) < 1e-6 and probabilities.min() >= 0):
            raise InputError(
                f"env: the probabilities of P[{state}][{action}] are "
                f"{probabilities.tolist()!s:.200}. They must add up to 1, with none below 0."
            )
        inside = (states.start <= next_states) & (next_states < states.stop)
        if not (np.isfinite(gains).all() and (inside | (ends > 0)).all()):
            raise InputError(
                f"env: P[{state}][{action}] is {outcomes!r:.200}. Its rewards must be finite, and "
                f"its next states in {both[0]}."
            )
        rewards.flat[row] = probabilities @ gains
        entries += [
            (probability, row, int(later) - states.start)
            for probability, later in zip(
                probabilities[ends == 0], next_states[ends == 0], strict=True
            )
        ]
    rewards[np.isinf(rewards).all(axis=1)] = 0
    probabilities, *places = map(np.array, zip(*entries, strict=True))
    return Model(sparse.csr_array((probabilities, places), (rewards.size, len(states))), rewards)


def _outcomes(table: Any, state: int, action: int) -> Any:
    options = table.get(state, {}) if isinstance(table, Mapping) else table[state]
    return options.get(action, ()) if isinstance(options, Mapping) else options[action]
