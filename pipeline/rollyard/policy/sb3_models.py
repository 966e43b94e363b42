"""A Stable-Baselines3 MLP model as a policy. Nothing in its files is run as code."""

import base64
import io
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollyard.core.errors import InputError
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.policy import SingleAgentPolicy

Tensors = dict[str, np.ndarray]

_MAX_BYTES = 2**30
# What a pickled array is made of. Every other name in a pickle stands for an `_Inert`.
_ARRAY_PARTS = re.compile(
    r"numpy\.(ndarray|dtype)|numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)"
    r"|collections\.OrderedDict"
)
_INSTEAD = "Play it to log a dataset, and clone that with algorithm=bc."
_TD3_NOISE = 0.1  # it has no distribution, so this is what `sample` adds


class _Family(NamedTuple):
    name: str
    layers: str  # a pattern for the names of the actor's layers, which are saved in their order
    head: str
    activation: str


_FAMILIES = {
    "action_net.weight": _Family(
        "sb3_actor_critic",
        r"mlp_extractor\.(shared|policy)_net\.\d+|action_net",
        "distribution",
        "tanh",
    ),
    "q_net.q_net.0.weight": _Family("sb3_dqn", r"q_net\.q_net\.\d+", "values", "relu"),
    "actor.log_std.weight": _Family("sb3_sac", r"actor\.(latent_pi\.\d+|mu)", "squashed", "relu"),
    "actor_target.mu.0.weight": _Family("sb3_td3", r"actor\.mu\.\d+", "squashed", "relu"),
}


def import_model(
    file: Path, statistics: Path | None, encoder: ObservationEncoder, decoder: ActionDecoder
) -> tuple[SingleAgentPolicy, list[str]]:
    """`statistics` is a VecNormalize file. Also returns what was not carried over."""
    data, saved = _read_zip(file)
    family = next((each for key, each in _FAMILIES.items() if key in saved), None)
    has_more = any(re.search("features_extractor|lstm", name) for name in saved)
    if family is None or has_more or encoder.images:
        raise InputError(
            f"{file} is not a plain MLP of PPO, A2C, DQN, SAC, TD3 or DDPG: it has images, memory, "
            f"its own feature extractor, SAC's use_sde or another algorithm. {_INSTEAD}"
        )
    names = [name.removesuffix(".weight") for name in saved if name.endswith(".weight")]
    layers = [
        (saved[f"{name}.weight"], saved[f"{name}.bias"])
        for name in names
        if re.fullmatch(family.layers, name)
    ]
    _require_same_spaces(file, data, layers, encoder, decoder)
    keywords, left = data.get("policy_kwargs") or {}, ["The critic and the optimiser's state."]
    if keywords.get("squash_output"):
        family = family._replace(head="squashed")
    layers[-1], tensors = _output_layer(family, layers[-1], saved, decoder, left)
    for index, (weight, bias) in enumerate(layers):
        tensors |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
    if statistics is None and data.get("_last_original_obs") is not None:
        if family.name == "sb3_actor_critic":  # it keeps that observation only behind VecNormalize
            statistics = _statistics_beside(file)
        elif (statistics := _statistics_that_fit(file, data, encoder)) is None:
            left.append(
                "The statistics of VecNormalize, if it was trained behind that. This kind of model "
                "does not say, and none lie beside it. --vec-normalize names their file."
            )
    tensors["observation_mean"], tensors["observation_std"], clip = _normalizer(statistics, encoder)
    network = MlpNetwork(
        {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()},
        [encoder.num_features, *(len(bias) for _, bias in layers)],
        _activation(keywords, family),
        clip,
        head=family.head,
    )
    is_masked = "maskable" in str(data.get("policy_class", {}).get("__module__"))
    steps = int(data.get("num_timesteps", 0))
    policy = SingleAgentPolicy(encoder.space, decoder.space, network, is_masked, family.name, steps)
    return policy, left


