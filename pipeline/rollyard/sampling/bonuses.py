"""Intrinsic rewards for reaching observations that are new. No reported return includes them."""

from __future__ import annotations

import abc
import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, one_hot

from rollyard.environment.spaces.inputs import Inputs
from rollyard.nn.adam import AdamState, adam_step
from rollyard.nn.distribution import ActionDistribution
from rollyard.nn.network import Network, flattened
from rollyard.nn.normalizers import RunningMoments
from rollyard.nn.torso import DenseLayers
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Draws, generator

if TYPE_CHECKING:
    from rollyard.environment.spaces.observations import ObservationEncoder

_SIDE = 16  # an image is averaged down to this many cells each way
_RECENT_STEPS = 500
_CLIP = 5.0  # standard deviations
_HASH_BITS, _CELLS = 24, 2**20
_TIED_EPISODES = 16
_HIDDEN, _CODE, _MINIBATCH, _LR = 64, 32, 64, 1e-3


class Bonus(abc.ABC):
    """A bonus sees the newest frame alone, and standardises that by statistics of its own."""

    def __init__(self, network: Network, rng: np.random.Generator) -> None:
        self._encoder, self._decoder = network.encoder, network.decoder
        self._width = _vectors(self._encoder, self._encoder.blank(1, 0)).shape[1]
        self._rng, self.recent_novelty = rng, 0.0
        self._observations, self._novelties = map(RunningMoments.empty, (self._width, 1))

    @property
    def is_active(self) -> bool:
        return True

    def rewards(self, rollout: Rollout, gamma: float) -> np.ndarray:
        """[time, env], which it then learns from. A step that terminates gets none.

        A bonus is the step's novelty less that of recent steps, so that it gives no reason to
        prolong an episode or to end it. The run's mean novelty, at every step, is worth a return
        of 1. As less is new, the bonuses therefore fade.
        """
        (steps, envs), counted = (
            rollout.is_transition.shape,
            rollout.is_transition & ~rollout.terminated,
        )
        bonuses = np.zeros((steps, envs))
        if not counted.any():
            return bonuses
        rollout = rollout.on_host()
        rows = rollout.inputs.map(lambda part: part.reshape((steps + 1) * envs, part.shape[2]))
        seen = _vectors(self._encoder, rows).reshape(steps + 1, envs, -1)
        reached = seen[1:].copy()
        reached[rollout.has_final] = _vectors(self._encoder, rollout.final_inputs)
        self._observations.add(reached[counted])
        novelties = self._novelty(
            seen[:-1][counted], rollout.raw_actions[counted], reached[counted]
        )
        self._novelties.add(novelties[:, None])
        share = len(novelties) / min(self._novelties.count, _RECENT_STEPS)
        self.recent_novelty += min(share, 1) * (float(novelties.mean()) - self.recent_novelty)
        unit = max(self._novelties.mean[0], self.recent_novelty) or 1
        bonuses[counted] = (novelties - self.recent_novelty) / unit * max(1 - gamma, 1e-3)
        return bonuses

    def get_state(self) -> dict[str, Any]:
        moments = [vars(self._observations), vars(self._novelties)]
        return copy.deepcopy({"moments": moments, "rng": self._rng, "recent": self.recent_novelty})

    def set_state(self, state: dict[str, Any]) -> None:
        self._observations, self._novelties = (RunningMoments(**each) for each in state["moments"])
        self._rng, self.recent_novelty = copy.deepcopy(state["rng"]), state["recent"]

    @abc.abstractmethod
    def _novelty(
        self, before: np.ndarray, raw_actions: np.ndarray, after: np.ndarray
    ) -> np.ndarray:
        """For each of these transitions, which it then knows."""

    def _standardized(self, rows: np.ndarray) -> np.ndarray:
        z = (rows - self._observations.mean) / self._observations.std()
        standardized: np.ndarray = z.clip(-_CLIP, _CLIP).astype(np.float32)
        return standardized


