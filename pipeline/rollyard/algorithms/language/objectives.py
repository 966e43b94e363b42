"""Each algorithm's loss on one micro-batch.

A sample's `weight` holds the divisor of the whole batch. So the gradients of the micro-batches and
of the learners simply add up, and the update does not depend on how a batch is divided.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.language import losses
from rollyard.algorithms.language.heads import Heads, QHeads
from rollyard.nn.language.model import log_probs_at
from rollyard.nn.language.packing import Tokens


@dataclass
class Sample:
    """One row to learn from. An array has a number for each of its targets."""

    tokens: Tokens
    weight: float
    advantages: np.ndarray | float = 0.0
    reward: float = 0.0
    returns: np.ndarray | None = None
    old_log_probs: np.ndarray | None = None  # None in the first step that learns from it
    reference: np.ndarray | None = None  # the starting model's log-probabilities, once known


@dataclass
class Rows:
    """The samples of a micro-batch, and what the model has made of them, as [rows, tokens]."""

    samples: Sequence[Sample]
    targets: Tensor
    mask: Tensor
    log_probs: Tensor  # of a reward model, its scores as [rows, 1]
    hidden: Any
    reference: Any
    heads: Heads
    kl_coef: float

    def column(self, name: str) -> Tensor:
        """[rows] for numbers, and [rows, tokens] for arrays."""
        values = [getattr(sample, name) for sample in self.samples]
        if isinstance(values[0], np.ndarray):
            values = [np.pad(each, (0, self.mask.shape[1] - len(each))) for each in values]
        return torch.tensor(np.array(values), dtype=torch.float32, device=self.mask.device)

    @property
    def log_ratios(self) -> Tensor:
        """To the policy that sampled. In the first step, that is this one."""
        if self.samples[0].old_log_probs is None:
            return self.log_probs - self.log_probs.detach()
        return self.log_probs - self.column("old_log_probs")

    def total(self, per_token: Tensor) -> Tensor:
        """Each row's share of the batch's loss."""
        return (per_token * self.mask).sum(1) * self.column("weight")

    def mean(self, per_token: Tensor) -> Tensor:
        return (per_token * self.mask).sum(1) / self.mask.sum(1)


# The loss of each row or pair, and metrics for each.
Loss = tuple[Tensor, dict[str, Tensor]]


def sft(rows: Rows, params: Any) -> Loss:
    return rows.total(-rows.log_probs), {"train/return_mean": rows.mean(rows.log_probs)}


def reward_model(rows: Rows, params: Any) -> Loss:
    scores = rows.log_probs[:, 0]
    return _pair_loss(rows, losses.bradley_terry(scores, params.center_coef), scores)


def dpo(rows: Rows, params: Any) -> Loss:
    log_ratios = rows.log_probs.sum(1) - rows.reference.sum(1)
    return _pair_loss(rows, losses.dpo(log_ratios, params.beta), log_ratios)


def ipo(rows: Rows, params: Any) -> Loss:
    log_ratios = (rows.log_probs.sum(1) - rows.reference.sum(1)) / rows.mask.sum(1)
    return _pair_loss(rows, losses.ipo(log_ratios, params.beta), log_ratios)


def grpo(rows: Rows, params: Any) -> Loss:
    advantages, log_ratios = rows.column("advantages")[:, None], rows.log_ratios
    loss = losses.clipped_surrogate(log_ratios, advantages, params.clip, params.upper_clip)
    if rows.kl_coef:
        # Even where the ratio is 1, its gradient makes this that of KL(policy || reference).
        kl = losses.kl_estimate(rows.log_probs, rows.reference)
        loss = loss + rows.kl_coef * kl * log_ratios.exp()
    clipped = _is_clipped(log_ratios, params.clip, params.upper_clip)
    return rows.total(loss), {"update/clip_fraction": rows.mean(clipped)}


def rloo(rows: Rows, params: Any) -> Loss:
    """A whole completion is one action."""
    log_ratios, clip = rows.log_ratios.sum(1), params.clip
    loss = losses.clipped_surrogate(log_ratios, rows.column("advantages"), clip, clip)
    clipped = _is_clipped(log_ratios, clip, clip)
    return loss * rows.column("weight"), {"update/clip_fraction": clipped}


def ppo(rows: Rows, params: Any) -> Loss:
    log_ratios, clip = rows.log_ratios, params.clip
    policy_loss = losses.clipped_surrogate(log_ratios, rows.column("advantages"), clip, clip)
    value_loss = 0.5 * (rows.heads(rows.hidden)[..., 0] - rows.column("returns")) ** 2
    return rows.total(policy_loss + params.value_coef * value_loss), {
        "update/value_loss": rows.mean(value_loss),
        "update/clip_fraction": rows.mean(_is_clipped(log_ratios, clip, clip)),
    }


def ilql(rows: Rows, params: Any) -> Loss:
    """The model itself imitates all of the data. The critics then tilt it towards the good part."""
    heads, hidden, mask = rows.heads, rows.hidden, rows.mask
    assert isinstance(heads, QHeads)
    values, action_values = heads.values(hidden), heads.action_values(hidden, rows.targets)
    with torch.no_grad():
        targets = losses.one_step_targets(rows.column("reward"), values, mask, params.gamma)
        cautious = heads.action_values(hidden, rows.targets, uses_target=True).amin(-1)
    q_loss = (action_values - targets[..., None]).square().sum(-1)
    value_loss = losses.expectile_loss(cautious - values, params.expectile)
    loss = q_loss + value_loss - rows.log_probs
    if params.cql_coef:  # it lowers Q for the tokens that the data never shows
        everything = heads.all_action_values(hidden[mask])
        each = torch.arange(len(everything), device=mask.device)
        logged = log_probs_at(everything, each, rows.targets[mask])
        loss = loss - params.cql_coef * torch.zeros_like(loss).masked_scatter(mask, logged)
    return rows.total(loss), {
        "update/q_loss": rows.mean(q_loss),
        "update/value_loss": rows.mean(value_loss),
        "update/imitation_loss": rows.mean(-rows.log_probs),
    }


def _pair_loss(rows: Rows, loss: Tensor, scores: Tensor) -> Loss:
    margins = losses.margins_of(scores)
    metrics = {"train/return_mean": (margins.sign() + 1) / 2, "train/margin": margins}
    return loss * rows.column("weight")[0::2], metrics


def _is_clipped(log_ratios: Tensor, low: float, high: float) -> Tensor:
    ratios = log_ratios.exp()
    return ((ratios < 1 - low) | (ratios > 1 + high)).float()


OBJECTIVES: dict[str, Callable[[Rows, Any], Loss]] = {
    objective.__name__: objective
    for objective in (sft, reward_model, dpo, ipo, grpo, rloo, ppo, ilql)
}
