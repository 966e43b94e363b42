"""The networks in torch, and their losses.

AlphaZero (Silver et al., 2018, arXiv:1712.01815) learns the search's policy and the return. MuZero
(Schrittwieser et al., 2020, arXiv:1911.08265) learns them through several steps of its own model.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm

from rollyard.algorithms.planning.params import MuZeroParams, SearchParams
from rollyard.algorithms.planning.replay import ReplaySample
from rollyard.config.schema import PolicySettings
from rollyard.nn.adam import AdamState, adam_step
from rollyard.nn.network import flattened
from rollyard.nn.torso import DenseLayers
from rollyard.policy.searching_networks import LAYER_NORM_EPSILON, SIGNS, symexp

Losses = dict[str, Tensor]  # by the name of the metric


class SearchNetworks:
    def __init__(
        self,
        params: SearchParams,
        settings: PolicySettings,
        features: int,
        actions: int,
        rng: np.random.Generator,
    ) -> None:
        def mlp(inputs: int, outputs: int, last_gain: float) -> DenseLayers:
            with torch.random.fork_rng(devices=[]):
                layers = DenseLayers([inputs, *settings.hidden, outputs], settings.activation)
            return layers.orthogonal(last_gain, rng)

        self._params, self._actions, self._parts = params, actions, dict[str, DenseLayers]()
        if isinstance(params, MuZeroParams):
            latent = params.latent_size
            self._parts["representation"] = mlp(features, latent, 1.0)
            self._parts["dynamics"] = mlp(latent + actions, latent + 1 + len(SIGNS), 0.1)
            features = latent
        self._parts["prediction"] = mlp(features, actions + 1, 0.01)
        self._parameters = list(nn.ModuleList(self._parts.values()).parameters())
        self._weights = flattened(self._parameters)
        self._adam = AdamState.fresh(self._weights)

    @property
    def sample_length(self) -> int:
        return self._params.unroll_steps + 1 if isinstance(self._params, MuZeroParams) else 1

    def tensors(self) -> dict[str, np.ndarray]:
        """Views of the weights, under their names in a `SearchingNetwork`."""
        return {
            f"{name}.{index}.{kind}": getattr(layer, kind).detach().numpy()
            for name, part in self._parts.items()
            for index, layer in enumerate(part.linears)
            for kind in ("weight", "bias")
        }

    def update(self, sample: ReplaySample, lr: float) -> dict[str, float]:
        """The sample's features are normalised, and its rewards and returns scaled."""
        loss, losses = self.losses(sample)
        self._adam.differentiate(loss, self._parameters)
        norm = adam_step(self._weights, self._adam, lr, self._params.max_grad_norm)
        return {name: each.item() for name, each in (losses | {"update/grad_norm": norm}).items()}

    def losses(self, sample: ReplaySample) -> tuple[Tensor, Losses]:
        """The whole loss, and its parts."""
        params, exists = self._params, torch.from_numpy(sample.exists)
        states, losses = torch.from_numpy(sample.steps.features), Losses()
        if isinstance(params, MuZeroParams):
            states, losses = self._unrolled(states, sample)
        outputs = self._parts["prediction"](states)
        # Illegal moves are not masked, so that MuZero learns to avoid them inside its model.
        log_policy = outputs[..., :-1].log_softmax(-1)
        surprise = -(torch.from_numpy(sample.steps.policies) * log_policy).sum(-1)
        errors = symlog_errors(outputs[..., -1], sample.returns)
        losses["update/policy_loss"] = _mean(surprise, exists)
        losses["value/loss"] = _mean(errors.square(), exists)
        loss = losses["update/policy_loss"] + params.value_coef * losses["value/loss"]
        if isinstance(params, MuZeroParams):
            loss += params.value_coef * losses["update/reward_loss"] + losses["update/turn_loss"]
            loss += params.consistency_coef * losses["update/consistency_loss"]
        return loss, losses

    def get_state(self) -> dict[str, Any]:
        return self._adam.get_state() | {"weights": self._weights.numpy().copy()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._adam.set_state(state)
        self._weights.copy_(torch.tensor(state["weights"]))

    def _unrolled(self, features: Tensor, sample: ReplaySample) -> tuple[Tensor, Losses]:
        """The latent states that the model predicts from the first observation and the actions.

        Each is also pulled towards that of the true observation (Ye et al., 2021,
        arXiv:2111.00210), which teaches the model much sooner than the returns alone would.
        """
        steps, represent = sample.steps, self._parts["representation"]
        states, predicted = [_layer_norm(represent(features[0]))], []
        width = states[0].shape[1]
        for taken in torch.from_numpy(steps.actions[:-1]):
            action = (taken[:, None] == torch.arange(self._actions)).float()
            outputs = self._parts["dynamics"](torch.cat([states[-1], action], dim=1))
            states.append(_layer_norm(states[-1] + outputs[:, :width]))
            predicted.append(outputs[:, width:])
        latents, outputs = torch.stack(states), torch.stack(predicted)
        with torch.no_grad():
            observed = _layer_norm(represent(features[1:]))
        exists = torch.from_numpy(sample.exists)
        turns = torch.from_numpy(steps.signs[:-1]).long() + 1  # their places among `SIGNS`
        turn_errors = cross_entropy(outputs[..., 1:].transpose(1, 2), turns, reduction="none")
        reward_errors = symlog_errors(outputs[..., 0], steps.rewards[:-1])
        is_turn_known = exists[:-1] & ~torch.from_numpy(steps.is_cut[:-1])
        return latents, {
            "update/reward_loss": _mean(reward_errors.square(), exists[:-1]),
            "update/turn_loss": _mean(turn_errors, is_turn_known),
            "update/consistency_loss": _mean(
                (latents[1:] - observed).square().mean(-1), exists[1:]
            ),
        }


def symlog_errors(outputs: Tensor, targets: np.ndarray) -> Tensor:
    """The error of each prediction symexp(output), divided by 1 + |prediction|.

    For a small error that is output - symlog(target), and it has the same gradient of 1. The
    division keeps large returns from swamping the loss. The divisor does not depend on the target,
    so the prediction settles at the targets' mean. A fit to symlog(target) would not: it
    undervalues a rare, large reward.
    """
    predicted = symexp(outputs.detach().numpy())
    shortfall = (targets - predicted) / (1 + np.abs(predicted))
    return outputs - (outputs.detach() + torch.from_numpy(shortfall))


def _layer_norm(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPSILON)


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    return (values * counts).sum() / counts.sum().clamp(min=1)
