"""The on-policy network: an actor and a critic, each with its own torso on one encoder."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from rollyard.environment.spaces.inputs import Inputs
from rollyard.nn.custom import RLModuleNetwork
from rollyard.nn.encoder import EncoderNetwork
from rollyard.nn.sets import Embedding, context_of
from rollyard.nn.torso import DenseLayers
from rollyard.nn.value_heads import SCALAR, ValueHead

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.actions import ActionDecoder
    from rollyard.environment.spaces.observations import ObservationEncoder


class ActorCritic(EncoderNetwork):
    """`weights` starts with log_std and ends with the critic's output biases.

    The compiled engine works on that same memory.
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        decoder: ActionDecoder,
        settings: PolicySettings,
        normalized: bool,
        custom: nn.Module | None,
        rng: np.random.Generator,
        value_head: ValueHead = SCALAR,
    ) -> None:
        super().__init__(encoder, decoder, settings, normalized, custom)
        self.log_std = nn.Parameter(torch.full((decoder.num_continuous,), settings.log_std_init))
        sizes, activation = [self.width, *settings.hidden], settings.activation
        # The actor's small last layer starts the policy out close to uniform.
        outputs = self.num_actor_outputs(decoder.num_outputs)
        self.actor = DenseLayers([*sizes, outputs], activation).orthogonal(0.01, rng)
        self.actor.hide_inputs(self.privileged)
        self.value_head = value_head
        self.critic = DenseLayers([*sizes, value_head.width], activation).orthogonal(1.0, rng)
        self.flatten()

    @property
    def has_compiled_engine(self) -> bool:
        return self.has_only_mlps

    def outputs(self, embedding: Embedding) -> tuple[Tensor, Tensor]:
        return self.actor_outputs(embedding), self.log_std

    def value_outputs(self, embedding: Embedding) -> Tensor:
        outputs: Tensor = self.critic(context_of(embedding))
        return outputs

    def value(self, embedding: Embedding) -> Tensor:
        return self.value_head.values(self.value_outputs(embedding))

    def action_std(self, inputs: Inputs) -> float:
        """The mean standard deviation of the continuous actions."""
        return float(np.exp(self.log_std.numpy(force=True)).mean())

    def shift_values(self, shift: float) -> None:
        self.weights[-self.value_head.width :] += shift


AnyActorCritic = ActorCritic | RLModuleNetwork
