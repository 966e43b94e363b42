"""What training takes off the rewards: the price of each bound's cost, and that of jerky actions.

It is taken off where the steps are sampled, so that every learner, also a remote one or a team's,
gets rewards that it need not know anything about. No reported return has it.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.config.goals import (
    INFO,
    LENGTH,
    RETURN,
    Bound,
    Chance,
    chance_in,
    info_keys_of,
    summed_for,
)
from rollyard.core.errors import RunError
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.tensors import on_host
from rollyard.kernels import kernel_that_allocates
from rollyard.nn.normalizers import RunningMoments
from rollyard.sampling.rollout import Rollout


class Costs(NamedTuple):
    """Those of one round of sampling. Each has the sign under which less is safer."""

    steps: np.ndarray  # [time, env, bounds]
    prices: np.ndarray  # [bounds]
    episodes: np.ndarray  # [episodes, bounds]: the totals of those that ended
    moments: RunningMoments  # of the env's reward, and then of each cost

    @property
    def charges(self) -> np.ndarray:
        """[time, env]."""
        return np.asarray(self.steps @ self.prices)


class CostMeter:
    """The costs of an episode's steps add up to the bounded measure, unless that is a chance."""

    def __init__(self, bounds: Sequence[Bound], envs: int) -> None:
        self._bounds, self._signs = bounds, np.array([bound.sign for bound in bounds])
        self._names = [INFO + key for key in info_keys_of(bound.measure for bound in bounds)]
        # Of each env's episode so far: the sums, and the measures that follow from them.
        self.so_far = np.zeros((2, envs, len(bounds)))

    def measure(
        self,
        rewards: np.ndarray,
        info_values: np.ndarray,
        is_transition: np.ndarray,
        ended: np.ndarray,
        prices: np.ndarray | None,
    ) -> Costs:
        """The arrays are [time, env]. `info_values` has a further axis, for the bounds' keys."""
        columns = dict(zip(self._names, np.moveaxis(info_values, 2, 0), strict=False))
        for name, column in columns.items():
            if not (is_finite := np.isfinite(column) | ~is_transition).all():
                raise RunError(
                    f"objective: the env gave {column[~is_finite][0]} for {name}. A bound can be "
                    "kept only on finite numbers."
                )
        columns |= {RETURN: rewards, LENGTH: np.ones_like(rewards)}
        values = np.stack([columns[summed_for(bound.measure)] for bound in self._bounds], axis=2)
        sums, latest = self.so_far
        totals = running_sums(np.where(is_transition[..., None], values, 0), ended, sums, 1.0)
        episodes = totals[ended]
        for index, bound in enumerate(self._bounds):
            if (chance := chance_in(bound.measure)) is not None:
                episodes[:, index] = chance.has_happened(episodes[:, index])
                totals[..., index] = _breach(bound, chance, totals[..., index]) - _breach(
                    bound, chance, 0.0
                )
        totals *= self._signs
        carried = totals * ~ended[..., None]
        steps = totals - np.concatenate([latest[None], carried[:-1]])
        latest[:] = carried[-1]
        moments = RunningMoments.of(np.dstack([rewards, steps])[is_transition])
        prices = np.zeros(len(self._bounds)) if prices is None else prices
        return Costs(steps, prices, self._signs * episodes, moments)


def _breach(bound: Bound, chance: Chance, sums: Any) -> Any:
    """What a chance charges for an episode's sum so far: 1 on the wrong side, and more further out.

    With the 1 alone, a policy that is always on that side would learn only to get there later.
    """
    is_wrong = chance.has_happened(sums) == (bound.sign > 0)
    return bound.sign * is_wrong * (1 + abs(sums - chance.threshold) / (abs(chance.threshold) or 1))


class Charges:
    """All that one agent's envs carry from rollout to rollout, to be charged."""

    def __init__(self, bounds: Sequence[Bound], decoder: ActionDecoder, envs: int) -> None:
        self._meter, self._decoder = CostMeter(bounds, envs) if bounds else None, decoder
        self._last_amounts = np.zeros((envs, decoder.num_continuous))
        self._discounted = np.zeros((envs, 1))

    def apply(
        self, rollout: Rollout, prices: np.ndarray | None, smoothness: float, gamma: float
    ) -> tuple[Rollout, Costs | None]:
        ended, costs = rollout.terminated | rollout.truncated, None
        charges = smoothness * self._squared_changes(rollout) if smoothness else 0.0
        if self._meter is not None:
            steps = rollout.rewards, rollout.info_values, rollout.is_transition, ended
            costs = self._meter.measure(*steps, prices)
            charges = charges + costs.charges
        discounted = running_sums(np.asarray(charges)[..., None], ended, self._discounted, gamma)
        rewards, returns = (
            rollout.rewards - charges,
            rollout.discounted_returns - discounted[..., 0],
        )
        return rollout._replace(rewards=rewards, discounted_returns=returns), costs

    def get_state(self) -> Any:
        return copy.deepcopy(self._arrays())

    def set_state(self, state: Any) -> None:
        """Without a state, new episodes start."""
        for index, array in enumerate(self._arrays()):
            array[:] = 0 if state is None else state[index]

    def _arrays(self) -> list[np.ndarray]:
        measured = [] if self._meter is None else [self._meter.so_far]
        return [self._last_amounts, self._discounted, *measured]

    def _squared_changes(self, rollout: Rollout) -> np.ndarray:
        """Of the actions as the env gets them, on a scale where -1 to 1 spans their bounds."""
        decoder = self._decoder
        applied = decoder.to_raw_actions(decoder.to_values(on_host(rollout.raw_actions)))
        amounts = applied[..., len(decoder.choices) :]
        changes = np.diff(amounts, axis=0, prepend=self._last_amounts[None])
        self._last_amounts[:] = amounts[-1]
        has_earlier_step = rollout.is_transition & (rollout.lengths > 1)
        return np.asarray(np.square(changes).sum(axis=2) * has_earlier_step)


@kernel_that_allocates
def running_sums(
    values: np.ndarray, ended: np.ndarray, so_far: np.ndarray, discount: float
) -> np.ndarray:
    """Those of [time, env, columns] values over each episode. It updates `so_far`."""
    sums = np.empty(values.shape)
    for t in range(len(values)):
        for env in range(values.shape[1]):
            for column in range(values.shape[2]):
                sums[t, env, column] = discount * so_far[env, column] + values[t, env, column]
                so_far[env, column] = 0 if ended[t, env] else sums[t, env, column]
    return sums
