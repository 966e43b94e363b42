"""A policy as the text of one C header. `c_policy.h.jinja` has the code."""

import re
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from rollyard.core.errors import InputError
from rollyard.environment.spaces.structure import Leaf, bounds_of, field_name, leaves, size_of
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.policy import SingleAgentPolicy

_MOST_WEIGHTS = 4_000_000
_MOST_LISTED = 64  # elements of one field, each on its own line of the comment
_Tables = dict[str, np.ndarray]


class Header(NamedTuple):
    text: str
    flash: int  # bytes of its tables, to which the code adds about a thousand
    ram: int  # bytes of its state, which holds all the scratch space


class _Network(NamedTuple):
    tables: _Tables
    sizes: list[int]
    activation: str
    memory: str | None = None
    memory_size: int = 0


def header_of(policy: SingleAgentPolicy, name: str, warnings: Sequence[str] = ()) -> Header:
    """`name` is the prefix of all that it declares."""
    network, encoder, decoder = _network_of(policy), policy._encoder, policy._decoder
    tables = network.tables | _observation_tables(policy) | _action_tables(policy)
    if (count := sum(table.size for table in tables.values())) > _MOST_WEIGHTS:
        raise InputError(
            f"export: this network has {count:,} weights, past the limit of {_MOST_WEIGHTS:,} "
            "for C. Use --onnx, or train with a smaller policy.hidden."
        )
    frames, atoms = policy._network.frames, len(tables.get("atoms", ()))
    buffered = network.sizes if atoms else network.sizes[:-1]
    state = {
        "frames": frames * encoder.num_features,
        "x": max(buffered[::2]),
        "y": max(buffered[1::2], default=1),
        "scores": decoder.num_outputs,
    }
    if network.memory:
        state |= {"memory": policy._network.memory_width, "gates": 2 * len(tables["bias_ih"])}
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"comment": _comment, "literals": _literals, "c_type": _c_type}
    text = templates.get_template("c_policy.h.jinja").render(
        network._asdict(),
        name=name,
        NAME=name.upper(),
        algorithm=_comment(policy.algorithm),
        warnings=warnings,
        arrays=_meanings(policy),
        tables=tables,
        state=state,
        observations=sum(size_of(field.space) for field in encoder.fields),
        features=encoder.num_features,
        frames=frames,
        layers=list(pairwise(network.sizes)),
        atoms=atoms,
        actions=decoder.size,
        choices=len(decoder.choices),
        options=decoder.num_options if policy.masked else 0,
        is_squashed=policy._network.head == "squashed",
    )
    return Header(text, 4 * count, 4 + 4 * sum(state.values()))


def action_places(policy: SingleAgentPolicy) -> np.ndarray:
    """Where each column of a decision goes in `action`, which is in the space's own order."""
    starts, start = {}, 0
    for path, leaf in leaves(policy.action_space, "action"):
        starts[path], start = start, start + size_of(leaf)
    fields = policy._decoder.fields
    return np.concatenate([starts[each.path] + np.arange(size_of(each.space)) for each in fields])


def _network_of(policy: SingleAgentPolicy) -> _Network:
    network, settings = policy._network, policy._network.describe().get("settings", {})
    if part := _unsupported_part(policy, settings):
        clone = (
            ""
            if policy._encoder.sets
            else ", or `rollyard record` it and clone it with algorithm=bc"
        )
        raise InputError(
            f"export: C holds MLPs, with frames, an LSTM or a GRU, and this policy has {part}. "
            f"Use --onnx or `load_policy`{clone}."
        )
    tensors = network.tensors
    tables = {"mean": tensors["observation_mean"], "std": tensors["observation_std"]}
    if isinstance(network, MlpNetwork):
        tables["limit"], activation = network.clips(), network.activation
        layers = [f"layers.{index}" for index in range(len(network.sizes) - 1)]
    else:
        module: Any = vars(network)["module"]
        tables["limit"] = np.full_like(tables["mean"], module.observation_clip)
        activation = settings["activation"]
        layers = [f"actor.{2 * index}" for index in range(len(settings["hidden"]) + 1)]
    for index, layer in enumerate(layers):
        tables |= {f"{part}{index}": tensors[f"{layer}.{part}"] for part in ("weight", "bias")}
    if "atoms" in tensors:
        tables["atoms"] = tensors["atoms"]
    sizes = [tables["weight0"].shape[1], *(len(tensors[f"{layer}.bias"]) for layer in layers)]
    if not network.memory_width:
        return _Network(tables, sizes, activation)
    for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
        tables[part] = tensors[f"memory.rnn.{part}_l0"]
    return _Network(tables, sizes, activation, settings["memory"], settings["memory_size"])