class Count(Bonus):
    """1 / sqrt(visits) (Tang et al., 2017, arXiv:1611.04717).

    Fields of whole numbers count as they are. The others count by SimHash: on which side of each
    of some random planes they lie.
    """

    def __init__(self, network: Network, rng: np.random.Generator) -> None:
        super().__init__(network, rng)
        self._is_whole = np.zeros(self._width, bool)
        for field in self._encoder.others:
            self._is_whole[field.columns] = np.dtype(field.space.dtype).kind != "f"
        wholes, others = int(self._is_whole.sum()), int((~self._is_whole).sum())
        self._planes = rng.standard_normal((others, _HASH_BITS)) / np.sqrt(max(others, 1))
        self._offsets = rng.standard_normal(_HASH_BITS)
        self._factors = rng.integers(_CELLS, size=wholes + _HASH_BITS)
        self._visits = np.zeros(_CELLS, np.float32)

    def get_state(self) -> dict[str, Any]:
        cells = np.flatnonzero(self._visits)
        return super().get_state() | {"cells": cells, "visits": self._visits[cells]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._visits[:] = 0
        self._visits[state["cells"]] = state["visits"]

    def _novelty(
        self, before: np.ndarray, raw_actions: np.ndarray, after: np.ndarray
    ) -> np.ndarray:
        sides = self._standardized(after)[:, ~self._is_whole] @ self._planes > self._offsets
        code = np.hstack([after[:, self._is_whole], sides]).astype(np.int64)
        cells = code @ self._factors % _CELLS
        np.add.at(self._visits, cells, 1)
        novelties: np.ndarray = self._visits[cells] ** -0.5
        return novelties


class _PredictionError(Bonus):
    """The error of small MLPs, which make one pass over each rollout, on the CPU."""

    def __init__(self, network: Network, rng: np.random.Generator) -> None:
        super().__init__(network, rng)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            self._parameters = list(nn.ModuleList(self._build()).parameters())
        self._weights = flattened(self._parameters)
        self._adam = AdamState.fresh(self._weights)

    def get_state(self) -> dict[str, Any]:
        weights = self._weights.numpy().copy()
        return super().get_state() | self._adam.get_state() | {"weights": weights}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._adam.set_state(state)
        self._weights.numpy()[:] = state["weights"]

    def _novelty(
        self, before: np.ndarray, raw_actions: np.ndarray, after: np.ndarray
    ) -> np.ndarray:
        arrays = self._standardized(before), raw_actions, self._standardized(after)
        columns = list(map(torch.from_numpy, arrays))
        with torch.no_grad():
            errors, _ = self._errors(*columns)
        for rows in torch.from_numpy(self._rng.permutation(len(after))).split(_MINIBATCH):
            _, loss = self._errors(*(column[rows] for column in columns))
            self._adam.differentiate(loss, self._parameters)
            adam_step(self._weights, self._adam, _LR, max_grad_norm=10.0)
        return errors.numpy()

    @abc.abstractmethod
    def _build(self) -> list[nn.Module]:
        """Make its networks, and return those that are trained."""

    @abc.abstractmethod
    def _errors(self, before: Tensor, raw_actions: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's novelty, and the loss."""


class RandomNetworkDistillation(_PredictionError):
    """The error in imitating a fixed random network (Burda et al., 2018, arXiv:1810.12894)."""

    def _build(self) -> list[nn.Module]:
        sizes = [self._width, _HIDDEN, _HIDDEN, _CODE]
        self._fixed, self._predictor = (DenseLayers(sizes, "relu") for _ in range(2))
        self._fixed.orthogonal(1.0, self._rng).requires_grad_(False)
        return [self._predictor]

    def _errors(self, before: Tensor, raw_actions: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        errors = (self._predictor(after) - self._fixed(after)).square().mean(1)
        return errors, errors.mean()


class Curiosity(_PredictionError):
    """ICM: the error in predicting the next observation's code (Pathak et al., 2017).

    The code is trained to reveal the action, so that it leaves out what no action can change.
    """

    def _build(self) -> list[nn.Module]:
        actions = self._decoder.num_outputs
        self._encode = DenseLayers([self._width, _HIDDEN, _CODE], "relu")
        self._inverse = DenseLayers([2 * _CODE, _HIDDEN, actions], "relu")
        self._forward = DenseLayers([_CODE + actions, _HIDDEN, _CODE], "relu")
        return [self._encode, self._inverse, self._forward]

    def _errors(self, before: Tensor, raw_actions: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        decoder, choices = self._decoder, self._decoder.choices.tolist()
        code, next_code = self._encode(before), self._encode(after)
        guess = ActionDistribution(
            self._inverse(torch.cat([code, next_code], dim=1)),
            torch.zeros(decoder.num_continuous),
            choices,
            torch.ones(decoder.num_options, dtype=torch.bool),
        )
        picked = [one_hot(raw_actions[:, i].long(), options) for i, options in enumerate(choices)]
        given = torch.cat([code.detach(), *picked, raw_actions[:, len(choices) :]], dim=1)
        errors = (self._forward(given) - next_code.detach()).square().mean(1)
        return errors, (errors - guess.log_prob(raw_actions)).mean()


class CountIfReturnsTie(Count):
    """The count's bonus for a run whose first episodes all have the same return, and else none.

    Such returns give no sign of what to do, while a bonus would only distract from ones that do.
    """

    def __init__(self, network: Network, rng: np.random.Generator) -> None:
        super().__init__(network, rng)
        self._first_returns: list[float] = []

    @property
    def is_active(self) -> bool:
        return len(self._first_returns) == _TIED_EPISODES and len(set(self._first_returns)) == 1

    def rewards(self, rollout: Rollout, gamma: float) -> np.ndarray:
        if missing := _TIED_EPISODES - len(self._first_returns):
            ended = (rollout.terminated | rollout.truncated) & rollout.is_transition
            self._first_returns += rollout.returns[ended][:missing].tolist()
        return (
            super().rewards(rollout, gamma) if self.is_active else np.zeros(rollout.rewards.shape)
        )

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"first_returns": list(self._first_returns)}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._first_returns = list(state["first_returns"])


def bonus_named(name: str, network: Network, seed: int) -> Bonus | None:
    if name == "none":
        return None
    kinds: dict[str, type[Bonus]] = {
        "auto": CountIfReturnsTie,
        "count": Count,
        "rnd": RandomNetworkDistillation,
        "icm": Curiosity,
    }
    return kinds[name](network, generator(seed, Draws.BONUS))


def _vectors(encoder: ObservationEncoder, rows: Inputs) -> np.ndarray:
    """[rows, width]: the newest frame's features, and then its images made small."""
    features, pixels = (
        part[:, part.shape[1] - width :]
        for part, width in zip(rows, (encoder.num_features, encoder.num_pixels), strict=False)
    )
    parts = [features]
    for field in encoder.images:
        assert field.image is not None
        images = torch.tensor(pixels[:, field.columns]).unflatten(1, field.image).movedim(4, 2)
        small = [
            adaptive_avg_pool2d(some.flatten(1, 2).float(), _SIDE).flatten(1)
            for some in images.split(_MINIBATCH)
        ]
        parts.append(torch.cat(small).numpy())
    return np.hstack(parts)
