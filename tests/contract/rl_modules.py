"""An RLModule, as a user of RLlib would write it."""

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule


class Table(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.table = torch.nn.Embedding(
            int(self.observation_space.n), self.model_config["outputs"] + 1
        )
        torch.nn.init.zeros_(self.table.weight)

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.table(batch[Columns.OBS])[:, :-1]}

    def compute_values(self, batch, embeddings=None):
        return self.table(batch[Columns.OBS])[:, -1]


class Squashed(Table):
    def get_train_action_dist_cls(self):
        return TorchSquashedGaussian
