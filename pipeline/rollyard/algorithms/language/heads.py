"""What PPO and ILQL learn on top of a model's last hidden state."""

import copy

import torch
from torch import Tensor, nn

_WIDTH = 256


class Heads(nn.Module):
    """Most algorithms have none."""

    def calibrate(self, hidden: Tensor) -> None:
        """See the hidden states [tokens, features] of the first batch."""

    def after_update(self) -> None:
        """Follow a gradient step."""

    def steering(self) -> Tensor | None:
        """The matrix with which they change what the model generates, if they do."""
        return None


class TokenValueHead(Heads):
    """A few hidden features are hundreds of times the others, so each is standardised."""

    mean: Tensor
    std: Tensor

    def __init__(self, features: int, outputs: int = 1) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(features, _WIDTH), nn.Linear(_WIDTH, outputs)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("std", torch.ones(features))

    def calibrate(self, hidden: Tensor) -> None:
        self.mean.copy_(hidden.mean(0))
        # The floor is for a first batch that is too small to show how a feature varies.
        self.std.copy_(hidden.std(0, correction=0).maximum(0.1 * hidden.abs().mean()))

    def forward(self, hidden: Tensor) -> Tensor:
        values: Tensor = self.last(self.first((hidden - self.mean) / self.std).tanh())
        return values


class _ActionValues(nn.Module):
    """V(h), and two of Q(h, token) = b(h) + embedding(token) . M h."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.of_state = TokenValueHead(features, outputs=3)
        self.matrices = nn.Parameter(torch.zeros(2, features, features))


class QHeads(Heads):
    """ILQL's critics (Snell et al., 2022). The policy's logits are the model's plus beta (Q - V).

    Q is linear in the model's own embedding of the token. So what is learned for one word carries
    over to its synonyms, and the sum folds into the output layer: the exported model is the policy.
    """

    scale: Tensor
    mean_embedding: Tensor

    def __init__(self, output_layer: nn.Module, beta: float, tau: float) -> None:
        super().__init__()
        self._embeddings = lambda: output_layer.get_parameter("weight").detach()
        self._beta, self._tau = beta, tau
        features = self._embeddings().shape[1]
        self.online = _ActionValues(features)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("mean_embedding", torch.zeros(features))

    def calibrate(self, hidden: Tensor) -> None:
        for each in (self.online, self.target):
            each.of_state.calibrate(hidden)
        embeddings = self._embeddings().float()
        self.mean_embedding.copy_(embeddings.mean(0))
        sizes = hidden.square().mean(0).sqrt().maximum(0.1 * hidden.abs().mean())
        # A step of Adam then changes Q by about the same for a model of any width.
        self.scale.copy_(1 / (sizes * embeddings.std(0).mean() * len(sizes)))

    def values(self, hidden: Tensor) -> Tensor:
        values: Tensor = self.online.of_state(hidden)[..., 0]
        return values

    def action_values(self, hidden: Tensor, tokens: Tensor, uses_target: bool = False) -> Tensor:
        """[rows, tokens, 2]"""
        critics = self.target if uses_target else self.online
        embedded = self._embeddings()[tokens].float() - self.mean_embedding
        own = torch.einsum("rte,qef,rtf->rtq", embedded, critics.matrices, hidden * self.scale)
        values: Tensor = critics.of_state(hidden)[..., 1:] + own
        return values

    def all_action_values(self, hidden: Tensor) -> Tensor:
        """The mean critic's for every token of the vocabulary, up to a constant for each state."""
        embeddings = self._embeddings()
        directions = (hidden * self.scale) @ self.online.matrices.mean(0).T
        return (directions.to(embeddings.dtype) @ embeddings.T).float()

    @torch.no_grad()
    def after_update(self) -> None:
        for target, online in zip(self.target.parameters(), self.online.parameters(), strict=True):
            target.lerp_(online, self._tau)

    def steering(self) -> Tensor:
        """What does not depend on the token drops out of the softmax, V included."""
        return self._beta * self.target.matrices.mean(0) * self.scale
