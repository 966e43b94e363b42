"""The policy's distribution: independent categorical choices, then a diagonal Gaussian.

This gives its probabilities for a loss. On a CPU, `compiled/sampling.py` samples from it.
"""

import math

import torch
from torch import Tensor

HALF_LOG_TAU = 0.5 * math.log(math.tau)
# A masked action gets probability zero. With -inf, p * log(p) in the entropy would be NaN.
MASKED_LOGIT = -1e9


class ActionDistribution:
    """`outputs` is [rows, logits of each choice + means]; decisions are [rows, actions].

    `log_std` has one shared row or one per row of `outputs`. `masks` says which logits are allowed.
    """

    def __init__(self, outputs: Tensor, log_std: Tensor, choices: list[int], masks: Tensor) -> None:
        # Each operation has a cost of its own, so none is spent on a kind of action that is absent.
        self.log_std, self._is_continuous = log_std, log_std.shape[-1] > 0
        logits = self.mean = outputs
        if choices and self._is_continuous:
            logits, self.mean = outputs.split([sum(choices), log_std.shape[-1]], dim=-1)
        parts = [logits.where(masks, MASKED_LOGIT)] if choices else []
        if len(choices) > 1:
            parts = list(parts[0].split(choices, dim=-1))
        self.log_probabilities = [part.log_softmax(-1) for part in parts]

    def sample(self, noise: Tensor) -> Tensor:
        """`noise` is uniform for each choice, and normal for the rest."""
        parts = [
            (log_p.exp().cumsum(-1)[:, :-1] <= noise[:, index : index + 1]).sum(-1, keepdim=True)
            for index, log_p in enumerate(self.log_probabilities)
        ]
        if self._is_continuous:
            parts.append(self.mean + self.log_std.exp() * noise[:, len(parts) :])
        return torch.cat([part.float() for part in parts], dim=1)

    def log_prob(self, raw_actions: Tensor) -> Tensor:
        terms = [
            log_p.gather(-1, raw_actions[:, index : index + 1].long()).squeeze(-1)
            for index, log_p in enumerate(self.log_probabilities)
        ]
        if self._is_continuous:
            z = (raw_actions[:, len(terms) :] - self.mean) / self.log_std.exp()
            terms.append((-0.5 * z.square() - (self.log_std + HALF_LOG_TAU)).sum(-1))
        return sum(terms[1:], terms[0])

    def kl_to(self, other: "ActionDistribution") -> Tensor:
        """KL(self || other) for each row."""
        pairs = zip(self.log_probabilities, other.log_probabilities, strict=True)
        terms = [(log_p.exp() * (log_p - log_q)).sum(-1) for log_p, log_q in pairs]
        if self._is_continuous:
            log_ratio, z = (
                self.log_std - other.log_std,
                (self.mean - other.mean) / other.log_std.exp(),
            )
            terms.append((0.5 * ((2 * log_ratio).expm1() + z.square()) - log_ratio).sum(-1))
        return sum(terms[1:], terms[0])

    def mean_entropy(self) -> Tensor:
        terms = [-(log_p.exp() * log_p).sum(-1).mean() for log_p in self.log_probabilities]
        if self._is_continuous:
            terms.append((self.log_std + (0.5 + HALF_LOG_TAU)).sum(-1).mean())
        return sum(terms[1:], terms[0])
