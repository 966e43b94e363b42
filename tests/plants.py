"""Envs with costs and hidden physics, whose best policies can be worked out by hand."""

import gymnasium
import numpy as np
from gymnasium import spaces

from rollyard import CompiledEnv
from tests.games import Simultaneous

STEPS = 10
SHARE = spaces.Box(0.0, 1.0, (1,))


class Offers(gymnasium.Env):
    """Taking an offer pays its worth, from 0 to 1, and costs `price`.

    With a budget of five prices an episode, the best policy takes those above a half: 3.75.
    """

    observation_space, action_space = SHARE, spaces.Discrete(2)

    def __init__(self, price=1.0):
        self.price = price

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.offer(), {}

    def offer(self):
        self.worth = self.np_random.random()
        return np.float32([self.worth])

    def step(self, action):
        self.time += 1
        reward, info = self.worth * action, {"cost": self.price * action}
        return self.offer(), reward, self.time == STEPS, False, info


def _start(state, parameters, rng, observation):
    observation[0] = rng.random()


def _push(state, action, parameters, rng, observation):
    state[0], state[1] = parameters[0] * action[0] ** 2, parameters[0]
    observation[0] = rng.random()
    return action[0], False


class Throttle(CompiledEnv):
    """The action is the reward, and its square costs. At a cost of 2.5 `drag`, the best is 5."""

    def __init__(self, drag=1.0):
        super().__init__(
            observation_space=SHARE,
            action_space=SHARE,
            state_size=2,
            reset=_start,
            step=_push,
            parameters=[drag],
            max_episode_steps=STEPS,
            info={"cost": 0, "drag": 1},
        )


class Pumps(Simultaneous):
    """Two throttles, each paid for its own action."""

    sees = does = SHARE

    def __init__(self):
        self.possible_agents = ["left", "right"]

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.each(np.zeros(1, np.float32)), self.each({})

    def step(self, actions):
        self.time += 1
        total = sum(float(action[0]) for action in actions.values())
        infos = {agent: {"cost": float(action[0]) ** 2} for agent, action in actions.items()}
        results = np.float32([self.time / STEPS]), total / 2, self.time == STEPS, False
        results = [self.each(result) for result in results]
        self.agents = [] if self.time == STEPS else self.agents
        return *results, infos


class Lottery(gymnasium.Env):
    """Each step pays a large hidden `prize`, plus 1 for repeating the cue."""

    observation_space = spaces.Dict(cue=SHARE, prize=spaces.Box(-100.0, 100.0, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.prize = self.np_random.integers(2), self.np_random.uniform(-100, 100)
        self.seen = {"cue": np.float32([self.cue]), "prize": np.float32([self.prize])}
        return self.seen, {}

    def step(self, action):
        return self.seen, self.prize + (action == self.cue), True, False, {}


class Crib(Lottery):
    """The field `prize` gives away the one action that pays."""

    action_space = SHARE

    def step(self, action):
        return self.seen, -abs(action[0] - (self.prize > 0)), True, False, {}


class Spring(gymnasium.Env):
    """It pays its stiffness once, and has no `configure`."""

    observation_space, action_space = SHARE, spaces.Discrete(2)

    def __init__(self, stiffness=1.0, coils=1, size=1):
        if stiffness <= 0:
            raise ValueError("a spring must be stiff")
        self.stiffness, self.coils = stiffness, coils
        self.observation_space = spaces.Box(0.0, 1.0, (size,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.low, {"length": 2 * self.coils}

    def step(self, action):
        return self.observation_space.low, self.stiffness, True, False, {"load": self.coils}


class Motor(Spring):
    """It pays its gain times its lag."""

    def __init__(self, motor=None):
        super().__init__()
        self.configure(motor=motor or {})

    def configure(self, **values):
        motor = {"gain": 1, "lag": 1} | values.get("motor", {})
        self.stiffness = motor["gain"] * motor["lag"]


class Flicker(gymnasium.Env):
    """It pays a little for following a target that jumps between 0 and 1 at each step."""

    observation_space = action_space = SHARE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = -(float(action[0] - self.time % 2) ** 2)
        self.time += 1
        return np.float32([self.time % 2]), reward, self.time == STEPS, False, {}
