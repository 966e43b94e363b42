"""Custom networks, as a user would write them."""

from pathlib import Path

import numpy as np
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
        return observations + torch.randn_like(observations)


class TwoFaced(nn.Module):
    def forward(self, observations):
        return observations + torch.compiler.is_exporting()


class Squeezed(nn.Module):
    def forward(self, observations):
        return observations.repeat(1, 2).squeeze()


class Fourier(nn.Module):
    """It keeps what it draws in every way but the one that torch saves."""

    def __init__(self, seeded=True):
        super().__init__()
        self.frequencies = torch.tensor(np.random.default_rng().normal(size=(1, 8))).float()
        self.register_buffer("phases", torch.randn(8), persistent=False)
        self.gains = [torch.randn(8), (np.random if seeded else np.random.default_rng()).random()]

    def forward(self, observations):
        return (observations @ self.frequencies + self.phases).sin() * self.gains[0] * self.gains[1]


class Pretrained(nn.Identity):
    def __init__(self):
        super().__init__()
        Path(__file__).with_name("tasks.py").read_bytes()


class Compacting(nn.Module):
    """It does to its RNN's weights what `flatten_parameters` does on a GPU."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 4, batch_first=True)

    def forward(self, observations):
        for parameter in self.rnn.parameters():
            parameter.data = parameter.data.clone()
        return self.rnn(observations[:, :, None])[0][:, -1]
