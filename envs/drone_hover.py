"""A drone that must climb to a height and hold it in gusts, on the compiled interface.

rollyard train tuning/drone_hover.yaml
"""

import numpy as np
from gymnasium import spaces

import rollyard

SECONDS = 0.05
GRAVITY = 9.8


def reset(
    state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator, observation: np.ndarray
) -> None:
    state[0] = observation[0] = rng.uniform(-3.0, 3.0)  # metres above the target
    state[1] = observation[1] = 0.0  # metres a second, upward


def step(
    state: np.ndarray,
    action: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observation: np.ndarray,
) -> tuple[float, bool]:
    mass, gusts = parameters[0], parameters[1]
    force = action[0] + rng.normal(0.0, gusts)
    state[1] = observation[1] = state[1] + SECONDS * (force / mass - GRAVITY)
    state[0] = observation[0] = state[0] + SECONDS * state[1]
    lost = abs(state[0]) > 5.0
    return 1.0 - abs(state[0]) / 5.0, lost


class DroneHover(rollyard.CompiledEnv):
    """`mass` is in kilograms; thrust and `gusts` are in newtons. A return is at most 200."""

    def __init__(self, mass: float = 1.2, gusts: float = 2.0) -> None:
        super().__init__(
            observation_space=spaces.Box(-np.inf, np.inf, (2,)),
            action_space=spaces.Box(0.0, 20.0, (1,)),
            state_size=2,
            reset=reset,
            step=step,
            parameters=[mass, gusts],
            max_episode_steps=200,
        )


def pd_control(observation: np.ndarray) -> np.ndarray:
    """The default drone's weight, corrected with the gains that give the best mean return."""
    return np.clip([1.2 * GRAVITY - 128.0 * observation[0] - 35.0 * observation[1]], 0.0, 20.0)
