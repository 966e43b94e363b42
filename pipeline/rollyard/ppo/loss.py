"""PPO's clipped objective (Schulman et al., 2017, arXiv:1707.06347)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from rollyard.ppo.engine import MAX_LOG_RATIO, Coefficients
from rollyard.ppo.networks.base import InputTensors, Network


def ppo_loss(
    network: Network,
    inputs: InputTensors,
    sequence_starts: np.ndarray,
    decisions: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    value_targets: Tensor,
    coefficients: Coefficients,
) -> tuple[Tensor, Tensor]:
    """The loss of one minibatch, and the first five `Diagnostics` as one tensor."""
    embedding, _ = network.embed(inputs, sequence_starts)
    distribution = network.distribution(embedding, inputs.masks)
    log_ratio = (distribution.log_prob(decisions) - old_log_probs).clamp(max=MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - coefficients.clip, 1 + coefficients.clip)

    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
    value_loss = mse_loss(network.value(embedding), value_targets)
    entropy = distribution.mean_entropy()
    loss = policy_loss + coefficients.value_coef * value_loss
    if coefficients.entropy_coef:
        loss = loss - coefficients.entropy_coef * entropy

    with torch.no_grad():
        approx_kl = (ratio - 1 - log_ratio).mean()
        clip_fraction = (ratio != clipped_ratio).float().mean()
        return loss, torch.stack([policy_loss, value_loss, entropy, approx_kl, clip_fraction])
