"""The MLPs of an off-policy algorithm, on one encoder."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollyard.algorithms.off_policy.variant import (
    ACTION_VALUES,
    GAUSSIAN,
    LOGITS,
    Variant,
)
from rollyard.environment.spaces.scaling import LOG_STD_RANGE
from rollyard.nn.encoder import EncoderNetwork
from rollyard.nn.sets import Embedding
from rollyard.nn.torso import DenseLayers
from rollyard.nn.value_heads import SCALAR, CategoricalHead, ValueHead

_HEADS = {ACTION_VALUES: "values", LOGITS: "distribution"}
_FIRST_SIGMA = 0.5


class ReplayNetwork(EncoderNetwork):
    """`actor` is the MLP that acts, which for DQN is the Q-network. Others add `critics`.

    `weights` holds the encoder, the critics, the actor, and for noisy layers their scales, which
    are laid out as the actor is. The losses of the values train the first `num_value_weights`.
    """

    atoms: Tensor

    def __init__(self, *parts: Any, variant: Variant, value_head: ValueHead = SCALAR) -> None:
        super().__init__(*parts)
        self.value_head = value_head
        if self.decoder.pick is not None:  # the mean advantage would depend on the padding
            variant = variant._replace(dueling=False)
        self.variant, self.head = variant, _HEADS.get(variant.kind, "squashed")
        limit = variant.value_limit
        self.register_buffer("atoms", torch.linspace(-limit, limit, variant.atoms))
        options, actions = self.decoder.num_options, self.decoder.num_continuous
        hidden, activation = self.settings.hidden, self.settings.activation
        # A critic takes a continuous action beside the observation, or values every discrete one.
        sizes = [self.width + actions, *hidden, (options or 1) * self.critic_head.width]
        critics = [
            DenseLayers(sizes, activation, variant.critic_norm) for _ in range(variant.critics)
        ]
        self.critics = nn.ModuleList(critics)
        outputs = {
            ACTION_VALUES: (options + variant.dueling) * variant.atoms,
            GAUSSIAN: 2 * actions,
        }.get(variant.kind, options + actions)
        self.actor = DenseLayers([self.width, *hidden, self.num_actor_outputs(outputs)], activation)
        self.actor.hide_inputs(self.privileged)
        if variant.kind == GAUSSIAN:
            self.actor.terms[-1][1].data[actions:] = self.settings.log_std_init
        self.sigmas = nn.ParameterList(
            torch.full_like(part, _FIRST_SIGMA / math.sqrt(weight.shape[1]))
            for weight, bias in (self.actor.terms if variant.noisy else ())
            for part in (weight, bias)
        )
        self.flatten()
        self.project_weights()
        self.num_value_weights = len(self.weights)
        if variant.critics:
            self.num_value_weights -= sum(each.numel() for each in self.actor.parameters())
        # How many standard normal numbers one draw of the noisy layers takes.
        self.noise_width = sum(sum(sigma.shape) for sigma in list(self.sigmas)[::2])

    @property
    def action_value_head(self) -> ValueHead:
        """The built-in head for `atoms`. DQN's exported policy can read only these two kinds."""
        return SCALAR if self.variant.atoms == 1 else CategoricalHead(self.atoms)

    @property
    def critic_head(self) -> ValueHead:
        """A `value_head` of the user's takes the place of the two built-in kinds."""
        return self.action_value_head if self.value_head is SCALAR else self.value_head

    @property
    def critic_layers(self) -> list[DenseLayers]:
        return [each for each in self.critics if isinstance(each, DenseLayers)]

    def project_weights(self) -> None:
        for critic in self.critic_layers if self.variant.unit_weights else ():
            critic.project_weights()

    def action_values(self, embedding: Embedding, noise: Tensor | None = None) -> Tensor:
        """[rows, actions, atoms]: the outputs for the `action_value_head`."""
        outputs = self.actor_outputs(embedding, self.noisy_terms(noise))
        return self._joined(outputs.unflatten(1, (-1, self.variant.atoms)))

    def critic_outputs(self, embedding: Tensor, actions: Tensor | None = None) -> Tensor:
        """[critics, rows, head] for continuous `actions`, or [critics, rows, actions, head]."""
        if actions is not None:
            both = torch.cat([embedding, actions], dim=1)
            return torch.stack([critic(both) for critic in self.critics])
        outputs = torch.stack([critic(embedding) for critic in self.critics])
        return outputs.unflatten(2, (-1, self.critic_head.width))

    def lowest_q_values(self, embedding: Tensor) -> Tensor:
        """The lower of the critics' values, so that their errors do not inflate the targets."""
        return self.critic_head.values(self.critic_outputs(embedding)).amin(dim=0)

    def trusted_outputs(self, embedding: Tensor, actions: Tensor, is_pessimistic: bool) -> Tensor:
        """[rows, head]: the outputs of the critic with the lower value, or of each in turn.

        The rows of a minibatch are in random order, so taking turns averages the critics.
        """
        outputs = self.critic_outputs(embedding, actions)
        rows = torch.arange(len(actions), device=actions.device)
        lower = self.critic_head.values(outputs.detach()).argmin(dim=0)
        return outputs[lower if is_pessimistic else rows % len(outputs), rows]

    def outputs(self, embedding: Any) -> tuple[Tensor, Tensor]:
        if self.variant.kind == ACTION_VALUES:
            return self.action_value_head.values(self.action_values(embedding)), self.atoms[:0]
        if self.variant.kind != GAUSSIAN:
            return self.actor(embedding), embedding[:, :0]
        means, log_std = self.actor(embedding).chunk(2, dim=1)
        return means, log_std.clamp(*LOG_STD_RANGE)

    def noisy_terms(self, noise: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """The actor's weights under factorised noise (Fortunato et al., 2018, arXiv:1706.10295)."""
        if noise is None or not self.variant.noisy:
            return self.actor.terms
        sizes = [size for weight, _ in self.actor.terms for size in weight.shape]
        factors, terms = (noise.sign() * noise.abs().sqrt()).split(sizes), []
        for layer, (weight, bias) in enumerate(self.actor.terms):
            down, across = factors[2 * layer : 2 * layer + 2]
            noisy_weight = weight + self.sigmas[2 * layer] * down[:, None] * across
            terms.append((noisy_weight, bias + self.sigmas[2 * layer + 1] * down))
        return terms

    def exported_arrays(self) -> dict[str, np.ndarray]:
        """The actor without its noise, in the form that any exported network has."""
        variant, actions, arrays = self.variant, self.decoder.num_continuous, self.arrays()
        kept = {k: v for k, v in arrays.items() if not k.startswith(("critics.", "sigmas."))}
        if variant.atoms == 1 or variant.critics:
            del kept["atoms"]
        # Only a sampled action of DDPG or TD3 uses this, and its noise comes before the tanh.
        kept["log_std"] = np.full(actions, math.log(max(variant.noise_std, 1e-8)), np.float32)
        for name, log_std_name in zip(self._last_layer, ("log_std_weight", "log_std"), strict=True):
            if variant.kind == GAUSSIAN:
                kept[name], kept[log_std_name] = np.split(arrays[name], 2)
            elif variant.dueling:  # both streams are linear, so they fold into one layer
                streams = torch.tensor(arrays[name]).unflatten(0, (-1, variant.atoms))
                kept[name] = self._joined(streams[None])[0].flatten(0, 1).numpy()
        return kept

    def load_exported(self, tensors: dict[str, np.ndarray]) -> None:
        """The inverse of `exported_arrays`, also for the policy of another algorithm."""
        variant, own, tensors = self.variant, self.arrays(), self.with_privileged(tensors)
        for name, log_std_name in zip(self._last_layer, ("log_std_weight", "log_std"), strict=True):
            given = tensors[name]
            if variant.kind == GAUSSIAN:
                has_own = "log_std_weight" in tensors
                log_std = tensors[log_std_name] if has_own else np.split(own[name], 2)[1]
                tensors[name] = np.concatenate([given, log_std])
            elif variant.dueling:
                state_value = given.reshape(-1, variant.atoms, *given.shape[1:]).mean(axis=0)
                tensors[name] = np.concatenate([given, state_value])
        self.load_arrays(tensors)

    @property
    def _last_layer(self) -> tuple[str, str]:
        index = len(self.actor) - 1
        return f"actor.{index}.weight", f"actor.{index}.bias"

    def _joined(self, streams: Tensor) -> Tensor:
        """Dueling (Wang et al., 2016): along axis 1, the advantages and then the state's value."""
        if not self.variant.dueling:
            return streams
        advantages, value = streams[:, :-1], streams[:, -1:]
        return value + advantages - advantages.mean(dim=1, keepdim=True)
