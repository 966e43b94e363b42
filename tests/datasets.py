"""Logs as a user would make them, with Gymnasium and pandas alone."""

import numpy as np
import pandas as pd


def logged(env, episodes, act=None):
    """Of an env with flat spaces, at random unless `act` is given."""
    env.action_space.seed(0)
    rows = []
    for episode in range(episodes):
        (observation, _), over = env.reset(seed=episode), False
        while not over:
            action = act(observation) if act else env.action_space.sample()
            row = {"episode": episode} | _cells("obs", observation) | _cells("action", action)
            observation, reward, terminated, truncated, _ = env.step(action)
            flags = {"terminated": bool(terminated), "truncated": bool(truncated)}
            rows.append(row | {"reward": reward} | flags | _cells("next_obs", observation))
            over = terminated or truncated
    return pd.DataFrame(rows)


def _cells(name, value):
    parts = value if isinstance(value, tuple) else None
    if parts:
        return {
            k: v for i, part in enumerate(parts) for k, v in _cells(f"{name}.{i}", part).items()
        }
    return {f"{name}_{index}": each for index, each in enumerate(np.ravel(value).tolist())}
