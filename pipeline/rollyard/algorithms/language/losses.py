"""The maths of every algorithm for a language model.

Token arrays are [rows, tokens], and zero after a completion's end. A pair's rows follow each other,
the chosen one first.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def group_advantages(rewards: np.ndarray, divides_by_std: bool) -> np.ndarray:
    """GRPO (Shao et al., 2024): a reward less its group's mean. Dr. GRPO leaves out the division.

    `rewards` is [groups, group size]. A NaN has no part in its group, and no advantage.
    """
    known = np.ma.masked_invalid(rewards)
    centered = known - known.mean(1, keepdims=True)
    if divides_by_std:
        centered = centered / (known.std(1, ddof=1, keepdims=True) + 1e-4)
    # A mean of equal numbers need not be exactly that number.
    return np.where(has_equal_rewards(rewards)[:, None], 0.0, centered.filled(0.0))


def leave_one_out_advantages(rewards: np.ndarray) -> np.ndarray:
    """RLOO (Ahmadian et al., 2024): a reward less the mean of the others of its group."""
    count = (~np.isnan(rewards)).sum(1, keepdims=True)
    return group_advantages(rewards, divides_by_std=False) * count / np.maximum(count - 1, 1)


def has_equal_rewards(rewards: np.ndarray) -> np.ndarray:
    known = np.ma.masked_invalid(rewards)
    is_equal: np.ndarray = (known.max(1) == known.min(1)).filled(True)
    return is_equal


def token_weights(lengths: np.ndarray, form: str, max_new_tokens: int) -> np.ndarray:
    """What each token of a completion counts for in the batch's loss.

    GRPO averages within a completion first, so a long bad one is penalised less for each token.
    DAPO counts every token alike. Dr. GRPO does too, and divides by a constant.
    """
    if form == "grpo":
        return 1 / (lengths * len(lengths))
    total = lengths.sum() if form == "dapo" else len(lengths) * max_new_tokens
    return np.full(len(lengths), 1 / total)


def token_rewards(
    total: float, of_steps: np.ndarray, log_ratios: np.ndarray, kl_coef: float
) -> np.ndarray:
    """For PPO: a KL penalty and any step's reward on each token, and the rest on the last one."""
    rewards = of_steps - kl_coef * log_ratios.astype(np.float64)
    rewards[-1] += total - of_steps.sum()
    return rewards


def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """GAE over the model's tokens of one completion or episode. Nothing follows the last one."""
    errors = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages, following = np.zeros(len(rewards)), 0.0
    for t in reversed(range(len(rewards))):
        advantages[t] = following = errors[t] + gamma * gae_lambda * following
    return advantages


def whitened(advantages: Sequence[np.ndarray]) -> list[np.ndarray]:
    together = np.concatenate(advantages)
    return [(each - together.mean()) / (together.std() + 1e-8) for each in advantages]


def adapted_kl_factor(kl: float, target: float, completions: int, horizon: int) -> float:
    """Ziegler et al. (2019): the coefficient changes by at most a fifth over a horizon."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return 1 + error * min(completions / horizon, 1)


def clipped_surrogate(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's loss, where `log_ratios` are to the policy that sampled."""
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """exp(d) - d - 1, for d = reference - policy. It is unbiased, and never negative."""
    difference = (reference - log_probs).clamp(max=30)
    return difference.exp() - difference - 1


def margins_of(scores: Tensor) -> Tensor:
    return scores[0::2] - scores[1::2]


def bradley_terry(scores: Tensor, center_coef: float) -> Tensor:
    """A reward model's loss for each pair. The second term fixes the level, which is free."""
    return -logsigmoid(margins_of(scores)) + center_coef * (scores[0::2] + scores[1::2]) ** 2


def dpo(log_ratios: Tensor, beta: float) -> Tensor:
    """Rafailov et al. (2023). `log_ratios` are to the reference, summed over each completion."""
    return -logsigmoid(beta * margins_of(log_ratios))


def ipo(log_ratios: Tensor, beta: float) -> Tensor:
    """Azar et al. (2023). `log_ratios` are averaged over each completion."""
    return (margins_of(log_ratios) - 1 / (2 * beta)) ** 2


def one_step_targets(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """For ILQL: the next state's value, and at a completion's last token its reward [rows]."""
    continues = torch.nn.functional.pad(mask[:, 1:], (0, 1))
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    return torch.where(continues, gamma * following, rewards[:, None]) * mask


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """With `errors` of Q - V and an expectile above a half, V follows the better logged tokens."""
    return torch.where(errors > 0, expectile, 1 - expectile) * errors**2
