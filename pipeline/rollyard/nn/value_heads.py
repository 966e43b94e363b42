"""Value heads: how a critic's outputs stand for a value, and the loss that trains them.

`outputs` is [..., width], and every result has one number for each of its rows.
nn/compiled/value_heads.py has the twins of the two heads here.
"""

import abc

import torch
from torch import Tensor


class ValueHead(abc.ABC):
    width: int  # the outputs for one value
    # Whether adding a number to every output adds it to the value, which `level_critic` needs.
    is_linear = False
    has_compiled_twin = False

    @abc.abstractmethod
    def values(self, outputs: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def losses(self, outputs: Tensor, returns: Tensor) -> Tensor: ...

    def td_losses(
        self, outputs: Tensor, rewards: Tensor, discounts: Tensor, next_outputs: Tensor
    ) -> Tensor:
        return self.losses(outputs, rewards + discounts * self.values(next_outputs))

    def errors(self, losses: Tensor) -> Tensor:
        """What the priorities of a replay buffer follow."""
        return losses


class ScalarHead(ValueHead):
    """One output, which is the value, trained by the squared error."""

    width, is_linear, has_compiled_twin = 1, True, True

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def losses(self, outputs: Tensor, returns: Tensor) -> Tensor:
        return (self.values(outputs) - returns).square()

    def errors(self, losses: Tensor) -> Tensor:
        return losses.sqrt()


class CategoricalHead(ValueHead):
    """The logits of a distribution over evenly spaced returns (Bellemare et al., 2017)."""

    def __init__(self, atoms: Tensor) -> None:
        self._atoms, self.width = atoms, len(atoms)

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=-1) @ self._atoms.to(outputs.device)

    def losses(self, outputs: Tensor, returns: Tensor) -> Tensor:
        return self._cross_entropy(outputs, returns[:, None], torch.ones_like(returns)[:, None])

    def td_losses(
        self, outputs: Tensor, rewards: Tensor, discounts: Tensor, next_outputs: Tensor
    ) -> Tensor:
        """The whole distribution of the next state is the target, and not only its mean."""
        returns = rewards[:, None] + discounts[:, None] * self._atoms.to(outputs.device)
        return self._cross_entropy(outputs, returns, next_outputs.softmax(dim=1))

    def _cross_entropy(self, outputs: Tensor, returns: Tensor, probabilities: Tensor) -> Tensor:
        """Each return's probability is shared between the two nearest atoms."""
        atoms = self._atoms.to(outputs.device)
        distances = (returns.clamp(atoms[0], atoms[-1])[:, None] - atoms[:, None]).abs()
        shares = (1 - distances / (atoms[1] - atoms[0])).clamp(min=0)
        targets = (shares * probabilities[:, None]).sum(dim=2)
        return -(targets * outputs.log_softmax(dim=-1)).sum(dim=-1)


SCALAR = ScalarHead()