def _read_zip(file: Path) -> tuple[dict[str, Any], Tensors]:
    import torch

    try:
        with zipfile.ZipFile(file) as archive:
            if any(archive.getinfo(name).file_size > _MAX_BYTES for name in ("data", "policy.pth")):
                raise ValueError("it unpacks to more than 1 GiB")
            data = dict(json.loads(archive.read("data")))
            stream = io.BytesIO(archive.read("policy.pth"))
        weights = torch.load(stream, map_location="cpu", weights_only=True)
        return data, {name: tensor.double().numpy() for name, tensor in weights.items()}
    except Exception as error:  # which one depends on the byte that is wrong
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"{file} is not a whole Stable-Baselines3 model ({reason:.200}). "
            "Give the .zip that `model.save` wrote."
        ) from None


def _require_same_spaces(
    file: Path,
    data: dict[str, Any],
    layers: list[tuple[np.ndarray, np.ndarray]],
    encoder: ObservationEncoder,
    decoder: ActionDecoder,
) -> None:
    observed, acted = (
        vars(_pickled_under(key, data, file)) for key in ("observation_space", "action_space")
    )
    space, inputs, outputs = decoder.space, layers[0][0].shape[1], len(layers[-1][1])
    if inputs != encoder.num_features or list(observed.get("spaces", ())) != list(
        getattr(encoder.space, "spaces", ())
    ):
        raise InputError(
            f"{file} takes {inputs} inputs, and this env's {encoder.space!s:.200} does not give "
            "those. Name the env that it was trained on, in an experiment file if it had wrappers."
        )
    is_alike = outputs == (
        decoder.size if isinstance(space, spaces.MultiBinary) else decoder.num_outputs
    )
    if isinstance(space, spaces.Box):
        is_alike &= np.array_equal(acted.get("low", ()), space.low) and not decoder.num_options
        is_alike &= np.array_equal(acted.get("high", ()), space.high)
    else:
        is_alike &= "low" not in acted and np.array_equal(
            acted.get("nvec", ()), getattr(space, "nvec", ())
        )
    if not is_alike:
        raise InputError(
            f"{file} was trained on other actions than this env's {space!s:.200}. Name the env "
            "that it was trained on, in an experiment file if it had wrappers."
        )


def _output_layer(
    family: _Family,
    layer: tuple[np.ndarray, np.ndarray],
    saved: Tensors,
    decoder: ActionDecoder,
    left: list[str],
) -> tuple[tuple[np.ndarray, np.ndarray], Tensors]:
    """The last layer in the terms of an `ActionDecoder`, and the tensors of the deviations."""
    weight, bias = layer
    if isinstance(decoder.space, spaces.MultiBinary):  # one logit each becomes two options
        pairs = np.kron(np.eye(decoder.size), [[0], [1]])
        return (pairs @ weight, pairs @ bias), {"log_std": np.zeros(0)}
    if not decoder.num_continuous:
        return layer, {"log_std": np.zeros(0)}
    if family.name == "sb3_sac":
        return layer, {
            "log_std": saved["actor.log_std.bias"],
            "log_std_weight": saved["actor.log_std.weight"],
        }
    log_std = saved.get("log_std", np.full(decoder.size, np.log(_TD3_NOISE)))
    if log_std.ndim > 1:
        left.append("The state-dependent noise of use_sde. Greedy actions are the same.")
        log_std = np.full(decoder.size, np.log(_TD3_NOISE))
    if family.head == "squashed":
        return layer, {"log_std": log_std}
    # Its means are in the env's own units, and ours span the bounds from -1 to 1.
    offset, scale = decoder.scaling.offset, decoder.scaling.scale
    scale = np.where(scale > 0, scale, 1)
    return (weight / scale[:, None], (bias - offset) / scale), {"log_std": log_std - np.log(scale)}


