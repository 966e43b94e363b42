"""Custom networks, as a user would write them."""

import torch
from gymnasium import spaces
from torch import nn


class Lookup(nn.Module):
    """For a Discrete observation. It has a frozen part, a buffer and dropout."""

    def __init__(self, observation_space, width=16):
        super().__init__()
        self.table = nn.Embedding(int(observation_space.n), width)
        self.mix = nn.Linear(width, width).requires_grad_(False)
        self.register_buffer("offset", torch.randn(width))
        self.dropout = nn.Dropout(0.5)

    def forward(self, observations):
        return self.dropout(self.mix(self.table(observations)) + self.offset)


class Everything(nn.Module):
    """All the fields of a Dict, side by side."""

    def __init__(self, observation_space):
        super().__init__()
        assert isinstance(observation_space, spaces.Dict)
        self.layer = nn.LazyLinear(8)

    def forward(self, observations):
        fields = [field.float().reshape(field.shape[0], -1) for field in observations.values()]
        return self.layer(torch.cat(fields, dim=1)).tanh()


class TwoOutputs(nn.Module):
    def forward(self, observations):
        return observations, observations


class Noisy(nn.Module):
    def forward(self, observations):
        return observations + 100 * torch.randn_like(observations)
