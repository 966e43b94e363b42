"""Envs whose agents come back, wait, are paid after they have left, or are listed nowhere."""

import uuid

import numpy as np
from gymnasium import spaces

from tests.games import CLOCK, Simultaneous


def clock(time):
    return np.full(1, time, np.float32)


class Fuses(Simultaneous):
    """Each action pays 1 for 6 steps. A fuse blows at its `times`, and stays in `agents`.

    With `is_final` it then stays terminated, and otherwise it is replaced at once.
    """

    def __init__(self, times=((2, 3), (3,)), is_final=False, empties=True):
        self.possible_agents = [f"fuse_{index}" for index in range(len(times))]
        self.times, self.is_final, self.empties = times, is_final, empties

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.each(clock(0)), self.each({})

    def step(self, actions):
        self.time += 1
        blown = {
            agent: self.time in (6, *times) or (self.is_final and self.time > min(times, default=6))
            for agent, times in zip(self.agents, self.times, strict=True)
        }
        rewards = {agent: float(agent in actions) for agent in self.agents}
        result = self.each(clock(self.time)), rewards, blown, self.each(False), self.each({})
        self.agents = [] if self.time == 6 and self.empties else self.agents
        return result


class Cranes(Simultaneous):
    """The `quick` crane lifts at every step, and the `slow` one at every third. A lift pays 1."""

    does = spaces.Discrete(2, start=5)
    sees = spaces.Dict(time=CLOCK, action_mask=spaces.MultiBinary(2))
    possible_agents = ("quick", "slow")

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), self.each({})

    def observe(self):
        masks = {"quick": [0, 1], "slow": [0, int(self.time % 3 == 0)]}
        return {a: {"time": clock(self.time), "action_mask": np.int8(masks[a])} for a in masks}

    def step(self, actions):
        assert actions == {"quick": 6, "slow": 5 if self.time % 3 else 6}
        self.time += 1
        is_over, rewards = self.time == 6, {agent: actions[agent] - 5 for agent in actions}
        result = self.observe(), rewards, self.each(is_over), self.each(False), self.each({})
        self.agents = [] if is_over else self.agents
        return result


class Royalties(Simultaneous):
    """The `author` leaves at step 1, and step t still pays it t. The `shop` closes at step 4."""

    possible_agents = ("author", "shop")

    def __init__(self, is_cut=False):
        self.is_cut = is_cut

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.each(clock(0)), self.each({})

    def step(self, actions):
        self.time += 1
        ends = {agent: self.time == (1 if agent == "author" else 4) for agent in self.agents}
        flags = (self.each(False), ends) if self.is_cut else (ends, self.each(False))
        result = self.each(clock(self.time)), {"author": self.time}, *flags, self.each({})
        self.agents = [agent for agent in self.agents if not ends[agent]]
        return result


def clinic(config):
    """A patient with a new UUID comes at each of 6 steps and stays for `stay`, beside one nurse.

    At each step, each is paid 1 for answering with the number that it is shown.
    """
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Clinic(MultiAgentEnv):
        observation_space = action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.rng, self.time, self.leaves = np.random.default_rng(seed), 0, {"nurse": 99}
            return self.observe(), {}

        def observe(self):
            if self.time < 6:
                self.leaves[f"patient-{uuid.uuid4()}"] = self.time + config.get("stay", 2)
            present = [agent for agent, time in self.leaves.items() if time > self.time]
            self.shown = {agent: int(self.rng.integers(2)) for agent in present}
            return self.shown

        def step(self, actions):
            assert actions.keys() == self.shown.keys()
            self.time += 1
            rewards = {agent: float(actions[agent] == self.shown[agent]) for agent in actions}
            ends = {agent: self.leaves[agent] == self.time for agent in actions}
            is_over = len(self.observe()) == 1
            return self.shown, rewards, ends | {"__all__": is_over}, {"__all__": False}, {}

    return Clinic()


def numbered_spaces(config):
    """Only the keys of its spaces name its agents. Each is paid its action."""
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class NumberedSpaces(MultiAgentEnv):
        observation_space = spaces.Dict({7: CLOCK, 10: spaces.Discrete(2)})
        action_space = spaces.Dict({7: spaces.Discrete(2), 10: spaces.Discrete(4)})

        def reset(self, *, seed=None, options=None):
            return {7: clock(0), 10: 1}, {}

        def step(self, actions):
            return {}, {7: actions[7], 10: actions[10]}, {"__all__": True}, {"__all__": False}, {}

    return NumberedSpaces()


def auction(config):
    """Two bidders with new numbers in each episode. The higher bid takes 1 from the other."""
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Auction(MultiAgentEnv):
        observation_space, action_space = CLOCK, spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            self.names = [f"bidder_{2 * seed + index}" for index in range(2)]
            return dict.fromkeys(self.names, clock(0)), {}

        def step(self, actions):
            lead = float(np.sign(actions[self.names[0]] - actions[self.names[1]]))
            rewards = dict(zip(self.names, (lead, -lead), strict=True))
            return {}, rewards, {"__all__": True}, {"__all__": False}, {}

    return Auction()