def _activation(keywords: dict[str, Any], family: _Family) -> str:
    """Beside the pickle of its `policy_kwargs`, the model has each one as text."""
    if "activation_fn" not in keywords:
        return family.activation
    text = str(keywords["activation_fn"])
    if not (match := re.search(r"torch\.nn\.modules\.activation\.(Tanh|ReLU)'", text)):
        raise InputError(f"Only Tanh and ReLU can be imported, and not {text:.100}. {_INSTEAD}")
    return match[1].lower()


def _files_beside(file: Path) -> list[Path]:
    """RL Zoo puts the statistics in a folder beside the model, which is named after the env."""
    nearby = sorted([*file.parent.glob("*.pkl"), *file.parent.glob("*/vecnormalize.pkl")])
    nearby = [each for each in nearby if "buffer" not in each.name.lower()]
    return [each for each in nearby if "norm" in each.name.lower()] or nearby


def _statistics_beside(file: Path) -> Path:
    named = _files_beside(file)
    if len(named) != 1:
        raise InputError(
            f"{file} was trained behind VecNormalize, and {len(named)} files beside it could hold "
            "those statistics. Name the one that `VecNormalize.save` wrote with --vec-normalize."
        )
    return named[0]


def _statistics_that_fit(
    file: Path, data: dict[str, Any], encoder: ObservationEncoder
) -> Path | None:
    """An off-policy model keeps its last observation, both raw and as its network saw it."""
    nearby = _files_beside(file)
    if not nearby:
        return None
    raw, seen = encoder.blank(1, 0), encoder.blank(1, 0)
    for key, inputs in (("_last_original_obs", raw), ("_last_obs", seen)):
        last = _pickled_under(key, data, file)  # [envs, ...]
        first = {k: v[0] for k, v in last.items()} if isinstance(last, dict) else last[0]
        encoder.write(first, inputs.at(0))
    for statistics in nearby:
        mean, std, clip = _normalizer(statistics, encoder)
        normalized = np.clip((raw.features - mean) / std, -(clip or np.inf), clip or np.inf)
        if np.allclose(normalized, seen.features, atol=1e-4):
            return statistics
    raise InputError(
        f"{file} does not say whether it was trained behind VecNormalize, and {nearby[0]} does not "
        "fit its last observation. If that file belongs to it, name it with --vec-normalize. If "
        "none does, move the model to a folder of its own."
    )


def _normalizer(
    file: Path | None, encoder: ObservationEncoder
) -> tuple[np.ndarray, np.ndarray, float | None]:
    """The mean and the standard deviation of each feature, and where the result is clipped."""
    mean, std = np.zeros(encoder.num_features), np.ones(encoder.num_features)
    if file is None:
        return mean, std, None
    try:
        saved = _unpickled(file.read_bytes(), file)
        if not saved.norm_obs:
            return mean, std, None
        for field in encoder.fields:
            if isinstance(field.space, spaces.Box):
                moments = saved.obs_rms[field.path[0]] if field.path else saved.obs_rms
                mean[field.columns] = np.reshape(moments.mean, field.shape).ravel()
                std[field.columns] = np.sqrt(moments.var + saved.epsilon).ravel()
        return mean, std, float(saved.clip_obs)
    except InputError:
        raise
    except (OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} does not hold the VecNormalize statistics of every Box of this env's "
            f"observations ({error!r:.200}). Name the right file with --vec-normalize."
        ) from None


class _Inert:
    """It stands for any class or function, and only keeps the attributes that it is given."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if _ARRAY_PARTS.fullmatch(f"{module}.{name}"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        return _Inert


def _pickled_under(key: str, data: dict[str, Any], file: Path) -> Any:
    return _unpickled(base64.b64decode(data[key][":serialized:"]), file)


def _unpickled(content: bytes, file: Path) -> Any:
    try:
        return _ArraysOnly(io.BytesIO(content)).load()
    except Exception as error:  # which one depends on the byte that is wrong
        raise InputError(f"{file} is damaged ({error!r:.200}). Copy it again.") from None
