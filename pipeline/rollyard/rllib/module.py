"""The actor and critic as an RLModule."""

from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from rollyard.config.schema import PolicySettings
from rollyard.core.errors import InputError
from rollyard.environment.loading.references import importable_name
from rollyard.nn.building import build_network
from rollyard.nn.network import InputTensors

MODEL_KEYS = {
    "hidden": "fcnet_hiddens",
    "activation": "fcnet_activation",
    "convolutions": "conv_filters",
    "memory_size": "lstm_cell_size",
} | {
    name: name
    for name in ("log_std_init", "frames", "memory", "memory_steps", "custom", "custom_config")
}


def policy_settings_in(model_config: dict[str, Any]) -> PolicySettings:
    given = {name: model_config[key] for name, key in MODEL_KEYS.items() if key in model_config}
    if isinstance(given.get("hidden"), tuple):
        given["hidden"] = list(given["hidden"])
    if given.get("convolutions"):
        given["convolutions"] = [list(layer) for layer in given["convolutions"]]
    if model_config.get("use_lstm"):
        given["memory"] = "lstm"
    if callable(custom := given.get("custom")):
        given["custom"] = importable_name(custom, "custom")
    return PolicySettings(**given)


class PPOModule(TorchRLModule, ValueFunctionAPI):
    """Takes flat observations that are not yet normalised: the normaliser is part of it."""

    def setup(self) -> None:
        self.network = build_network(
            self.observation_space,
            self.action_space,
            policy_settings_in(self.model_config),
            self.model_config["seed"],
            self.model_config["normalized"],
        )

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, torch.Tensor]:
        """Logits, then means, then log stds, as RLlib's distributions expect them."""
        outputs, log_std = self.network.outputs(self._embed(batch))
        log_std = log_std.expand(len(outputs), -1)
        return {Columns.ACTION_DIST_INPUTS: torch.cat([outputs, log_std], dim=-1)}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        """The critic's values, in units of the learner's `reward_scale`."""
        return self.network.value(self._embed(batch))

    def _embed(self, batch: dict[str, Any]) -> Any:
        network = self.network
        if (
            network.memory_width
            or network.settings.frames > 1
            or network.encoder.images
            or network.encoder.sets
        ):
            raise InputError(
                "With images, frames or memory, the module does not take RLlib's batches. Act "
                "through `algorithm.to_policy()`."
            )
        features = torch.as_tensor(batch[Columns.OBS], dtype=torch.float32)
        features = features.reshape(len(features), -1)
        unused = features[:, :0]
        return network.embed(InputTensors(features, unused, unused, unused, unused))[0]
