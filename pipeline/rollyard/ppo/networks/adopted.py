"""A user's RLModule as the whole network. It is called by its methods alone, without Ray."""

from typing import Any

import torch
from torch import Tensor

from rollyard.environment.actions import ActionDecoder
from rollyard.environment.inputs import Inputs
from rollyard.environment.observations import ObservationEncoder
from rollyard.environment.spaces import FieldPath
from rollyard.errors import InputError
from rollyard.experiment.schema import PolicySettings
from rollyard.ppo.networks.base import InputTensors, Network
from rollyard.ppo.networks.custom import TRIAL_ROWS, example_inputs, structured

# The names of RLlib's columns; tests/contract holds them.
OBS, ACTION_DIST_INPUTS, EMBEDDINGS = "obs", "action_dist_inputs", "embeddings"
_DISTRIBUTIONS = (None, "Categorical", "DiagGaussian", "MultiCategorical", "MultiDistribution")


def is_rl_module(thing: Any) -> bool:
    return hasattr(thing, "forward_train")


class AdoptedModule(Network):
    value_shift: Tensor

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
        self._output_columns, self._log_std_columns = _columns(decoder)
        for rows in TRIAL_ROWS:
            self._try_out(rows)
        self.flatten()

    def embed(self, inputs: InputTensors, starts: Any = None) -> tuple[dict[str, Any], Tensor]:
        batch = {OBS: structured(self, inputs)}
        # The hook that an RLModule implements. `forward_train` would also switch dropout on.
        return batch | self.custom._forward_train(batch), inputs.memory

    def outputs(self, embedding: dict[str, Any]) -> tuple[Tensor, Tensor]:
        given = embedding[ACTION_DIST_INPUTS]
        return given[:, self._output_columns], given[:, self._log_std_columns]

    def value(self, embedding: dict[str, Any]) -> Tensor:
        known = {"embeddings": embedding[EMBEDDINGS]} if EMBEDDINGS in embedding else {}
        values: Tensor = self.custom.compute_values({OBS: embedding[OBS]}, **known)
        return values.reshape(-1) + self.value_shift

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
                "draws each action independently, from a categorical or a clipped Gaussian. "
                f"Give only '{ACTION_DIST_INPUTS}' for those, or use RLlib's stock PPO."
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
    """Where our outputs and our log deviations lie among RLlib's distribution inputs."""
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
