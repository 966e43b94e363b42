"""RLlib's modules as exported policies, which act in numpy."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from rollyard.config.schema import Experiment
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.policy.numpy_networks import MlpNetwork, WorldModelNetwork
from rollyard.policy.player import ExportedNetwork
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.rllib.builtin.flat_envs import Scales

Tensors = dict[str, np.ndarray]


def export_module(
    module: Any,
    experiment: Experiment,
    coders: tuple[ObservationEncoder, ActionDecoder],
    scales: Scales,
    env_steps: int,
    observation_clip: float | None = None,
) -> SingleAgentPolicy:
    name, (encoder, decoder) = experiment.algorithm, coders
    tensors = {"observation_mean": scales.mean, "observation_std": scales.std}
    network: ExportedNetwork
    if name == "dreamerv3":
        tensors |= _dreamer_tensors(module)
        image = next((list(field.image) for field in encoder.fields if field.image), None)
        network = WorldModelNetwork(tensors, decoder.num_options, decoder.size, image)
    else:
        tensors |= _actor_tensors(module, decoder)
        hidden, activation = experiment.policy.hidden, experiment.policy.activation
        sizes = [encoder.num_features, *hidden, len(tensors[f"layers.{len(hidden)}.bias"])]
        network = MlpNetwork(tensors, sizes, activation, observation_clip)
    both = encoder.space, decoder.space
    return SingleAgentPolicy(*both, network, False, name, env_steps, huge_bound=decoder.huge_bound)


def _actor_tensors(module: Any, decoder: ActionDecoder) -> Tensors:
    """RLlib's last layer gives the logits, the means and, unless they are free, log deviations."""
    parts = module.encoder.actor_encoder, module.pi
    tensors, count = _linears(*parts), decoder.num_outputs
    last = f"layers.{len(tensors) // 2 - 1}"
    weight, bias = tensors[f"{last}.weight"], tensors[f"{last}.bias"]
    tensors |= {f"{last}.weight": weight[:count], f"{last}.bias": bias[:count]}
    if len(bias) > count:
        return tensors | {"log_std": bias[count:], "log_std_weight": weight[count:]}
    return tensors | {"log_std": _copy(parts[1].log_std) if decoder.num_continuous else bias[:0]}


def _dreamer_tensors(module: Any) -> Tensors:
    world, actor = module.world_model, module.actor
    parts = {
        "encoder": world.encoder,
        "before_gru": world.sequence_model.pre_gru_layer,
        "gru": world.sequence_model.gru_unit,
        "posterior": world.posterior_mlp,
        "latent": world.posterior_representation_layer,
        "actor": actor.mlp,
        "spread": getattr(actor, "std_mlp", nn.Identity()),
    }
    first = world.get_initial_state()
    tensors = {f"first_{name}": _copy(first[name].float()) for name in ("h", "z")}
    for name, part in parts.items():
        tensors |= _linears(part, prefix=name)
    return tensors


def _linears(*parts: nn.Module, prefix: str = "layers") -> Tensors:
    """The linear layers in order. A layer norm's gain and bias go with the layer before it."""
    tensors, index = {}, -1
    for layer in (layer for part in parts for layer in part.modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.LayerNorm):
            if is_linear := not isinstance(layer, nn.LayerNorm):
                index += 1
            tensors[f"{prefix}.{index}.{'weight' if is_linear else 'gain'}"] = _copy(layer.weight)
            if layer.bias is not None:
                tensors[f"{prefix}.{index}.bias"] = _copy(layer.bias)
    return tensors


def _copy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()
