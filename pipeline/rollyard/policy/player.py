"""An exported network acting in a batch of episodes."""

from typing import Any, Protocol

import numpy as np

from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.inputs import History, Inputs


class ExportedNetwork(Protocol):
    """A network without its critic. `head` says how its outputs become decisions.

    "distribution": logits and the means of normal distributions.
    "squashed": the same, and continuous decisions then pass through tanh.
    "recalled": a distribution, and the decisions are written to the end of the memory.
    "values": what each action is worth, so there is nothing to sample.
    """

    head: str
    tensors: dict[str, np.ndarray]
    files: dict[str, bytes]  # source code
    frames: int
    memory_width: int

    def describe(self) -> dict[str, Any]: ...

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Each choice's scores and then means, and log deviations. It advances the memory."""


class Player:
    """`latest` is where each step's observations and masks are written."""

    def __init__(self, network: ExportedNetwork, decoder: ActionDecoder, latest: Inputs) -> None:
        self._network, self._decoder = network, decoder
        self._history = History(latest, network.frames, network.memory_width)
        self._rows = len(latest.features)

    @property
    def shown(self) -> Inputs:
        """The stacked frames and the memory of each row."""
        return self._history.inputs

    def outputs(self, is_first_step: bool) -> tuple[np.ndarray, np.ndarray]:
        self._history.advance(np.full(self._rows, is_first_step))
        return self._network(self._history.inputs)

    def decide(self, is_first_step: bool, rng: np.random.Generator | None = None) -> np.ndarray:
        """[rows, actions] values: the most likely ones, or with `rng` sampled ones."""
        return self._values(*self.outputs(is_first_step), self._history.inputs, rng)

    def decide_for(
        self, rows: np.ndarray, starts: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """`decide` for the `rows` that are true. Each of them that `starts` begins an episode."""
        self._history.advance(starts & rows, rows)
        inputs = self._history.inputs.at(rows)
        values = self._values(*self._network(inputs), inputs, rng)
        self._history.inputs.memory[rows] = inputs.memory
        return values

    def _values(
        self,
        outputs: np.ndarray,
        log_std: np.ndarray,
        inputs: Inputs,
        rng: np.random.Generator | None,
    ) -> np.ndarray:
        decoder, head = self._decoder, self._network.head
        if rng is not None and head != "values":
            scores, means = np.split(outputs, [decoder.num_options], axis=1)
            # The largest of logits plus Gumbel noise is a sample from their softmax.
            outputs = np.hstack([rng.gumbel(scores), rng.normal(means, np.exp(log_std))])
        raw_actions = decided(decoder, head, outputs, inputs.masks)
        if head == "recalled":
            inputs.memory[:, -decoder.size :] = raw_actions
        return decoder.to_values(raw_actions)


def decided(
    decoder: ActionDecoder, head: str, outputs: np.ndarray, masks: np.ndarray
) -> np.ndarray:
    raw_actions = decoder.best_decisions(outputs, masks)
    if head == "squashed":
        amounts = raw_actions[:, len(decoder.choices) :]
        np.tanh(amounts, out=amounts)
    return raw_actions
