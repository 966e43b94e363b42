"""Equals `TorchEngine`, with the gradients of `losses.py` written out around compiled MLPs."""

from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from rollyard.algorithms.offline.losses import LOG_WEIGHT_RANGE, TINY, Judgement, Minibatch
from rollyard.algorithms.offline.network import OfflineNetwork
from rollyard.algorithms.offline.params import BCParams, CQLParams, IQLParams, MarwilParams
from rollyard.nn.compiled.mlp import MlpPasses
from rollyard.nn.distribution import HALF_LOG_TAU, MASKED_LOGIT


class CompiledEngine:
    def __init__(
        self,
        network: OfflineNetwork,
        target: OfflineNetwork,
        params: BCParams,
        gradient: Tensor,
        candidates: int,
    ) -> None:
        rows = params.minibatch_size
        self._params: Any = params
        self._gradient, self._log_std = gradient.numpy(), network.log_std.detach().numpy()
        self._choices = [slice(*ends) for ends in pairwise(network.decoder.option_starts.tolist())]
        self._num_options = network.decoder.num_options
        self._actor = MlpPasses(network, network.actor, rows)
        self._value = [MlpPasses(network, each, rows) for each in network.value]
        self._q = [MlpPasses(network, each, candidates * rows) for each in network.q_networks]
        self._target_q = [MlpPasses(target, each, rows) for each in target.q_networks]
        judges = {MarwilParams: self._marwil, IQLParams: self._iql, CQLParams: self._cql}
        self._judge = judges.get(type(params), self._cloning)
        self._diagnostics: list[float] = []

    def actor_outputs(self, features: np.ndarray) -> np.ndarray:
        return self._actor.forward(features).copy()

    def differentiate(self, batch: Minibatch) -> None:
        judged = self._judge(batch)
        actor_loss = self._imitate(batch, judged.weights / judged.weights.sum())
        self._diagnostics = [actor_loss, *judged[1:]]

    def diagnostics(self) -> list[float]:
        return list(map(float, self._diagnostics))

    def _imitate(self, batch: Minibatch, weights: np.ndarray) -> float:
        """The actor's loss, for weights that add up to one."""
        outputs, loss = self._actor.forward(batch.features), 0.0
        # With the rows on the last axis, numpy's sums over the outputs vectorise.
        outputs, actions = outputs.T.copy(), batch.actions.transpose(0, 2, 1)
        by_outputs, weights = np.empty_like(outputs), weights[:, None]
        for options in self._choices:
            logits = np.where(batch.masks.T[options], outputs[options], np.float32(MASKED_LOGIT))
            logits -= logits.max(axis=0)
            log_probabilities = logits - np.log(np.exp(logits).sum(axis=0))
            taken = (weights * actions[:, options]).sum(axis=0)
            by_outputs[options] = weights.sum(axis=0) * np.exp(log_probabilities) - taken
            loss -= np.vdot(taken, log_probabilities)
        if count := len(self._log_std):
            amounts, precision = slice(self._num_options, None), np.exp(-2 * self._log_std)
            errors = outputs[amounts] - actions[:, amounts]
            weighted = weights * errors * precision[:, None]
            by_outputs[amounts] = weighted.sum(axis=0)
            squares = np.einsum("kar,kar->a", weighted, errors)
            self._gradient[:count] = 1 - squares
            loss += 0.5 * squares.sum() + self._log_std.sum() + count * HALF_LOG_TAU
        self._actor.backward(by_outputs.T, self._gradient)
        return loss

    def _cloning(self, batch: Minibatch) -> Judgement:
        return Judgement(np.ones((1, len(batch.rewards)), np.float32), 0.0, 0.0)

    def _marwil(self, batch: Minibatch) -> Judgement:
        (value,), returns = self._value, self._targets(batch)
        values = value.forward(batch.features)[:, 0].copy()
        advantages = returns - values
        value.backward(-advantages[:, None] / len(values), self._gradient)
        loss = 0.5 * advantages @ advantages / len(values)
        return Judgement(self._capped_weights(advantages), loss, values.mean())

    def _iql(self, batch: Minibatch) -> Judgement:
        (value,), targets, expectile = self._value, self._targets(batch), self._params.expectile
        inputs, rows = _beside(batch.features, batch.actions), len(targets)
        advantages = np.minimum(*_outputs(self._target_q, inputs))
        advantages -= value.forward(batch.features)[:, 0]
        pulls = advantages * np.where(advantages < 0, 1 - expectile, expectile) / rows
        value.backward(-2 * pulls[:, None], self._gradient)
        q_values = _outputs(self._q, inputs)
        errors = q_values - targets
        for q_network, own in zip(self._q, errors, strict=True):
            q_network.backward(own[:, None] / rows, self._gradient)
        loss = pulls @ advantages + 0.5 * np.vdot(errors, errors) / rows
        return Judgement(self._capped_weights(advantages), loss, q_values.sum() / q_values.size)

    def _cql(self, batch: Minibatch) -> Judgement:
        rows, conservatism = len(batch.rewards), self._params.conservatism
        later = _outputs(self._target_q, _beside(batch.next_features, batch.next_actions[None]))
        q_values = _outputs(self._q, _beside(batch.features, batch.actions)).reshape(2, -1, rows)
        logged = q_values[:, 0]
        errors = logged - (batch.rewards + batch.discounts * later.min(axis=0))
        shares, soft_maxima = _softmax(q_values)
        by_values = conservatism * shares
        by_values[:, 0] += errors - conservatism
        for q_network, own in zip(self._q, by_values, strict=True):
            q_network.backward(own.reshape(-1, 1) / rows, self._gradient)
        lowest = q_values.min(axis=0)
        weights, _ = _softmax(self._preferences(lowest - lowest.mean(axis=0)))
        loss = 0.5 * np.vdot(errors, errors) + conservatism * (soft_maxima - logged).sum()
        return Judgement(weights, loss / rows, logged.mean())

    def _targets(self, batch: Minibatch) -> np.ndarray:
        if not batch.discounts.any():  # as in logs of single decisions
            return np.asarray(batch.rewards)
        later = self._value[0].forward(batch.next_features)[:, 0]
        return np.asarray(batch.rewards + batch.discounts * later)

    def _preferences(self, advantages: np.ndarray) -> np.ndarray:
        scale = self._params.beta
        if self._params.normalize_advantages:
            scale /= (float(np.vdot(advantages, advantages)) / advantages.size + TINY) ** 0.5
        return np.asarray(scale * advantages)

    def _capped_weights(self, advantages: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(self._preferences(advantages).clip(*LOG_WEIGHT_RANGE))[None])


def _beside(features: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """[candidates * rows, features + outputs]: the inputs of a Q-network."""
    width = features.shape[1]
    both = np.empty((*actions.shape[:2], width + actions.shape[2]), np.float32)
    both[..., :width], both[..., width:] = features, actions
    return both.reshape(-1, both.shape[2])


def _outputs(q_networks: list[MlpPasses], inputs: np.ndarray) -> np.ndarray:
    return np.array([q_network.forward(inputs)[:, 0] for q_network in q_networks])


def _softmax(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The softmax and the log-sum-exp over the candidates of [..., candidates, rows]."""
    highest = values.max(axis=-2, keepdims=True)
    powers = np.exp(values - highest)
    sums = powers.sum(axis=-2, keepdims=True)
    return powers / sums, (highest + np.log(sums))[..., 0, :]