def _unsupported_part(policy: SingleAgentPolicy, settings: dict[str, Any]) -> str | None:
    kind = policy._network.describe()["kind"]
    parts = {
        "sets or graphs": policy._encoder.sets,
        f"a network of the kind {kind}": kind not in ("mlp", "torch"),
        "images": policy._encoder.images,
        "a custom network": settings.get("custom"),
        "a transformer": settings.get("memory") == "transformer",
    }
    return next((part for part, is_there in parts.items() if is_there), None)


def _observation_tables(policy: SingleAgentPolicy) -> _Tables:
    """For each observed number, how many values it can take if it is discrete, and the first."""
    fields = policy._encoder.fields
    if not any(field.one_hot for field in fields):
        return {}
    both = [
        (field.counts, field.low) if field.one_hot else np.zeros((2, size_of(field.space)), int)
        for field in fields
    ]
    counts, firsts = np.hstack(both)
    return {"categories": counts, "first_category": firsts.astype(float)}


def _action_tables(policy: SingleAgentPolicy) -> _Tables:
    decoder = policy._decoder
    offset, scale, low, high, whole = decoder.scaling
    tables = {"place": action_places(policy), "offset": offset}
    if len(decoder.choices):
        tables["options"] = decoder.choices
    if decoder.num_continuous:
        tables |= {"scale": scale, "low": low, "high": high, "is_whole": whole.astype(int)}
    return tables


def _meanings(policy: SingleAgentPolicy) -> dict[str, list[dict[str, str]]]:
    """The lines of the comment, for each array."""
    arrays: dict[str, list[dict[str, str]]] = {"observation": [], "mask": [], "action": []}
    for root, space in (("observation", policy.observation_space), ("action", policy.action_space)):
        start = 0
        for path, leaf in leaves(space, root):
            for count, meaning in _elements(field_name(root, path), leaf):
                arrays[root].append({"places": _places(start, count), "meaning": meaning})
                start += count
    decoder = policy._decoder
    for field in decoder.fields if policy.masked else ():
        if field.is_choice:
            own, name = decoder.options_of(field.columns), field_name("action", field.path)
            meaning = f"for each option of {name}, 1 if it is allowed and otherwise 0"
            places = _places(own.start, own.stop - own.start)
            arrays["mask"].append({"places": places, "meaning": meaning})
    return arrays


def _elements(name: str, leaf: Leaf) -> list[tuple[int, str]]:
    (lows, highs), shape = bounds_of(leaf), leaf.shape or ()
    if len(lows) > _MOST_LISTED:
        return [(len(lows), f"{name}, of shape {shape}, row by row")]
    return [
        (1, f"{name}{list(index) if index else ''}, from {low:.7g} to {high:.7g}")
        for index, low, high in zip(np.ndindex(shape), lows, highs, strict=True)
    ]


def _places(start: int, count: int) -> str:
    return str(start) if count == 1 else f"{start} to {start + count - 1}"


def _comment(text: str) -> str:
    """A field's name must not end the comment."""
    return re.sub(r"[^\w ,.:;<>=+()\[\]'-]", "_", text, flags=re.ASCII)


def _c_type(values: np.ndarray) -> str:
    return "float" if values.dtype.kind == "f" else "long"


def _literals(values: np.ndarray) -> str:
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            texts = [f"{value!s}f" for value in values.astype(np.float32).ravel()]
        texts = [text.replace("inff", "INFINITY") for text in texts]
    else:
        texts = list(map(str, values.ravel().tolist()))
    lines = (", ".join(texts[start : start + 6]) for start in range(0, len(texts), 6))
    return textwrap.indent(",\n".join(lines), "    ")
