"""Choosing which transmitters may send at once, on a graph of conflicts, and a greedy rule to beat.

rollyard train tuning/transmitters.yaml
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

CONFLICTS = 4  # of each transmitter, on average


class Transmitters(gymnasium.Env[spaces.GraphInstance, int]):
    """A maximum weight independent set. A node has its traffic, and an edge is a conflict.

    The action lets one node send, which earns its traffic. That node and its neighbours then leave
    the graph, and the rest are numbered anew.
    """

    def __init__(self, nodes: int = 20) -> None:
        self.nodes = nodes
        self.observation_space = spaces.Graph(spaces.Box(0.0, 1.0, (1,)), None)
        self.action_space = spaces.Discrete(nodes)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.traffic = self.np_random.uniform(0.2, 1, (self.nodes, 1)).astype(np.float32)
        draws = self.np_random.random((self.nodes, self.nodes))
        self.conflicts = np.triu(draws < CONFLICTS / (self.nodes - 1), 1)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, stays = (
            float(self.traffic[action, 0]),
            ~(self.conflicts[action] | self.conflicts[:, action]),
        )
        stays[action] = False
        self.traffic, self.conflicts = self.traffic[stays], self.conflicts[stays][:, stays]
        return self._observe(), reward, not stays.any(), False, {}

    def _observe(self) -> spaces.GraphInstance:
        return spaces.GraphInstance(self.traffic, None, np.argwhere(self.conflicts))


def most_traffic_for_its_conflicts(graph: spaces.GraphInstance) -> int:
    """GWMIN2 of Sakai, Togasaki and Yamazaki (2003): a node's share of the traffic around it."""
    traffic, links = graph.nodes[:, 0], np.asarray(graph.edge_links)
    around = traffic.copy()
    np.add.at(around, links, traffic[links[:, ::-1]])
    return int(np.argmax(traffic / around))
