"""The actor and critic as an RLModule."""

from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule

from rollyard.environment.actions import ActionDecoder
from rollyard.environment.observations import ObservationEncoder
from rollyard.experiment.schema import PolicySettings
from rollyard.ppo.network import ActorCritic

MODEL_KEYS = {
    "hidden": "fcnet_hiddens",
    "activation": "fcnet_activation",
    "log_std_init": "log_std_init",
}


def policy_settings_in(model_config: dict[str, Any]) -> PolicySettings:
    given = {name: model_config[key] for name, key in MODEL_KEYS.items() if key in model_config}
    if isinstance(given.get("hidden"), tuple):
        given["hidden"] = list(given["hidden"])
    return PolicySettings(**given)


class PPOModule(TorchRLModule, ValueFunctionAPI):
    """Takes flat observations that are not yet normalised: the normaliser is part of it."""

    def setup(self) -> None:
        self.network = ActorCritic(
            ObservationEncoder(self.observation_space),
            ActionDecoder(self.action_space),
            policy_settings_in(self.model_config),
            self.model_config["seed"],
            self.model_config["normalized"],
        )

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, torch.Tensor]:
        """Logits, then means, then log deviations, as RLlib's distributions expect them."""
        outputs = self.network.actor(self._features(batch))
        log_std = self.network.log_std.expand(len(outputs), -1)
        return {Columns.ACTION_DIST_INPUTS: torch.cat([outputs, log_std], dim=-1)}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        """In units of the learner's `reward_scale`."""
        return self.network.value(self._features(batch))

    def _features(self, batch: dict[str, Any]) -> torch.Tensor:
        observations = torch.as_tensor(batch[Columns.OBS], dtype=torch.float32)
        return self.network.normalize(observations.reshape(len(observations), -1))
