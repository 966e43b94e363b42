"""A Stable-Baselines3 model as a policy, if all of its actor is known to be reproduced."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollyard.core.errors import InputError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.sb3_files import SavedModel, name_of
from rollyard.policy.sb3_spaces import ModelField, is_image, model_fields, require_same_actions
from rollyard.policy.sb3_statistics import statistics_for
from rollyard.policy.sb3_vec_normalize import Statistics

Tensors = dict[str, np.ndarray]
Layer = tuple[np.ndarray, np.ndarray]  # its weight and its bias

_INSTEAD = "Play it to log a dataset, and clone that with algorithm=bc."
_TD3_NOISE = 0.1  # it has no distribution, so this is what `sample` adds
# Means in the env's own units would lose their digits in float32 as shares of a wider range.
_HUGE_FOR_MEANS = 1e3
_HUGE_FOR_SQUASHED = 1e300  # a tanh spans its bounds, however far apart they are


class _Family(NamedTuple):
    name: str
    head: str
    activation: str  # the default
    stacks: tuple[str, ...]  # the actor's `nn.Sequential`s, where layers and activations alternate
    last: str | None  # the layer that follows them
    others: str  # a pattern for the weights that a greedy action does not depend on
    is_masked: bool = False
    has_quantiles: bool = False


_LINEAR = r"\d+\.(weight|bias)"
_ACTOR_CRITIC = _Family(
    "sb3_actor_critic",
    "distribution",
    "tanh",
    ("mlp_extractor.shared_net", "mlp_extractor.policy_net"),
    "action_net",
    rf"log_std|mlp_extractor\.value_net\.{_LINEAR}|value_net\.(weight|bias)",
)
_MASKABLE = _ACTOR_CRITIC._replace(is_masked=True)
_CRITICS = rf"critic(_target)?\.qf\d+\.{_LINEAR}"
_DQN = _Family("sb3_dqn", "values", "relu", ("q_net.q_net",), None, r"q_net_target\..*")
_QRDQN = _DQN._replace(
    stacks=("quantile_net.quantile_net",), others=r"quantile_net_target\..*", has_quantiles=True
)
_SAC = _Family(
    "sb3_sac",
    "squashed",
    "relu",
    ("actor.latent_pi",),
    "actor.mu",
    rf"actor\.log_std\.(weight|bias)|{_CRITICS}",
)
_TD3 = _Family("sb3_td3", "squashed", "relu", ("actor.mu",), None, rf"actor_target\..*|{_CRITICS}")

# A model does not name its algorithm, whose `predict` only calls that of its policy.
_POLICY_CLASSES = {
    "stable_baselines3.common.policies.ActorCriticPolicy": _ACTOR_CRITIC,
    "stable_baselines3.common.policies.MultiInputActorCriticPolicy": _ACTOR_CRITIC,
    "stable_baselines3.dqn.policies.DQNPolicy": _DQN,
    "stable_baselines3.dqn.policies.MultiInputPolicy": _DQN,
    "stable_baselines3.sac.policies.SACPolicy": _SAC,
    "stable_baselines3.sac.policies.MultiInputPolicy": _SAC,
    "stable_baselines3.td3.policies.TD3Policy": _TD3,
    "stable_baselines3.td3.policies.MultiInputPolicy": _TD3,
    "sb3_contrib.common.maskable.policies.MaskableActorCriticPolicy": _MASKABLE,
    "sb3_contrib.common.maskable.policies.MaskableMultiInputActorCriticPolicy": _MASKABLE,
    "sb3_contrib.qrdqn.policies.QRDQNPolicy": _QRDQN,
    "sb3_contrib.qrdqn.policies.MultiInputPolicy": _QRDQN,
    "sb3_contrib.tqc.policies.TQCPolicy": _SAC,
    "sb3_contrib.tqc.policies.MultiInputPolicy": _SAC,
}
_EXTRACTORS = (
    "stable_baselines3.common.torch_layers.FlattenExtractor",
    "stable_baselines3.common.torch_layers.CombinedExtractor",
)
_ACTIVATIONS = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
}
_KEYWORDS = {
    # These are read here.
    *("activation_fn", "features_extractor_class", "normalize_images", "squash_output", "use_sde"),
    # These show in the weights.
    *("net_arch", "sde_net_arch", "n_quantiles", "features_extractor_kwargs"),
    # These bear only on training, on the critic or on the noise of use_sde.
    *("ortho_init", "optimizer_class", "optimizer_kwargs", "device", "n_critics"),
    *("share_features_extractor", "log_std_init", "full_std", "use_expln", "clip_mean"),
}


class ImportedModel(NamedTuple):
    policy: SingleAgentPolicy
    vec_normalize: Path | None  # the file whose statistics it has
    not_carried_over: list[str]


def import_model(file: Path, named: Path | None, envs: EnvBatch) -> ImportedModel:
    """`named` is the VecNormalize file that the user has given. It may step `envs`."""
    model = SavedModel(file)
    family, keywords = _family_of(model)
    layers = _actor_of(model, family)
    if envs.encoder.images:
        raise _refused(model, f"the image {envs.encoder.images[0].name}")
    fields = model_fields(model, envs.encoder)
    require_same_actions(model, envs.decoder.space)
    decoder = _decoder_for(model, family, envs.decoder)
    omitted = ["The critic and the optimiser's state."]
    layers[-1], tensors = _output_layer(model, family, layers[-1], decoder, omitted)
    sizes = [envs.encoder.num_features, *(len(bias) for _, bias in layers)]
    if [weight.shape[1] for weight, _ in layers] + [decoder.num_outputs] != sizes:
        raise _refused(model, "layers that do not fit its spaces")
    for index, (weight, bias) in enumerate(layers):
        tensors |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
    order = np.concatenate([field.columns for field in fields]).argsort()
    for name in tensors.keys() & ["layers.0.weight", "log_std_weight" if len(layers) == 1 else ""]:
        tensors[name] = tensors[name][:, order]

    def policy_with(statistics: Statistics | None) -> SingleAgentPolicy:
        scales, clip, unclipped = _normalizer(statistics, fields, keywords, sizes[0])
        arrays = {k: np.ascontiguousarray(v, np.float32) for k, v in (tensors | scales).items()}
        network = MlpNetwork(arrays, sizes, family.activation, clip, 1, family.head, unclipped)
        parts = envs.encoder.space, decoder.space, network, family.is_masked
        return SingleAgentPolicy(*parts, family.name, model.steps, huge_bound=decoder.huge_bound)

    statistics, remarks = statistics_for(model, fields, named, envs, policy_with(None))
    taken = statistics.file if statistics else None
    return ImportedModel(policy_with(statistics), taken, omitted + remarks)


def _refused(model: SavedModel, what: str) -> InputError:
    return InputError(
        f"{model.file} has {what:.300}, which cannot be imported. Only the plain MLP policies of "
        "PPO, A2C, DQN, SAC, TD3, DDPG, TRPO, TQC, QRDQN and MaskablePPO can, with Tanh or ReLU. "
        f"{_INSTEAD}"
    )


def _family_of(model: SavedModel) -> tuple[_Family, dict[str, Any]]:
    """Also its `policy_kwargs`."""
    name = name_of(model.require("policy_class"))
    if (family := _POLICY_CLASSES.get(name)) is None:
        raise _refused(model, f"the policy class {name}")
    keywords = model.require("policy_kwargs")
    if not isinstance(keywords, dict):
        raise _refused(model, "policy_kwargs that are no plain dict")
    if unknown := keywords.keys() - _KEYWORDS:
        raise _refused(model, f"the policy_kwargs {', '.join(sorted(map(str, unknown)))}")
    extractor = keywords.get("features_extractor_class")
    if extractor is not None and name_of(extractor) not in _EXTRACTORS:
        raise _refused(model, f"the features extractor {name_of(extractor)}")
    if family is _SAC and keywords.get("use_sde"):
        raise _refused(model, "use_sde in an actor of SAC's kind")
    if "activation_fn" in keywords:
        if (name := name_of(keywords["activation_fn"])) not in _ACTIVATIONS:
            raise _refused(model, f"the activation {name}")
        family = family._replace(activation=_ACTIVATIONS[name])
    return family._replace(head="squashed") if keywords.get("squash_output") else family, keywords


def _actor_of(model: SavedModel, family: _Family) -> list[Layer]:
    """Each weight of the model is in these layers, or is known to play no part in acting."""
    weights, names = model.weights, list[str]()
    for stack in family.stacks:
        index = 0
        while f"{stack}.{index}.weight" in weights:
            names.append(f"{stack}.{index}")
            index += 2
    names += filter(None, [family.last])
    used = [f"{name}.{part}" for name in names for part in ("weight", "bias")]
    unknown = [name for name in weights if not (name in used or re.fullmatch(family.others, name))]
    if unknown:
        raise _refused(model, f"the weights {', '.join(unknown)}")
    if not used or [np.ndim(weights.get(name, 0)) for name in used] != [2, 1] * len(names):
        raise _refused(model, "other layers than linear ones with a bias")
    if not all(np.isfinite(weights[name]).all() for name in used):
        raise InputError(f"{model.file} has weights that are not finite. Give an earlier model.")
    return [(weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in names]


def _decoder_for(model: SavedModel, family: _Family, env_decoder: ActionDecoder) -> ActionDecoder:
    space = env_decoder.space
    if not (family.head == "squashed" and isinstance(space, spaces.Box)):
        return ActionDecoder(space, _HUGE_FOR_MEANS)
    decoder = ActionDecoder(space, _HUGE_FOR_SQUASHED)
    with np.errstate(over="ignore"):
        width = space.high - space.low  # in the dtype of the space, as they compute it
    if decoder.unbounded_fields() or not np.isfinite(width).all():
        raise InputError(
            f"{model.file} spreads its actions over {space!s:.200}, whose width overflows, so they "
            "are not finite. Declare the bounds that the env needs, and train it again."
        )
    return decoder


def _output_layer(
    model: SavedModel, family: _Family, layer: Layer, decoder: ActionDecoder, omitted: list[str]
) -> tuple[Layer, Tensors]:
    """The last layer in the terms of an `ActionDecoder`, and the tensors of the deviations."""
    (weight, bias), saved = layer, model.weights
    if family.has_quantiles:  # an action's value is their mean
        weight = weight.reshape(-1, decoder.num_options, weight.shape[1]).mean(axis=0)
        bias = bias.reshape(-1, decoder.num_options).mean(axis=0)
    if isinstance(decoder.space, spaces.MultiBinary) and not family.is_masked:
        pairs = np.kron(np.eye(len(bias)), [[0], [1]])  # one logit each becomes two options
        weight, bias = pairs @ weight, pairs @ bias
    if not decoder.num_continuous:
        return (weight, bias), {"log_std": np.zeros(0)}
    if "actor.log_std.weight" in saved:
        return layer, {
            "log_std": saved["actor.log_std.bias"],
            "log_std_weight": saved["actor.log_std.weight"],
        }
    log_std = saved.get("log_std", np.full(decoder.size, np.log(_TD3_NOISE)))
    if log_std.ndim > 1:
        omitted.append("The state-dependent noise of use_sde. Greedy actions are the same.")
        log_std = np.full(decoder.size, np.log(_TD3_NOISE))
    if family.head == "squashed":
        return layer, {"log_std": log_std}
    # Its means are in the env's own units, and ours span the bounds from -1 to 1.
    offset, scale = decoder.scaling.offset, decoder.scaling.scale
    scale = np.where(scale > 0, scale, 1)
    return (weight / scale[:, None], (bias - offset) / scale), {"log_std": log_std - np.log(scale)}


def _normalizer(
    statistics: Statistics | None, fields: list[ModelField], keywords: dict[str, Any], width: int
) -> tuple[Tensors, float | None, list[int]]:
    """An `MlpNetwork`'s mean and standard deviation, its clip, and what it leaves unclipped."""
    mean, std, clip, unclipped = np.zeros(width), np.ones(width), None, list[int]()
    if statistics is not None and statistics.is_normalized.any():
        mean, std, clip = statistics.mean, statistics.std.copy(), statistics.clip
        for field in fields:
            # Only a clip below 1 would change the zeros and ones of a discrete field.
            may_be_cut = field.is_box or clip < 1
            if may_be_cut and not statistics.is_normalized[field.columns].any():
                unclipped += field.columns.tolist()
    for field in fields:
        if is_image(field.space) and keywords.get("normalize_images", True):
            std[field.columns] *= 255
    if clip == np.inf:
        clip, unclipped = None, []
    return {"observation_mean": mean, "observation_std": std}, clip, unclipped
