"""Rollyard's pooling network as a policy of sb3-contrib's MaskablePPO, on padded rows."""

from typing import Any

import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from torch import Tensor, nn

from rollyard.nn.sets import pooled
from rollyard.nn.torso import DenseLayers

_WIDTH = 64


class _Layers(nn.Module):
    """It gives the logits themselves, and the critic's last hidden layer."""

    def __init__(self, rows: int, numbers: int) -> None:
        super().__init__()
        self.shape, self.latent_dim_pi, self.latent_dim_vf = (rows, numbers), rows, _WIDTH
        self.each, self.pointer = (
            DenseLayers([numbers, _WIDTH, _WIDTH], "tanh"),
            nn.Linear(_WIDTH, 1),
        )
        self.actor = DenseLayers([2 * _WIDTH + 1, _WIDTH, _WIDTH, _WIDTH], "tanh")
        self.critic = DenseLayers([2 * _WIDTH + 1, _WIDTH, _WIDTH], "tanh")

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        items = observations.unflatten(1, self.shape)
        summary = pooled(vectors := self.each(items), items.any(dim=2, keepdim=True))
        logits = self.pointer((vectors + self.actor(summary)[:, None]).relu())[..., 0]
        return logits, torch.tanh(self.critic(summary))

    def forward_critic(self, observations: Tensor) -> Tensor:
        return self.forward(observations)[1]


class PoolingPolicy(MaskableActorCriticPolicy):
    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor: Any = _Layers(*self.observation_space.shape)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)
        self.action_net = nn.Identity()
