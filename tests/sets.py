"""Envs whose observations have sets, and whose best policies are known."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.games import Simultaneous

ITEM = spaces.Box(-np.inf, np.inf, (2,))
ITEMS = spaces.Sequence(ITEM, stack=True)


class Largest(gymnasium.Env):
    """Picking the item whose first number is the largest pays 1. It lasts three steps."""

    def __init__(self, fewest=2, most=6, form="stacked", room=None):
        self.fewest, self.most, self.form, self.room = fewest, most, form, room or most
        rows, flags = spaces.Box(-np.inf, np.inf, (self.room, 2)), spaces.MultiBinary(self.room)
        self.observation_space = {
            "stacked": ITEMS,
            "dicts": spaces.Sequence(spaces.Dict(a=spaces.Box(-9, 9, ()), b=spaces.Discrete(2))),
            "zeros": rows,
            "flagged": spaces.Dict(rows=rows, here=flags),
        }[form]
        self.action_space = spaces.Discrete(self.room)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        count = self.np_random.integers(self.fewest, self.most + 1)
        items = np.float32(self.np_random.uniform(1, 2, (count, 2)))
        self.best = int(items[:, 0].argmax()) if count else 0
        if self.form == "stacked":
            return items
        if self.form == "dicts":
            return tuple({"a": a, "b": int(b > 1.5)} for a, b in items)
        places = self.np_random.permutation(self.room)[:count]
        rows = np.full((self.room, 2), np.nan if self.form == "flagged" else 0, np.float32)
        rows[places], self.best = items, places[self.best]
        return rows if self.form == "zeros" else {"rows": rows, "here": np.int8(rows[:, 0] > 0)}

    def step(self, action):
        self.time, reward = self.time + 1, float(action == self.best)
        return self.observe(), reward, False, self.time == 3, {}


class NotTheLargest(Largest):
    """The mask forbids the largest item, and the second largest pays."""

    def observe(self):
        items = super().observe()
        self.mask = np.arange(self.room) < len(items)
        self.mask[self.best], self.best = False, items[:, 0].argsort()[-2]
        return items

    def action_masks(self):
        return self.mask

    def step(self, action):
        assert self.mask[action]
        return super().step(action)


class Average(Largest):
    """The action should be the mean of the items' first numbers."""

    def __init__(self):
        super().__init__(1, 3)
        self.action_space = spaces.Box(1.0, 2.0, (1,))

    def observe(self):
        self.items = super().observe()
        return self.items

    def step(self, action):
        reward = -abs(action[0] - self.items[:, 0].mean())
        return self.observe(), reward, True, False, {}


class Neighbour(gymnasium.Env):
    """In a ring, the node that the marked one points to pays 1. Only the edges tell which."""

    observation_space = spaces.Graph(spaces.Discrete(2), None)

    def __init__(self, nodes=5):
        self.nodes, self.action_space = nodes, spaces.Discrete(nodes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        ring = self.np_random.permutation(self.nodes)
        links, self.best = np.stack([ring, np.roll(ring, -1)], axis=1), ring[1]
        self.graph = spaces.GraphInstance(np.int64(np.arange(self.nodes) == ring[0]), None, links)
        return self.graph, {}

    def step(self, action):
        return self.graph, float(action == self.best), True, False, {}


class Pickers(Simultaneous):
    """Each of two agents plays `Largest` on items of its own, and both get the mean."""

    sees, does = spaces.Dict(items=ITEMS, time=spaces.Box(0, 3, (1,))), spaces.Discrete(6)

    def __init__(self):
        self.own = {"first": Largest(), "second": Largest()}
        self.possible_agents = list(self.own)

    def shown(self, items):
        return {
            agent: {"items": each, "time": np.float32([self.own[agent].time])}
            for agent, each in zip(self.own, items, strict=True)
        }

    def reset(self, seed=None, options=None):
        self.agents = list(self.own)
        items = [env.reset(seed=seed + n)[0] for n, env in enumerate(self.own.values())]
        return self.shown(items), self.each({})

    def step(self, actions):
        items, rewards, _, ends, _ = zip(
            *(self.own[a].step(actions[a]) for a in self.own), strict=True
        )
        results = list(map(self.each, (np.mean(rewards), False, ends[0], {})))
        self.agents = [] if ends[0] else self.agents
        return self.shown(items), *results
