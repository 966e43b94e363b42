"""A rollout's Q-learning updates in one compiled call, since they can take only microseconds each.

It gives the same weights as the loop in `Updater.update`, for uniform draws and no noisy layers.
"""

from typing import NamedTuple

import numpy as np

from rollyard.algorithms.off_policy.compiled.action_values import QLearning, q_learning_gradient
from rollyard.algorithms.off_policy.replay import Minibatch, Returns, Rings, fill_minibatch
from rollyard.algorithms.off_policy.variant import GRAD_NORM
from rollyard.kernels import kernel, specialize
from rollyard.nn.adam import AdamState, compiled_adam_step

# A call holds a random number for each row of its updates, and cannot be interrupted.
_MOST_ROWS = 2**14


class _Learning(NamedTuple):
    model: QLearning
    first_moment: np.ndarray
    second_moment: np.ndarray
    rings: Rings
    batch: Minibatch
    no_noise: np.ndarray
    order: np.ndarray
    errors: np.ndarray
    single_steps: int = 0  # for a literal, numba would compile `fill_minibatch` a second time


class RepeatedQLearning:
    def __init__(self, model: QLearning, adam: AdamState, rings: Rings, batch: Minibatch) -> None:
        self._adam, size = adam, len(batch.rows)
        moments = adam.first_moment.numpy(), adam.second_moment.numpy()
        scratch = np.zeros((2, 0), np.float32), np.arange(size), np.zeros(size, np.float32)
        self._learning = _Learning(model, *moments, rings, batch, *scratch)
        examples = np.zeros((1, 1)), Returns(), np.zeros(1, bool), 1.0, 1.0, 1
        self._learn = specialize(_learn, self._learning, *examples)

    def learn(
        self,
        copies: list[bool],
        rng: np.random.Generator,
        returns: Returns,
        lr: float,
        limit: float,
    ) -> None:
        """One update for each of `copies`, which says if the target network is then copied."""
        size = len(self._learning.order)
        at_once = max(_MOST_ROWS // size, 1)
        for start in range(0, len(copies), at_once):
            part = np.array(copies[start : start + at_once])
            uniforms = rng.random((len(part), size))
            self._learn(self._learning, uniforms, returns, part, lr, limit, self._adam.steps)
            self._adam.steps += len(part)


@kernel
def _learn(
    learning: _Learning,
    uniforms: np.ndarray,
    returns: Returns,
    copies: np.ndarray,
    lr: float,
    limit: float,
    steps: int,
) -> None:
    model, first, second, rings, batch, no_noise, order, errors, single_steps = learning
    for update in range(len(copies)):
        fill_minibatch(rings, uniforms[update], returns, single_steps, batch)
        q_learning_gradient(model, batch, no_noise, order, errors)
        model.diagnostics[GRAD_NORM] = compiled_adam_step(
            model.weights, model.gradient, first, second, lr, limit, steps + update + 1
        )
        if copies[update]:
            for i in range(len(model.weights)):
                model.target_weights[i] = model.weights[i]
