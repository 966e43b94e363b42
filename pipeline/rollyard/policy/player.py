"""An exported network acting in a batch of episodes."""

from itertools import pairwise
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
        self._network, self._decoder = network, decoder.fitting(latest.masks)
        self._history = History(latest, network.frames, network.memory_width)
        self._rows, self._outputs = len(latest.features), np.zeros(0)

    @property
    def shown(self) -> Inputs:
        """The stacked frames and the memory of each row."""
        return self._history.inputs

    def use_masks(self, masks: np.ndarray) -> None:
        """From now on these are the latest, which have room for another number of items."""
        self._decoder, self._history.inputs = (
            self._decoder.fitting(masks),
            self.shown._replace(masks=masks),
        )

    def outputs(self, is_first_step: bool) -> tuple[np.ndarray, np.ndarray]:
        self._history.advance(np.full(self._rows, is_first_step))
        return self._network(self._history.inputs)

    def peek(self, is_first_step: bool) -> np.ndarray:
        """The scores and means of the next decision, with the frames and the memory left alone."""
        before = self.shown.map(np.copy)
        outputs, _ = self.outputs(is_first_step)
        self.shown.put(slice(None), before)
        return outputs

    def probabilities(self, is_sampled: bool) -> np.ndarray:
        """[rows, options]: those with which the latest `decide` has made its choices."""
        return option_probabilities(self._decoder, self._outputs, self.shown.masks, is_sampled)

    def decide(self, is_first_step: bool, rng: np.random.Generator | None = None) -> np.ndarray:
        """[rows, actions] values: the most likely ones, or with `rng` sampled ones."""
        self._outputs, log_std = self.outputs(is_first_step)
        return self._values(self._outputs, log_std, self._history.inputs, rng)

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


def option_probabilities(
    decoder: ActionDecoder, outputs: np.ndarray, masks: np.ndarray, is_sampled: bool
) -> np.ndarray:
    """[rows, options]. Those of each choice add up to one."""
    if not is_sampled:
        best = decoder.encoded(decoder.best_decisions(outputs, masks))
        return best[:, : decoder.num_options].astype(float)
    scores = np.where(masks, outputs[:, : decoder.num_options].astype(float), -np.inf)
    for start, stop in pairwise(decoder.option_starts.tolist()):
        powers = np.exp(scores[:, start:stop] - scores[:, start:stop].max(axis=1, keepdims=True))
        scores[:, start:stop] = powers / powers.sum(axis=1, keepdims=True)
    return scores


def probability_of(
    decoder: ActionDecoder, probabilities: np.ndarray, raw_actions: np.ndarray
) -> np.ndarray:
    """Of all the choices of each row together, from those of the options."""
    options = decoder.options_taken(raw_actions)
    return np.asarray(np.take_along_axis(probabilities, options, axis=1).prod(axis=1))
