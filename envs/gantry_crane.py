"""A crane that must park a swinging load, on the compiled interface, and a PD controller to beat.

rollyard train tuning/gantry_crane.yaml
"""

import math

import numpy as np
from gymnasium import spaces

import rollyard

SECONDS, SUBSTEPS = 0.25, 10
GRAVITY = 9.8
TROLLEY_MASS, MAX_FORCE = 100.0, 400.0  # kilograms, newtons
# Places in the state. Only the first two are observed, together with the last force.
POSITION, ANGLE, SPEED, SPIN, LOAD_MASS, CABLE, FRICTION = range(7)


def reset(
    state: np.ndarray, parameters: np.ndarray, rng: np.random.Generator, observation: np.ndarray
) -> None:
    state[POSITION] = observation[0] = rng.uniform(-5.0, 5.0)  # metres from the target
    state[ANGLE] = observation[1] = rng.uniform(-0.1, 0.1)
    state[LOAD_MASS] = rng.uniform(parameters[0], parameters[1])
    state[CABLE] = rng.uniform(parameters[2], parameters[3])
    state[FRICTION] = rng.uniform(5.0, 50.0)  # newtons for each metre a second


def step(
    state: np.ndarray,
    action: np.ndarray,
    parameters: np.ndarray,
    rng: np.random.Generator,
    observation: np.ndarray,
) -> tuple[float, bool]:
    force, load, cable = action[0], state[LOAD_MASS], state[CABLE]
    for _ in range(SUBSTEPS):
        sin, cos = math.sin(state[ANGLE]), math.cos(state[ANGLE])
        pull = load * sin * (GRAVITY * cos + cable * state[SPIN] ** 2)
        push = force - state[FRICTION] * state[SPEED]
        acceleration = (push + pull) / (TROLLEY_MASS + load * sin**2)
        state[SPEED] += SECONDS / SUBSTEPS * acceleration
        state[SPIN] -= SECONDS / SUBSTEPS * (acceleration * cos + GRAVITY * sin) / cable
        state[POSITION] += SECONDS / SUBSTEPS * state[SPEED]
        state[ANGLE] += SECONDS / SUBSTEPS * state[SPIN]
    observation[0], observation[1], observation[2] = state[POSITION], state[ANGLE], force
    sway = cable * math.sin(state[ANGLE])
    return -abs(state[POSITION] + sway) - abs(sway), False


class GantryCrane(rollyard.CompiledEnv):
    """Each step costs the load's distance from the target plus its sway, in metres.

    Speeds are hidden, and so are the load's mass, the cable's length and the friction, which are
    drawn anew for each episode. A policy has to infer them from how the crane has moved.
    """

    def __init__(
        self, load_mass: tuple[float, float] = (20, 400), cable: tuple[float, float] = (1, 5)
    ) -> None:
        super().__init__(
            observation_space=spaces.Box(-np.inf, np.inf, (3,)),
            action_space=spaces.Box(-MAX_FORCE, MAX_FORCE, (1,)),
            state_size=7,
            reset=reset,
            step=step,
            parameters=[*load_mass, *cable],
            max_episode_steps=60,
        )


class AntiSway:
    """PD control of position and angle. The gains minimise the mean cost of the default crane."""

    GAINS = (-237.0, 322.0, -415.0, -172.0)

    def __init__(self) -> None:
        self.before: np.ndarray | None = None

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        now = observation[:2]
        rates = (now - (now if self.before is None else self.before)) / SECONDS
        self.before = now
        return np.clip([np.dot(self.GAINS, [*now, *rates])], -MAX_FORCE, MAX_FORCE)
