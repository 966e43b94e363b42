"""The losses, which are all that the algorithms differ in.

`embedding` is the encoder's output for the minibatch. `noise` is [2, width] standard normal
numbers: the first row is for the targets, and the second for the network that is being trained.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.nn.distribution import HALF_LOG_TAU, MASKED_LOGIT
from rollyard.nn.network import InputTensors
from rollyard.nn.sets import Embedding
from rollyard.nn.value_heads import ValueHead


class Agent(NamedTuple):
    network: ReplayNetwork
    target: ReplayNetwork  # a copy that follows slowly, so that the targets hold still
    log_alpha: Tensor  # [1]: SAC's entropy weight
    is_pessimistic: np.ndarray  # [1]: whether the critic with the lower value counts


class MinibatchTensors(NamedTuple):
    """A `Minibatch` in torch."""

    inputs: InputTensors
    raw_actions: Tensor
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


def dqn_loss(
    agent: Agent, batch: MinibatchTensors, embedding: Embedding, noise: Tensor
) -> ValueLoss:
    """Mnih et al. (2015), with the parts of Rainbow (Hessel et al., 2018, arXiv:1710.02298)."""
    network, target, *_ = agent
    head, rows = network.action_value_head, torch.arange(len(batch.rewards), device=noise.device)
    with torch.no_grad():
        next_outputs = target.action_values(target.embed(batch.next_inputs)[0], noise[0])
        selector = next_outputs
        if network.variant.double_q:  # the errors of one network then do not inflate the maximum
            selector = network.action_values(network.embed(batch.next_inputs)[0], noise[1])
        best = head.values(selector).where(batch.next_inputs.masks, -math.inf).argmax(dim=1)
    taken = network.action_values(embedding, noise[1])[rows, batch.raw_actions[:, 0].long()]
    losses = head.td_losses(taken, batch.rewards, batch.discounts, next_outputs[rows, best])
    return ValueLoss(losses, head.errors(losses.detach()), head.values(taken.detach()))


def td3_value_loss(
    agent: Agent, batch: MinibatchTensors, embedding: Tensor, noise: Tensor
) -> ValueLoss:
    """Fujimoto et al. (2018), arXiv:1802.09477. With one critic and no noise it is DDPG's."""
    network, target, *_ = agent
    spread, limit = network.variant.target_noise, network.variant.target_noise_clip
    with torch.no_grad():
        next_embedding = target.embed(batch.next_inputs)[0]
        smoothing = (spread * noise[0].view_as(batch.raw_actions)).clamp(-limit, limit)
        actions = (target.actor(next_embedding).tanh() + smoothing).clamp(-1, 1)
        next_outputs = target.trusted_outputs(next_embedding, actions, agent.is_pessimistic[0])
    outputs, head = network.critic_outputs(embedding, batch.raw_actions), network.critic_head
    losses = head.td_losses(outputs, batch.rewards, batch.discounts, next_outputs)
    return _mean_over_critics(head, outputs, losses)


def td3_policy_loss(
    agent: Agent, batch: MinibatchTensors, embedding: Tensor, noise: Tensor
) -> PolicyLoss:
    """The deterministic policy gradient (Silver et al., 2014), through the first critic.

    A tanh that is far out passes no gradient back, so a small cost keeps its input near zero.
    """
    network, nothing = agent.network, embedding.new_zeros(())
    unsquashed = network.actor(embedding)
    both = torch.cat([embedding, unsquashed.tanh()], dim=1)
    values = network.critic_head.values(network.critics[0](both))
    costs = network.variant.saturation_cost * unsquashed.square().sum(dim=1)
    return PolicyLoss((costs - values).mean(), nothing, nothing)


