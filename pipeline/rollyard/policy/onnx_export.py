"""Writing a policy as an ONNX file, once onnxruntime has shown that it acts the same."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollyard.core.errors import InputError, RunError
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.picking import allow_only_items
from rollyard.environment.spaces.structure import describe
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.onnx_graph import PolicyGraph
from rollyard.policy.player import Player, decided
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.pooling_network import PoolingNetwork
from rollyard.policy.torch_network import TorchNetwork
from rollyard.policy.typical_inputs import typical_inputs, typical_sets

FORMAT_VERSION = 1
_OPSET = 18
_BATCH_SIZES, _STEPS = (1, 7), 8
_TOLERANCE = 1e-4
_BY_OPTION = "action_mask", "scores", "sampled_scores"

# Each input or output's name, with its dtype and its shape after the batch axis.
Signature = dict[str, tuple[str, tuple[int | str, ...]]]


def export_onnx(policy: SingleAgentPolicy, file: Path) -> tuple[Signature, Signature]:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError("export: this needs: pip install onnx onnxscript onnxruntime") from None
    both, network = (policy.observation_space, policy.action_space), policy._network
    if isinstance(network, MlpNetwork):
        clips, network = network.clips(), TorchNetwork.like(both, network)
        network.module.observation_clip = torch.from_numpy(clips)  # type: ignore[assignment]
    if isinstance(network, PoolingNetwork):
        network = TorchNetwork.pooling_as(network)
    if not isinstance(network, TorchNetwork):
        raise InputError(
            "export: a table, DreamerV3, a search and options cannot be written as ONNX. Use "
            "`load_policy`, or `rollyard record` this policy and clone it with algorithm=bc."
        )
    graph = PolicyGraph(network.module, policy).eval()
    rng = np.random.default_rng(0)
    example, _ = _sample(graph, policy, rng, 3)
    with network.running():
        content = _convert(graph, example, policy)

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    for rows in _BATCH_SIZES:
        _compare(session, graph, policy, rng, rows)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise InputError(f"export: cannot write {file}: {error.strerror}.") from None
    outputs = zip(graph.output_names, session.run(None, example), strict=True)
    inputs, results = _signature(example), _signature(dict(outputs))
    varying = [
        name for name, table in zip(inputs, graph.item_axes, strict=False) if table is not None
    ]
    for signature, names in ((inputs, varying), (results, [])):
        for name in signature.keys() & {*names, *(_BY_OPTION if graph.decoder.pick else ())}:
            dtype, (_, *shape) = signature[name]
            signature[name] = dtype, ("items" if name in names else "options", *shape)
    return inputs, results


def _convert(
    graph: PolicyGraph, example: dict[str, np.ndarray], policy: SingleAgentPolicy
) -> bytes:
    batch, tables = torch.export.Dim("batch"), graph.network.encoder.tables
    items = [torch.export.Dim(f"items_{index}") for index in range(len(tables))]
    axes: list[dict[int, Any]] = [{0: batch} for _ in example]
    for own, table in zip(axes, graph.item_axes, strict=False):
        own |= {} if table is None else {1: items[table]}
    if graph.takes_mask and graph.decoder.pick:
        axes[len(graph.item_axes)][1] = torch.export.Dim.DYNAMIC
    try:
        with _quietly():
            program = torch.onnx.export(
                graph,
                tuple(map(torch.from_numpy, example.values())),
                input_names=graph.input_names,
                output_names=graph.output_names,
                dynamic_shapes=(tuple(axes),),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(
            f"export: torch cannot write this network as ONNX: {cause}\nIn a custom module, avoid "
            "Python branches on a tensor's values, and write `x.shape[0]` for `len(x)`."
        ) from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # tracebacks, with this machine's paths
    facts = {
        "rollyard_format_version": FORMAT_VERSION,
        "observation_space": describe(policy.observation_space),
        "action_space": describe(policy.action_space),
        "sampled": policy.sampled,
    }
    for key, value in facts.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    content: bytes = model.SerializeToString()
    return content


def _compare(
    session: Any, graph: PolicyGraph, policy: SingleAgentPolicy, rng: np.random.Generator, rows: int
) -> None:
    """Scores within rounding, and actions as the scores imply: a near tie then cannot mislead."""
    decoder = graph.decoder.with_room(_most_items(rows))
    latest = graph.network.encoder.blank(rows, decoder.num_options)
    player = Player(policy._network, decoder, latest)
    state: dict[str, np.ndarray] = {}
    for step in range(_STEPS):
        feed, inputs = _sample(graph, policy, rng, rows)
        latest.put(slice(None), inputs)
        expected, _ = player.outputs(is_first_step=step == 0)
        got = dict(zip(graph.output_names, session.run(None, feed | state), strict=True))
        state = {"state": got["next_state"]} if graph.state_width else {}
        head = policy._network.head
        deciding = got.get("sampled_scores", got["scores"])
        values = decoder.to_values(decided(decoder, head, deciding, inputs.masks))
        # A network that masks for itself has huge logits, which must not set the scale.
        scale = np.abs(expected).max(initial=1, where=np.abs(expected) < 1e6)
        pairs = [("scores", expected, _TOLERANCE * scale)]
        for name, field in zip(graph.output_names, decoder.fields, strict=False):
            wanted = values[:, field.columns].astype(field.space.dtype).astype(float)
            pairs.append((name, wanted, _TOLERANCE * decoder.scaling.scale[field.columns]))
        for name, wanted, margin in pairs:
            if not np.allclose(got[name].reshape(rows, -1), wanted, rtol=1e-6, atol=margin):
                raise RunError(
                    f"export: for a batch of {rows}, the ONNX graph's {name} differ from the "
                    "policy's, so nothing was written. In a custom module, look for randomness "
                    "or for Python code that depends on the batch."
                )


def _sample(
    graph: PolicyGraph, policy: SingleAgentPolicy, rng: np.random.Generator, rows: int
) -> tuple[dict[str, np.ndarray], Inputs]:
    """Observations like those of training, for the graph and as the policy encodes them."""
    arrays, inputs = typical_inputs(policy, rng, rows)
    sets = typical_sets(policy, rng, inputs, _most_items(rows))
    if graph.decoder.pick is not None:
        inputs = _with_masks_of_items(graph, inputs, rng)
    feed = dict(zip(graph.input_names, [*arrays.values(), *sets], strict=False))
    if graph.takes_mask:
        feed["action_mask"] = inputs.masks
    if graph.state_width:
        feed["state"] = np.zeros((rows, graph.state_width), np.float32)
    return feed, inputs


def _most_items(rows: int) -> int:
    """It differs between the batches, so that a size which is fixed in the graph shows."""
    return 2 * rows + 3


def _with_masks_of_items(graph: PolicyGraph, inputs: Inputs, rng: np.random.Generator) -> Inputs:
    encoder, decoder = (
        graph.network.encoder,
        graph.decoder.with_room(_most_items(len(inputs.masks))),
    )
    inputs = inputs._replace(masks=np.ones((len(inputs.masks), decoder.num_options), bool))
    for row in range(len(inputs.masks)):
        allow_only_items(encoder, decoder, inputs.at(row))
    if graph.takes_mask:
        inputs.masks[:] &= rng.random(inputs.masks.shape) < 0.7
    return inputs


def _signature(arrays: dict[str, np.ndarray]) -> Signature:
    return {name: (str(array.dtype), array.shape[1:]) for name, array in arrays.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own workings in logs, warnings and prints."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
