"""The losses of the offline algorithms.

All four train the actor alike: it maximises the likelihood of some actions, each with a weight.
They differ in the critics that give those weights.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.offline.network import OfflineNetwork
from rollyard.algorithms.offline.params import CQLParams, CriticParams, IQLParams, MarwilParams

# No action is imitated more than a hundred times as much as one without an advantage.
LOG_WEIGHT_RANGE = -20.0, math.log(100)
TINY = 1e-12


class Minibatch(NamedTuple):
    """Arrays or tensors. The features are normalised, and the rewards scaled.

    The first of the candidates is the logged action, and only CQL has others. An encoded action
    has each choice as one-hot, followed by the continuous amounts.
    """

    features: Any  # [rows, features]
    masks: Any  # [rows, options]
    raw_actions: Any  # [candidates, rows, decisions]
    actions: Any  # [candidates, rows, outputs], encoded
    rewards: Any  # [rows]
    discounts: Any  # [rows]
    next_features: Any
    next_masks: Any
    next_actions: Any = np.zeros(0)  # [rows, outputs], encoded; only CQL has any


class Judgement(NamedTuple):
    """What the critics make of a minibatch."""

    weights: Any  # [candidates, rows], for the actor's loss
    value_loss: Any
    value_mean: Any


def actor_loss(network: OfflineNetwork, batch: Minibatch, weights: Tensor) -> Tensor:
    policy = network.distribution(batch.features, batch.masks)
    log_likelihoods = torch.stack([policy.log_prob(each) for each in batch.raw_actions])
    return -(weights * log_likelihoods).sum() / weights.sum()


def cloning(
    network: OfflineNetwork, target: OfflineNetwork, batch: Minibatch, params: Any
) -> Judgement:
    """Behaviour cloning: every logged action counts alike."""
    zero = batch.rewards.new_zeros(())
    return Judgement(torch.ones_like(batch.rewards)[None], zero, zero)


def marwil(
    network: OfflineNetwork, target: OfflineNetwork, batch: Minibatch, params: MarwilParams
) -> Judgement:
    """Wang et al. (2018). An action's advantage is its return, less the usual return from there."""
    (value,) = network.value
    with torch.no_grad():
        returns = batch.rewards + batch.discounts * value(batch.next_features)[:, 0]
    values = value(batch.features)[:, 0]
    advantages = returns - values
    loss = 0.5 * advantages.square().mean()
    return Judgement(_capped_weights(advantages, params), loss, values.mean())


def iql(
    network: OfflineNetwork, target: OfflineNetwork, batch: Minibatch, params: IQLParams
) -> Judgement:
    """Kostrikov et al. (2022), arXiv:2110.06169.

    A state's value is an upper expectile of the values of the actions that were logged there. So
    no network is ever asked about an action that the logs lack.
    """
    (value,) = network.value
    with torch.no_grad():
        trusted = _q_values(target, batch.features, batch.actions).amin(dim=0)[0]
        targets = batch.rewards + batch.discounts * value(batch.next_features)[:, 0]
    advantages = trusted - value(batch.features)[:, 0]
    sides = torch.where(advantages < 0, 1 - params.expectile, params.expectile)
    q_values = _q_values(network, batch.features, batch.actions)[:, 0]
    loss = (sides * advantages.square()).mean() + _td_loss(q_values, targets)
    return Judgement(_capped_weights(advantages, params), loss, q_values.mean())


def cql(
    network: OfflineNetwork, target: OfflineNetwork, batch: Minibatch, params: CQLParams
) -> Judgement:
    """Kumar et al. (2020), arXiv:2006.04779.

    A penalty lowers the values of the best candidates, and raises that of the logged action. The
    actor imitates the candidates by their values, as in MPO (Abdolmaleki et al., 2018), which
    needs no gradient through the action and so suits any action space.
    """
    with torch.no_grad():
        later = _q_values(target, batch.next_features, batch.next_actions[None]).amin(dim=0)[0]
        targets = batch.rewards + batch.discounts * later
    q_values = _q_values(network, batch.features, batch.actions)
    logged = q_values[:, 0]
    penalty = (q_values.logsumexp(dim=1) - logged).mean(dim=1).sum()
    lowest = q_values.amin(dim=0)
    weights = _preferences(lowest - lowest.mean(dim=0), params).softmax(dim=0)
    loss = _td_loss(logged, targets) + params.conservatism * penalty
    return Judgement(weights, loss, logged.mean())


def _q_values(network: OfflineNetwork, features: Tensor, actions: Tensor) -> Tensor:
    """[Q-networks, candidates, rows]."""
    both = torch.cat([features.expand(len(actions), -1, -1), actions], dim=2)
    return torch.stack([q_network(both)[..., 0] for q_network in network.q_networks])


def _td_loss(q_values: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * (q_values - targets).square().mean(dim=1).sum()


def _preferences(advantages: Tensor, params: CriticParams) -> Tensor:
    advantages = advantages.detach()
    if params.normalize_advantages:
        advantages = advantages / (advantages.square().mean() + TINY).sqrt()
    return params.beta * advantages


def _capped_weights(advantages: Tensor, params: CriticParams) -> Tensor:
    return _preferences(advantages, params).clamp(*LOG_WEIGHT_RANGE).exp()[None]