def sac_value_loss(
    agent: Agent, batch: MinibatchTensors, embedding: Tensor, noise: Tensor
) -> ValueLoss:
    """Haarnoja et al. (2018), arXiv:1812.05905."""
    network, target, log_alpha, _ = agent
    with torch.no_grad():
        actions, log_probs = squashed_sample(network, network.embed(batch.next_inputs)[0], noise[0])
        next_embedding = target.embed(batch.next_inputs)[0]
        next_outputs = target.trusted_outputs(next_embedding, actions, agent.is_pessimistic[0])
        soft_rewards = batch.rewards - batch.discounts * log_alpha.exp() * log_probs
    outputs, head = network.critic_outputs(embedding, batch.raw_actions), network.critic_head
    losses = head.td_losses(outputs, soft_rewards, batch.discounts, next_outputs)
    return _mean_over_critics(head, outputs, losses)


def sac_policy_loss(
    agent: Agent, batch: MinibatchTensors, embedding: Tensor, noise: Tensor
) -> PolicyLoss:
    network = agent.network
    actions, log_probs = squashed_sample(network, embedding, noise[1])
    outputs = network.trusted_outputs(embedding, actions, agent.is_pessimistic[0])
    values, entropy = network.critic_head.values(outputs), -log_probs.mean()
    loss = -values.mean() - agent.log_alpha[0].exp() * entropy
    return PolicyLoss(loss, entropy, entropy - network.variant.target_entropy)


def squashed_sample(
    network: ReplayNetwork, embedding: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The tanh of a normal sample, through which gradients pass, and its log-probability."""
    means, log_std = network.outputs(embedding)
    z = noise.view_as(means)
    x = means + log_std.exp() * z
    log_jacobian = 2 * (math.log(2) - x - softplus(-2 * x))  # log(1 - tanh(x)^2), without underflow
    return x.tanh(), (-0.5 * z.square() - log_std - HALF_LOG_TAU - log_jacobian).sum(dim=1)


def discrete_sac_value_loss(
    agent: Agent, batch: MinibatchTensors, embedding: Tensor, noise: Tensor
) -> ValueLoss:
    """SAC with sums over the actions in place of samples (Christodoulou, 2019)."""
    network, target, log_alpha, _ = agent
    with torch.no_grad():
        next_embedding = network.embed(batch.next_inputs)[0]
        log_p = _log_probabilities(network, next_embedding, batch.next_inputs.masks)
        values = target.lowest_q_values(target.embed(batch.next_inputs)[0])
        next_values = (log_p.exp() * (values - log_alpha.exp() * log_p)).sum(dim=1)
    rows = torch.arange(len(embedding), device=embedding.device)
    taken = network.critic_outputs(embedding)[:, rows, batch.raw_actions[:, 0].long()]
    losses = network.critic_head.losses(taken, batch.rewards + batch.discounts * next_values)
    return _mean_over_critics(network.critic_head, taken, losses)


def discrete_sac_policy_loss(
    agent: Agent, batch: MinibatchTensors, embedding: Tensor, noise: Tensor
) -> PolicyLoss:
    network, masks = agent.network, batch.inputs.masks
    log_p = _log_probabilities(network, embedding, masks)
    values = (log_p.exp() * network.lowest_q_values(embedding)).sum(dim=1)
    entropy = -(log_p.exp() * log_p).sum(dim=1).mean()
    wanted = network.variant.target_entropy * masks.sum(dim=1).log().mean()
    loss = -values.mean() - agent.log_alpha[0].exp() * entropy
    return PolicyLoss(loss, entropy, entropy - wanted)


def _log_probabilities(network: ReplayNetwork, embedding: Tensor, masks: Tensor) -> Tensor:
    logits: Tensor = network.actor(embedding)
    return logits.where(masks, MASKED_LOGIT).log_softmax(dim=1)


def _mean_over_critics(head: ValueHead, outputs: Tensor, losses: Tensor) -> ValueLoss:
    """`outputs` is [critics, rows, head], and `losses` is [critics, rows]."""
    errors, values = head.errors(losses.detach()), head.values(outputs.detach())
    return ValueLoss(losses.mean(dim=0), errors.mean(dim=0), values.mean(dim=0))
