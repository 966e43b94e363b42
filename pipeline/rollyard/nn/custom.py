"""A user's own network: a torch module as the encoder, or an RLModule as the whole.

An RLModule is called by its methods alone, without Ray.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rollyard.core.errors import InputError
from rollyard.environment.spaces.inputs import History, Inputs
from rollyard.nn.network import InputTensors, Network

if TYPE_CHECKING:
    from rollyard.config.schema import PolicySettings
    from rollyard.environment.spaces.actions import ActionDecoder
    from rollyard.environment.spaces.observations import ObservationEncoder
    from rollyard.environment.spaces.structure import FieldPath

# A stray `squeeze` shows only with one row.
TRIAL_ROWS = (3, 1)

# The names of RLlib's columns; tests/contract checks that they still match.
OBS, ACTION_DIST_INPUTS, EMBEDDINGS = "obs", "action_dist_inputs", "embeddings"
_DISTRIBUTIONS = (None, "Categorical", "DiagGaussian", "MultiCategorical", "MultiDistribution")


def structured(network: Network, inputs: InputTensors) -> Any:
    """The observations in the dicts and tuples of their space, each field [rows, *shape].

    A Box is normalised floats, and a discrete field indices from zero. With several frames, they
    are an axis after the rows.
    """
    encoder, frames = network.encoder, network.settings.frames
    images = zip(encoder.images, network.images(inputs.pixels), strict=True)
    fields = {field.path: image.standardized() for field, image in images}
    features = network.normalize(inputs.features).unflatten(1, (frames, encoder.num_features))
    for field in encoder.others:
        block = features[:, :, field.columns]
        if field.one_hot:
            parts = block.split(field.counts.tolist(), dim=2)
            block = torch.stack([part.argmax(dim=2) for part in parts], dim=2)
        fields[field.path] = block.reshape(-1, frames, *field.shape)
    given = {
        path: (part[:, 0] if frames == 1 else part).contiguous() for path, part in fields.items()
    }
    return encoder.nest(given)


def example_inputs(network: Network, rows: int) -> InputTensors:
    blank = network.encoder.blank(rows, network.decoder.num_options)
    return InputTensors.of(History(blank, network.settings.frames, network.memory_width).inputs)


@torch.no_grad()
def embedding_width(network: Network, module: nn.Module) -> int:
    """Call the module to find its output's width. That also gives lazy layers their shapes."""
    for rows in TRIAL_ROWS:
        output = module.eval()(structured(network, example_inputs(network, rows)))
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != rows:
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"policy.custom: for a batch of {rows}, `forward` must return one tensor of shape "
                f"({rows}, any width), not {got}. Rollyard adds the action and value layers."
            )
    return int(output.shape[1])


def is_rl_module(thing: Any) -> bool:
    return hasattr(thing, "forward_train")


class RLModuleNetwork(Network):
    value_shift: Tensor
    _output_columns: Tensor
    _log_std_columns: Tensor

    def __init__(
        self,
        encoder: ObservationEncoder,
        decoder: ActionDecoder,
        settings: PolicySettings,
        normalized: bool,
        module: Any,
    ) -> None:
        super().__init__(encoder, decoder, settings, normalized)
        if not hasattr(module, "compute_values"):
            raise InputError(
                "policy.custom: an RLModule needs `compute_values` (ValueFunctionAPI)."
            )
        if module.is_stateful() or settings.memory != "none":
            raise InputError(
                "policy.custom: an RLModule cannot have memory here. Use policy.frames, or give a "
                "plain torch module and set policy.memory."
            )
        self.custom = module.eval()
        self.register_buffer("value_shift", torch.zeros(1))
        # As lists, they would be sent to a GPU at each use.
        for name, columns in zip(("_output", "_log_std"), _columns(decoder), strict=True):
            self.register_buffer(f"{name}_columns", torch.tensor(columns).long(), persistent=False)
        for rows in TRIAL_ROWS:
            self._try_out(rows)
        self.flatten()

    def embed(self, inputs: InputTensors, starts: Any = None) -> tuple[Any, Tensor]:
        batch = {OBS: structured(self, inputs)}
        # The hook that an RLModule implements. `forward_train` would also switch dropout on.
        return batch | self.custom._forward_train(batch), inputs.memory

    def outputs(self, embedding: Any) -> tuple[Tensor, Tensor]:
        given = embedding[ACTION_DIST_INPUTS]
        return given[:, self._output_columns], given[:, self._log_std_columns]

    def value(self, embedding: Any) -> Tensor:
        known = {"embeddings": embedding[EMBEDDINGS]} if EMBEDDINGS in embedding else {}
        values: Tensor = self.custom.compute_values({OBS: embedding[OBS]}, **known)
        return values.reshape(-1) + self.value_shift

    def value_outputs(self, embedding: Any) -> Tensor:
        return self.value(embedding)[:, None]

    @torch.no_grad()
    def action_std(self, inputs: Inputs) -> float:
        few = inputs.at(slice(None, None, 1 + len(inputs.features) // 64))
        embedding, _ = self.embed(InputTensors.of(few, self.weights.device))
        return float(self.outputs(embedding)[1].exp().mean())

    def shift_values(self, shift: float) -> None:
        self.value_shift += shift

    @torch.no_grad()
    def _try_out(self, rows: int) -> None:
        width = len(self._output_columns) + len(self._log_std_columns)
        embedding, _ = self.embed(example_inputs(self, rows))
        if "actions" in embedding or _distribution_name(self.custom) not in _DISTRIBUTIONS:
            raise InputError(
                "policy.custom: this RLModule picks its own actions or distribution. Rollyard "
                "samples each action independently, from a categorical or a clipped Gaussian. "
                f"Give only '{ACTION_DIST_INPUTS}' for those, or use RLlib's own PPO."
            )
        shape = tuple(getattr(embedding.get(ACTION_DIST_INPUTS), "shape", ()))
        if shape != (rows, width) or len(self.value(embedding)) != rows:
            raise InputError(
                f"policy.custom: for a batch of {rows}, the RLModule must give {rows} values and "
                f"'{ACTION_DIST_INPUTS}' of shape {(rows, width)}, not {shape}: logits for each "
                "discrete action, and means and then log deviations for each continuous one."
            )


def _distribution_name(module: Any) -> str | None:
    try:
        kind = module.get_train_action_dist_cls()
    except (ValueError, NotImplementedError):  # RLlib has no default for a nested space
        return None
    # For some spaces RLlib makes a subclass, named after its base, that only fills in arguments.
    names = (base.__name__ for base in (kind.__mro__ if kind else ()))
    return next((name.removeprefix("Torch") for name in names if "Partial" not in name), None)


def _columns(decoder: ActionDecoder) -> tuple[list[int], list[int]]:
    """The columns of our outputs and our log stds within RLlib's distribution inputs."""
    fields = {field.path: field for field in decoder.fields}
    outputs: dict[FieldPath, range] = {}
    log_stds: dict[FieldPath, range] = {}
    start = 0
    for path in sorted(fields):  # RLlib goes through a Dict by its sorted keys
        columns, is_choice = fields[path].columns, fields[path].is_choice
        width = int(decoder.choices[columns].sum()) if is_choice else columns.stop - columns.start
        outputs[path] = range(start, start + width)
        log_stds[path] = range(start + width, start + width * (1 if is_choice else 2))
        start = log_stds[path].stop
    return (
        [column for path in fields for column in outputs[path]],
        [column for path in fields for column in log_stds[path]],
    )
