"""The losses, which are all that the algorithms differ in.

`embedding` is the trunk's output for the minibatch's inputs. `noise` is [2, width] standard normal
numbers: the first row is for the targets, and the second for the network that is being trained.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.nn.distribution import HALF_LOG_TAU, MASKED_LOGIT
from rollyard.nn.network import InputTensors


class Agent(NamedTuple):
    network: ReplayNetwork
    target: ReplayNetwork  # a copy that follows slowly, so that the targets hold still
    log_alpha: Tensor  # [1]: SAC's entropy weight


class Transitions(NamedTuple):
    """A `Minibatch` in torch."""

    inputs: InputTensors
    decisions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_inputs: InputTensors
    weights: Tensor


class ValueLoss(NamedTuple):
    """Each has one number for each row."""

    losses: Tensor
    errors: Tensor  # what the priorities follow
    values: Tensor


class PolicyLoss(NamedTuple):
    loss: Tensor
    entropy: Tensor
    excess_entropy: Tensor  # above SAC's target. It is the gradient for `log_alpha`.


def dqn_loss(agent: Agent, batch: Transitions, embedding: Tensor, noise: Tensor) -> ValueLoss:
    """Mnih et al. (2015), with the parts of Rainbow (Hessel et al., 2018, arXiv:1710.02298)."""
    network, target, _ = agent
    rows = torch.arange(len(embedding), device=embedding.device)
    with torch.no_grad():
        choosing = later = target.action_values(target.embed(batch.next_inputs)[0], noise[0])
        if network.variant.double_q:  # the errors of one network then do not inflate the maximum
            choosing = network.action_values(network.embed(batch.next_inputs)[0], noise[1])
        best = network.expected(choosing).where(batch.next_inputs.masks, -math.inf).argmax(dim=1)
        later = later[rows, best]
    taken = network.action_values(embedding, noise[1])[rows, batch.decisions[:, 0].long()]
    if network.variant.atoms == 1:
        return _squared_errors(taken.T, batch, later[:, 0])
    shifted = batch.rewards[:, None] + batch.discounts[:, None] * network.atoms
    wanted = onto_atoms(shifted, later.softmax(dim=1), network.atoms)
    cross_entropy = -(wanted * taken.log_softmax(dim=1)).sum(dim=1)
    return ValueLoss(cross_entropy, cross_entropy, taken.softmax(dim=1) @ network.atoms)


def onto_atoms(values: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Share each value's probability between the two nearest atoms (Bellemare et al., 2017)."""
    distances = (values.clamp(atoms[0], atoms[-1])[:, None] - atoms[:, None]).abs()
    shares = (1 - distances / (atoms[1] - atoms[0])).clamp(min=0)
    return (shares * probabilities[:, None]).sum(dim=2)


def td3_value_loss(agent: Agent, batch: Transitions, embedding: Tensor, noise: Tensor) -> ValueLoss:
    """Fujimoto et al. (2018), arXiv:1802.09477. With one critic and no noise it is DDPG's."""
    network, target, _ = agent
    spread, limit = network.variant.target_noise, network.variant.target_noise_clip
    with torch.no_grad():
        reached = target.embed(batch.next_inputs)[0]
        smoothing = (spread * noise[0].view_as(batch.decisions)).clamp(-limit, limit)
        actions = (target.actor(reached).tanh() + smoothing).clamp(-1, 1)
        later = target.q_values(reached, actions).amin(dim=0)
    return _squared_errors(network.q_values(embedding, batch.decisions), batch, later)


def td3_policy_loss(
    agent: Agent, batch: Transitions, embedding: Tensor, noise: Tensor
) -> PolicyLoss:
    """The deterministic policy gradient (Silver et al., 2014), through the first critic."""
    both = torch.cat([embedding, agent.network.actor(embedding).tanh()], dim=1)
    nothing = embedding.new_zeros(())
    return PolicyLoss(-agent.network.critics[0](both).mean(), nothing, nothing)


def sac_value_loss(agent: Agent, batch: Transitions, embedding: Tensor, noise: Tensor) -> ValueLoss:
    """Haarnoja et al. (2018), arXiv:1812.05905."""
    network, target, log_alpha = agent
    with torch.no_grad():
        actions, log_probs = squashed_sample(network, network.embed(batch.next_inputs)[0], noise[0])
        values = target.q_values(target.embed(batch.next_inputs)[0], actions).amin(dim=0)
        later = values - log_alpha.exp() * log_probs
    return _squared_errors(network.q_values(embedding, batch.decisions), batch, later)


def sac_policy_loss(
    agent: Agent, batch: Transitions, embedding: Tensor, noise: Tensor
) -> PolicyLoss:
    network = agent.network
    actions, log_probs = squashed_sample(network, embedding, noise[1])
    values, entropy = network.q_values(embedding, actions).amin(dim=0), -log_probs.mean()
    loss = -values.mean() - agent.log_alpha[0].exp() * entropy
    return PolicyLoss(loss, entropy, entropy - network.variant.target_entropy)


def squashed_sample(
    network: ReplayNetwork, embedding: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The tanh of a normal sample, through which gradients pass, and its log-probability."""
    means, log_std = network.outputs(embedding)
    z = noise.view_as(means)
    x = means + log_std.exp() * z
    log_slope = 2 * (math.log(2) - x - softplus(-2 * x))  # log(1 - tanh(x)^2), without underflow
    return x.tanh(), (-0.5 * z.square() - log_std - HALF_LOG_TAU - log_slope).sum(dim=1)


def discrete_sac_value_loss(
    agent: Agent, batch: Transitions, embedding: Tensor, noise: Tensor
) -> ValueLoss:
    """SAC with sums over the actions in place of samples (Christodoulou, 2019)."""
    network, target, log_alpha = agent
    with torch.no_grad():
        reached = network.embed(batch.next_inputs)[0]
        log_p = _log_probabilities(network, reached, batch.next_inputs.masks)
        values = target.q_values(target.embed(batch.next_inputs)[0]).amin(dim=0)
        later = (log_p.exp() * (values - log_alpha.exp() * log_p)).sum(dim=1)
    rows = torch.arange(len(embedding), device=embedding.device)
    taken = network.q_values(embedding)[:, rows, batch.decisions[:, 0].long()]
    return _squared_errors(taken, batch, later)


def discrete_sac_policy_loss(
    agent: Agent, batch: Transitions, embedding: Tensor, noise: Tensor
) -> PolicyLoss:
    network, masks = agent.network, batch.inputs.masks
    log_p = _log_probabilities(network, embedding, masks)
    values = (log_p.exp() * network.q_values(embedding).amin(dim=0)).sum(dim=1)
    entropy = -(log_p.exp() * log_p).sum(dim=1).mean()
    wanted = network.variant.target_entropy * masks.sum(dim=1).log().mean()
    loss = -values.mean() - agent.log_alpha[0].exp() * entropy
    return PolicyLoss(loss, entropy, entropy - wanted)


def _log_probabilities(network: ReplayNetwork, embedding: Tensor, masks: Tensor) -> Tensor:
    logits: Tensor = network.actor(embedding)
    return logits.where(masks, MASKED_LOGIT).log_softmax(dim=1)


def _squared_errors(values: Tensor, batch: Transitions, later: Tensor) -> ValueLoss:
    """The TD errors of [critics, rows] `values`, averaged over the critics."""
    errors = values - (batch.rewards + batch.discounts * later)
    return ValueLoss(errors.square().mean(dim=0), errors.abs().mean(dim=0), values.mean(dim=0))
