"""The actor of an offline algorithm, and the critics that say which actions it should imitate."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollyard.algorithms.offline.params import BCParams, IQLParams, MarwilParams, QParams
from rollyard.nn.encoder import EncoderNetwork
from rollyard.nn.torso import DenseLayers

# A tanh reaches a bound only at infinity, so an action there would swamp the loss.
_WITHIN_BOUNDS = 0.995


class OfflineNetwork(EncoderNetwork):
    """`weights` holds log_std, the actor, any `value` network, and any two `q_networks`.

    A Q-network takes the action beside the observation, so it suits any action space.
    """

    def __init__(self, *parts: Any, params: BCParams, rng: np.random.Generator) -> None:
        super().__init__(*parts)
        settings, outputs = self.settings, self.decoder.num_outputs
        if params.squash_actions and self.decoder.num_continuous:
            self.head = "squashed"

        def mlp(inputs: int, outputs: int) -> DenseLayers:
            return DenseLayers([inputs, *settings.hidden, outputs], settings.activation)

        log_std = torch.full((self.decoder.num_continuous,), settings.log_std_init)
        self.log_std = nn.Parameter(log_std)
        self.actor = mlp(self.width, outputs).orthogonal(0.01, rng)
        # Plain lists, so that `critic` alone gives these networks their names.
        self.value = [mlp(self.width, 1)] if isinstance(params, MarwilParams | IQLParams) else []
        self.q_networks = [
            mlp(self.width + outputs, 1) for _ in range(2 if isinstance(params, QParams) else 0)
        ]
        self.critic = nn.ModuleList([*self.value, *self.q_networks])
        self.flatten()
        self.num_actor_weights = len(log_std) + sum(map(torch.numel, self.actor.parameters()))
        self.num_q_weights = sum(w.numel() for q in self.q_networks for w in q.parameters())

    def outputs(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(embedding), self.log_std

    def unsquashed(self, raw_actions: np.ndarray) -> np.ndarray:
        """The decisions that the actor has to give, for the policy to take those actions."""
        if self.head != "squashed":
            return raw_actions
        choices, amounts = np.split(raw_actions, [len(self.decoder.choices)], axis=-1)
        amounts = np.arctanh(amounts.clip(-_WITHIN_BOUNDS, _WITHIN_BOUNDS))
        return np.concatenate([choices, amounts], axis=-1)
