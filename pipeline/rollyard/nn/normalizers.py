"""Running statistics that bring observations and rewards to a scale of about one."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rollyard.environment.spaces.inputs import Inputs
from rollyard.nn.devices import ONE_LEARNER, Learners
from rollyard.nn.network import Network

_PIXELS_SAMPLED = 2**18
_TRUSTED_ROWS = 10**6
_COLUMNS_AT_ONCE = 512  # so that their copies in float64 stay in the processor's cache


@dataclass
class RunningMoments:
    """Mean and variance of each column over all the rows seen (Chan, Golub and LeVeque, 1979)."""

    mean: np.ndarray
    variance: np.ndarray
    count: int = 0
    zero_share: np.ndarray | float = 0.0  # of the rows

    @classmethod
    def empty(cls, columns: int) -> "RunningMoments":
        return cls(np.zeros(columns), np.zeros(columns))

    @classmethod
    def of(cls, rows: np.ndarray | torch.Tensor) -> "RunningMoments":
        if not len(rows):
            return cls.empty(rows.shape[1])
        if isinstance(rows, torch.Tensor):  # only the moments leave the device
            moments = *torch.var_mean(rows.double(), 0, correction=0), (rows == 0).double().mean(0)
            variance, mean, zero_share = torch.stack(moments).numpy(force=True)
            return cls(mean, variance, len(rows), zero_share)
        if (width := rows.shape[1]) > _COLUMNS_AT_ONCE:
            blocks = np.array_split(rows, math.ceil(width / _COLUMNS_AT_ONCE), axis=1)
            parts = [cls.of(block) for block in blocks]
            mean = np.hstack([part.mean for part in parts])
            variance = np.hstack([part.variance for part in parts])
            return cls(mean, variance, len(rows), np.hstack([part.zero_share for part in parts]))
        # Products with a vector of weights: numpy sums down narrow columns far more slowly.
        average = np.full(len(rows), 1 / len(rows))
        first = rows[0].astype(np.float64)
        offsets = rows - first
        offset = average @ offsets
        variance = np.maximum(average @ np.square(offsets) - offset**2, 0)
        return cls(first + offset, variance, len(rows), average @ (rows == 0))

    def add(self, rows: np.ndarray, learners: Learners = ONE_LEARNER) -> None:
        """Add these rows, and those that the other learners add in the same call."""
        part = self.of(rows)
        if learners.size > 1:
            sums = learners.total(np.append(part.count * part.mean, part.count))
            count = int(sums[-1])
            mean = sums[:-1] / max(count, 1)
            squares = learners.total(part.count * (part.variance + (part.mean - mean) ** 2))
            zeros = learners.total(part.count * (part.zero_share + np.zeros_like(mean)))
            part = RunningMoments(mean, squares / max(count, 1), count, zeros / max(count, 1))
        self.merge(part)

    def merge(self, part: "RunningMoments") -> None:
        self.count += part.count
        share = part.count / max(self.count, 1)
        shift = part.mean - self.mean
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * part.variance
        self.zero_share = self.zero_share + share * (part.zero_share - self.zero_share)

    def std(self) -> np.ndarray:
        """The std, or 1 for a constant column. An epsilon would flatten small-scale features."""
        return self._or_one(np.sqrt(self.variance))

    def scale(self) -> np.ndarray:
        """What a feature is divided by. That is its std, unless the feature is mostly zero.

        Such a feature, like the force of a rare contact, has a std far below its other values. It
        would drown all other inputs whenever it is not zero, so it is scaled by those values.
        """
        rarity = np.clip(2 * (1 - self.zero_share), 1e-12, 1)
        return self._or_one(np.sqrt(self.variance / rarity))

    def normalizer(self, is_scaled: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """What to subtract from each feature and to divide it by, in float32."""
        mean, scale = np.where(is_scaled, self.mean, 0), np.where(is_scaled, self.scale(), 1)
        return mean.astype(np.float32), scale.astype(np.float32)

    def root_mean_square(self) -> np.ndarray:
        """The root mean square, or 1 for a column that has always been zero."""
        root = np.sqrt(self.variance + self.mean**2)
        return np.where(root > 0, root, 1.0)

    def _or_one(self, spread: np.ndarray) -> np.ndarray:
        return np.where(spread > np.maximum(1e-7 * np.abs(self.mean), 1e-30), spread, 1.0)


class InputStatistics:
    def __init__(self, network: Network) -> None:
        self._network, encoder = network, network.encoder
        self._measured = np.tile(encoder.measured(), network.settings.frames)
        self._unknown: Sequence[int] = ()  # the features that a starting policy has never seen
        # Of each feature, of all the pixels of each image, and of all the items of each table.
        widths = [network.num_features] + [1] * len(encoder.images)
        widths += [table.width for table in encoder.tables]
        self.moments = [RunningMoments.empty(width) for width in widths]

    def get_state(self) -> list[dict[str, Any]]:
        return copy.deepcopy([vars(each) for each in self.moments])

    def set_state(self, state: list[dict[str, Any]]) -> None:
        self.moments = [RunningMoments(**each) for each in state]

    def trust_network(self) -> None:
        """Treat the network's present statistics as if they came from many rows."""
        network = self._network
        self._unknown = network.privileged
        pairs = [(network.observation_mean, network.observation_std)]
        pairs += zip(network.pixel_mean[:, None], network.pixel_std[:, None], strict=True)
        counts = [_TRUSTED_ROWS] + [_TRUSTED_ROWS * _PIXELS_SAMPLED // 2**11] * len(pairs[1:])
        pairs += [(network.item_mean[own], network.item_std[own]) for own in network.item_columns]
        counts += [_TRUSTED_ROWS] * len(network.item_columns)
        self.moments = [
            RunningMoments(np.array(mean.tolist()), np.square(std.tolist()), count)
            for (mean, std), count in zip(pairs, counts, strict=True)
        ]

    def add(self, inputs: Inputs, is_transition: np.ndarray, learners: Learners) -> None:
        network, (features, *others) = self._network, self.moments
        images, tables = others[: (count := len(network.encoder.images))], others[count:]
        own = inputs.features[:, : network.num_features]  # a central critic has more
        rows = own if is_transition.all() else own[is_transition]
        if unknown := list(self._unknown):
            (first := RunningMoments.empty(len(unknown))).add(rows[:, unknown], learners)
            features.mean[unknown], features.variance[unknown] = first.mean, first.variance
            self._unknown = ()
        features.add(rows, learners)
        mean, scale = features.normalizer(self._measured)
        network.observation_mean.copy_(torch.from_numpy(mean))
        network.observation_std.copy_(torch.from_numpy(scale))
        for index, (field, moments) in enumerate(zip(network.encoder.images, images, strict=True)):
            rows, pixels = np.flatnonzero(is_transition), inputs.pixels[:, field.columns]
            spacing = 1 + len(rows) * pixels.shape[1] // _PIXELS_SAMPLED
            sampled = pixels[::spacing] if is_transition.all() else pixels[rows[::spacing]]
            moments.add(sampled.reshape(-1, 1), learners)
            network.pixel_mean[index] = moments.mean[0]
            network.pixel_std[index] = moments.std()[0]
        for index, (table, moments) in enumerate(zip(network.encoder.tables, tables, strict=True)):
            items = table.packed(inputs.items[is_transition, index]).values
            moments.add(items[:, : table.width], learners)
            mean, scale = moments.normalizer(table.measured())
            network.item_mean[network.item_columns[index]].copy_(torch.from_numpy(mean))
            network.item_std[network.item_columns[index]].copy_(torch.from_numpy(scale))
