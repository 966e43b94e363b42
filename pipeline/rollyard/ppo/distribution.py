"""The policy's distribution: independent categorical choices, then a diagonal Gaussian."""

import math

import numpy as np
import torch
from torch import Tensor

from rollyard.environment.actions import ActionDecoder

HALF_LOG_TAU = 0.5 * math.log(math.tau)
# Its probability is exactly zero, and unlike with -inf, zero times its logarithm is no NaN.
MASKED_LOGIT = -1e9


def draw_noise(rng: np.random.Generator, decoder: ActionDecoder, *shape: int) -> np.ndarray:
    """[*shape, actions]: uniform for each choice, standard normal for each continuous dimension.

    Drawn apart from the network, so that both engines turn one seed into the same decisions.
    """
    uniform = rng.random((*shape, len(decoder.choices)), np.float32)
    normal = rng.standard_normal((*shape, decoder.num_continuous), np.float32)
    return np.concatenate([uniform, normal], axis=-1)


class ActionDistribution:
    """`outputs` is [rows, logits of each choice + means]; decisions are [rows, actions].

    `log_std` is one row or one for each, and `masks` says which logits are allowed.
    """

    def __init__(self, outputs: Tensor, log_std: Tensor, choices: list[int], masks: Tensor) -> None:
        logits, self.mean = outputs.split([sum(choices), log_std.shape[-1]], dim=-1)
        parts = logits.where(masks, MASKED_LOGIT).split(choices, dim=-1) if choices else ()
        self.log_probabilities = [part.log_softmax(-1) for part in parts]
        self.log_std = log_std

    def sample(self, noise: Tensor) -> Tensor:
        picks = []
        for index, log_p in enumerate(self.log_probabilities):
            below = log_p.exp().cumsum(-1)
            # Against the rounded total, not 1, or a draw could land past the last allowed option.
            picks.append((below <= noise[:, [index]] * below[:, -1:]).sum(-1, keepdim=True))
        continuous = self.mean + self.log_std.exp() * noise[:, len(picks) :]
        return torch.cat([*picks, continuous], dim=-1)

    def log_prob(self, decisions: Tensor) -> Tensor:
        num_choices = len(self.log_probabilities)
        terms = [
            log_p.gather(-1, decisions[:, index : index + 1].long())
            for index, log_p in enumerate(self.log_probabilities)
        ]
        if self.log_std.shape[-1]:
            z = (decisions[:, num_choices:] - self.mean) / self.log_std.exp()
            terms.append(-0.5 * z.square() - self.log_std - HALF_LOG_TAU)
        return torch.cat(terms, dim=-1).sum(-1)

    def mean_entropy(self) -> Tensor:
        entropy = (self.log_std + 0.5 + HALF_LOG_TAU).sum(-1).mean()
        for log_p in self.log_probabilities:
            entropy = entropy - (log_p.exp() * log_p).sum(-1).mean()
        return entropy
