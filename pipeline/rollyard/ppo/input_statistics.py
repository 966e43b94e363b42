"""Keeping a network's normaliser in step with what it has been shown."""

import numpy as np
import torch

from rollyard.environment.inputs import Inputs
from rollyard.ppo.networks.base import Network
from rollyard.ppo.normalizers import RunningMoments
from rollyard.ppo.team import Team

_PIXELS_SAMPLED = 2**18
_TRUSTED_ROWS = 10**6


class InputStatistics:
    def __init__(self, network: Network) -> None:
        self._network, encoder = network, network.encoder
        self._measured = np.tile(encoder.measured(), network.settings.frames)
        # Of each feature, and then of all the pixels of each image.
        widths = [network.num_features] + [1] * len(encoder.images)
        self.moments = [RunningMoments.empty(width) for width in widths]

    def trust_network(self) -> None:
        """As if its present statistics came from many rows."""
        network = self._network
        pairs = [(network.observation_mean, network.observation_std)]
        pairs += zip(network.pixel_mean[:, None], network.pixel_std[:, None], strict=True)
        counts = [_TRUSTED_ROWS] + [_TRUSTED_ROWS * _PIXELS_SAMPLED // 2**11] * len(pairs[1:])
        self.moments = [
            RunningMoments(np.array(mean.tolist()), np.square(std.tolist()), count)
            for (mean, std), count in zip(pairs, counts, strict=True)
        ]

    def add(self, inputs: Inputs, real: np.ndarray, team: Team) -> None:
        network, (features, *images) = self._network, self.moments
        features.add(inputs.features if real.all() else inputs.features[real], team)
        network.observation_mean.copy_(torch.from_numpy(np.where(self._measured, features.mean, 0)))
        network.observation_std.copy_(torch.from_numpy(np.where(self._measured, features.std(), 1)))
        for index, (field, moments) in enumerate(zip(network.encoder.images, images, strict=True)):
            rows, pixels = np.flatnonzero(real), inputs.pixels[:, field.columns]
            spacing = 1 + len(rows) * pixels.shape[1] // _PIXELS_SAMPLED
            moments.add(pixels[rows[::spacing]].reshape(-1, 1), team)
            network.pixel_mean[index] = moments.mean[0]
            network.pixel_std[index] = moments.std()[0]
