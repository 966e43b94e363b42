"""Fitted Q evaluation (Le et al., 2019, arXiv:1903.08738), of the return over a logged episode.

The return is not discounted and ends with the episode, so the network is also given the time.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from rollyard.data.tables.logs import Logs
from rollyard.environment.spaces.inputs import OBSERVATION_CLIP
from rollyard.nn.adam import AdamState, CompiledAdam
from rollyard.nn.compiled.mlp import MlpPasses
from rollyard.nn.network import flattened
from rollyard.nn.normalizers import RunningMoments
from rollyard.nn.torso import DenseLayers
from rollyard.tasks.logs.overlap import Overlap, folds_of

_HIDDEN, _MINIBATCH, _LR, _WEIGHT_DECAY, _TAU = (64, 64), 128, 5e-3, 0.1, 0.1
_LEAST_UPDATES, _UPDATES_A_STEP, _MOST_UPDATES = 600, 120, 6000
_CHECKS, _ROWS_AT_ONCE = 10, 1024
_WEIGHT_RANGE = 0.3, 10.0
_ACTION_SCALE = 3.0  # an encoded action varies far less than a normalised feature


class ActionValues(NamedTuple):
    """For each row, from a network that was not fitted on its episode."""

    logged: np.ndarray  # of the logged action, with the new policy acting afterwards
    own: np.ndarray  # of the new policy's action
    error: float = 0.0  # the jackknife's standard error of the mean value of the first states


class _QNetwork:
    def __init__(self, inputs: int, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            layers = DenseLayers([inputs, *_HIDDEN, 1], "relu")
        self.weights = flattened(list(layers.parameters()))
        self.array, self.passes = self.weights.numpy(), MlpPasses(self, layers, _ROWS_AT_ONCE)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        parts = (inputs[first:][:_ROWS_AT_ONCE] for first in range(0, len(inputs), _ROWS_AT_ONCE))
        return np.concatenate([self.passes.forward(part)[:, 0].copy() for part in parts])


class _Steps(NamedTuple):
    logged: np.ndarray  # [rows, inputs], with the logged action
    own: np.ndarray  # with the new policy's
    rewards: np.ndarray
    goes_on: np.ndarray
    weights: np.ndarray

    def targets(self, network: _QNetwork, rows: np.ndarray) -> np.ndarray:
        goes_on = self.goes_on[rows]
        later = network(self.own[rows + goes_on]) if goes_on.any() else 0
        return np.asarray(self.rewards[rows] + goes_on * later)


def fitted_q(logs: Logs, overlap: Overlap) -> ActionValues:
    dataset, times, decoder = logs.steps, logs.times(), logs.layout.decoder
    goes_on, horizon = ~dataset.ends, int(times.max()) + 1
    # The network learns only what a value adds to the old policy's mean from that time on.
    later = logs.returns.repeat(logs.lengths) - _sums_before(logs)
    usual = np.bincount(times, later) / np.bincount(times)
    scale = float((later - usual[times]).std()) or 1.0
    rewards = dataset.rewards + goes_on * usual[times + goes_on] - usual[times]
    is_measured = np.asarray(~np.isin(dataset.features, (0, 1)).all(axis=0))
    mean, std = RunningMoments.of(dataset.features).normalizer(is_measured)
    features = ((dataset.features - mean) / std).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
    states = np.hstack([features, (times[:, None] - times.mean()) / (times.std() or 1)])
    logged, own = (
        np.hstack([states, _ACTION_SCALE * decoder.encoded(each)]).astype(np.float32)
        for each in (dataset.raw_actions, overlap.actions)
    )
    # What matters most is the value of the new policy's actions, which may be rare in the logs.
    weights = overlap.ratios.clip(*_WEIGHT_RANGE)
    steps = _Steps(logged, own, (rewards / scale).astype(np.float32), goes_on, weights)
    updates = _LEAST_UPDATES + _UPDATES_A_STEP * (horizon - 1) + len(times) // 50
    values, folds = np.zeros((2, len(times))), folds_of(logs)
    first_states, means = own[times == 0], []
    for fold in np.unique(folds).tolist():
        rows = np.flatnonzero(folds == fold)
        network = _fitted(
            steps, np.flatnonzero(folds != fold), rows, min(updates, _MOST_UPDATES), fold
        )
        values[:, rows] = network(logged[rows]), network(own[rows])
        means.append(scale * network(first_states).mean())
    of_logged, of_own = usual[times] + scale * values
    return ActionValues(of_logged, of_own, float(np.std(means)) * math.sqrt(len(means) - 1))


def _fitted(
    steps: _Steps, rows: np.ndarray, others: np.ndarray, updates: int, seed: int
) -> _QNetwork:
    """The target network, at the time when it fitted the `others` best."""
    network, target = (_QNetwork(steps.logged.shape[1], seed) for _ in range(2))
    adam, rng = AdamState.fresh(network.weights), np.random.default_rng(seed)
    optimizer, gradient = CompiledAdam(network.weights, adam), adam.gradient.numpy()
    others, least_error, best = others[: 8 * _ROWS_AT_ONCE], math.inf, target.array.copy()
    chances = steps.weights[rows] / steps.weights[rows].sum()
    for update, drawn in enumerate(rng.choice(rows, (updates, _MINIBATCH), p=chances)):
        lr, targets = _LR * (1 - update / updates), steps.targets(target, drawn)
        errors = network.passes.forward(steps.logged[drawn]) - targets[:, None]
        network.passes.backward(errors / _MINIBATCH, gradient)
        optimizer.step(lr, math.inf)
        network.array *= 1 - lr * _WEIGHT_DECAY
        target.array += _TAU * (network.array - target.array)
        if (updates - 1 - update) % (updates // _CHECKS) == 0:
            errors = target(steps.logged[others]) - steps.targets(target, others)
            error = float(steps.weights[others] @ np.square(errors))
            # Values of several steps need time to spread, during which the error may rise.
            if error < least_error * (1 + 0.05 * steps.goes_on.any()):
                least_error, best = min(error, least_error), target.array.copy()
    target.array[:] = best
    return target


def _sums_before(logs: Logs) -> np.ndarray:
    """Of the rewards of each row's episode, up to that row."""
    before = np.cumsum(logs.steps.rewards) - logs.steps.rewards
    return np.asarray(before - before[np.arange(len(before)) - logs.times()])
