"""The exported networks of AlphaZero and MuZero. They act in numpy, in self-play too.

Rewards and values are in units of a typical reward, and a network gives their `symlog`.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rollyard.core.errors import InputError
from rollyard.environment.spaces.inputs import OBSERVATION_CLIP, Inputs

if TYPE_CHECKING:
    from rollyard.tree_search.rules import Rules
    from rollyard.tree_search.tree import Searched

LAYER_NORM_EPSILON = 1e-5
# What may follow a move: the rival's turn, the end, or the same player's turn.
SIGNS = np.array([-1, 0, 1], np.float32)
_LARGEST_SYMLOG = 30


def symexp(x: np.ndarray) -> np.ndarray:
    expanded: np.ndarray = np.copysign(np.expm1(np.minimum(np.abs(x), _LARGEST_SYMLOG)), x)
    return expanded


@dataclass
class SearchingNetwork:
    """`tensors`: observation_mean, observation_std, and PART.LAYER.weight and .bias of each MLP."""

    kind: ClassVar[str]

    tensors: dict[str, np.ndarray]
    activation: str
    gamma: float
    reward_scale: float
    simulations: int
    considered_actions: int
    head: str = field(default="values", init=False)
    frames: int = field(default=1, init=False)
    memory_width: int = field(default=0, init=False)
    files: dict[str, bytes] = field(default_factory=dict, init=False)

    def describe(self) -> dict[str, Any]:
        names = "activation", "gamma", "reward_scale", "simulations", "considered_actions"
        return {"kind": self.kind} | {name: getattr(self, name) for name in names}

    def normalized(self, features: np.ndarray) -> np.ndarray:
        x = (features - self.tensors["observation_mean"]) / self.tensors["observation_std"]
        clipped: np.ndarray = x.clip(-OBSERVATION_CLIP, OBSERVATION_CLIP, out=x)
        return clipped

    def _predict(self, x: np.ndarray, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The logits and the values."""
        outputs = self._run("prediction", x)
        logits = outputs[:, :-1] if masks is None else np.where(masks, outputs[:, :-1], -np.inf)
        return logits, symexp(outputs[:, -1])

    def _run(self, part: str, x: np.ndarray) -> np.ndarray:
        index = 0
        while (weight := self.tensors.get(f"{part}.{index}.weight")) is not None:
            if index:
                x = np.tanh(x, out=x) if self.activation == "tanh" else np.maximum(x, 0, out=x)
            x = x @ weight.T
            x += self.tensors[f"{part}.{index}.bias"]
            index += 1
        return x


@dataclass
class AlphaZeroNetwork(SearchingNetwork):
    """A network that is scored as it is deployed: with the live env only if it `needs_env`.

    Attributes:
        board: the settings of a game that it can search in from the observation alone.
        needs_env: whether it searches in the env. With None, it does so only where it has one.
    """

    kind = "alphazero"

    board: list[int] | None = None
    needs_env: bool | None = None

    def describe(self) -> dict[str, Any]:
        added = {"board": self.board, "needs_env": self.needs_env}
        return super().describe() | ({} if self.needs_env is None else added)

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        if self.board is not None:
            from rollyard.tree_search.rules import rules_on  # imports numba

            rules = rules_on(self.board, inputs)
            return _as_scores(self.search(inputs, np.zeros(inputs.masks.shape), rules))
        if self.needs_env:
            raise InputError(
                "This policy was scored with a search in the live env (params.play_with_env), so "
                "call act(..., env=env). To serve one, train without that setting, or with muzero."
            )
        return self._predict(self.normalized(inputs.features), inputs.masks)[0], np.zeros(0)

    def search(self, inputs: Inputs, gumbel: np.ndarray, rules: "Rules") -> "Searched":
        from rollyard.tree_search.tree import Nodes, search  # imports numba

        def expand(node: int, parents: np.ndarray, actions: np.ndarray) -> Nodes:
            seen, rewards, signs = rules.move(node, parents, actions)
            logits, values = self._predict(self.normalized(seen.features), seen.masks)
            return Nodes(logits, values, rewards / self.reward_scale, self.gamma * signs)

        root = self._predict(self.normalized(inputs.features), inputs.masks)
        return search(*root, expand, self.simulations, self.considered_actions, gumbel)


class MuZeroNetwork(SearchingNetwork):
    """The dynamics give the next latent state, the reward, and a logit for each of `SIGNS`."""

    kind = "muzero"

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        return _as_scores(self.search(inputs, np.zeros(inputs.masks.shape)))

    def search(self, inputs: Inputs, gumbel: np.ndarray) -> "Searched":
        from rollyard.tree_search.tree import Nodes, search  # imports numba

        first = _layer_norm(self._run("representation", self.normalized(inputs.features)))
        (games, width), options = first.shape, np.arange(gumbel.shape[1])
        states = np.empty((self.simulations + 1, games, width), np.float32)
        states[0] = first

        def expand(node: int, parents: np.ndarray, actions: np.ndarray) -> Nodes:
            before = states[parents, np.arange(games)]
            outputs = self._run("dynamics", np.hstack([before, actions[:, None] == options]))
            states[node] = _layer_norm(before + outputs[:, :width])
            scores = outputs[:, width + 1 :]
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            discounts = self.gamma * (odds @ SIGNS) / odds.sum(axis=1)
            return Nodes(*self._predict(states[node], None), symexp(outputs[:, width]), discounts)

        root = self._predict(first, inputs.masks)
        return search(*root, expand, self.simulations, self.considered_actions, gumbel)


SEARCHING_NETWORKS: dict[str, type[AlphaZeroNetwork | MuZeroNetwork]] = {
    "alphazero": AlphaZeroNetwork,
    "muzero": MuZeroNetwork,
}


def _as_scores(searched: "Searched") -> tuple[np.ndarray, np.ndarray]:
    is_chosen = searched.actions[:, None] == np.arange(searched.policies.shape[1])
    return is_chosen.astype(np.float32), np.zeros(0)


def _layer_norm(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(axis=1, keepdims=True)
    x /= np.sqrt(np.square(x).mean(axis=1, keepdims=True) + LAYER_NORM_EPSILON)
    return x
