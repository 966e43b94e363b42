"""What all learning from a replay buffer shares: storing, scaling, and which updates are due."""

import abc
import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rollyard.algorithms.off_policy.replay import ReplayBuffer, Returns
from rollyard.environment.spaces.inputs import Inputs
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Draws, generator

if TYPE_CHECKING:
    from rollyard.sampling.costs import Costs

# After `init_from`, the actor waits for this many updates of the critics, which start afresh.
CRITICS_HEAD_START = 1000
# Of rollouts that are shorter than this, only some update the normaliser, to save time. They are
# picked at random, since a fixed period could fall on the same part of every episode.
_NORMALIZER_STEPS = 500


@dataclass
class Totals:
    stored: int = 0  # steps
    updates: int = 0
    actor_waits: int = 0  # for this many updates
    target_period: int = 0  # of DQN's latest copy of its network
    has_terminated: bool = False  # any episode
    # Of the discounted returns at all the stored steps.
    sum_of_squares: float = 0.0
    largest_return: float = 0.0
    # Of single rewards, up to the first termination.
    lowest_reward: float = math.inf
    highest_reward: float = -math.inf


class ReplayUpdater(abc.ABC):
    """A scaled return is never worth more than `value_limit`."""

    def __init__(self, params: Any, seed: int, buffer: ReplayBuffer, value_limit: float) -> None:
        self.params, self.buffer, self._value_limit = params, buffer, value_limit
        self.totals, self._rng = Totals(), generator(seed, Draws.MINIBATCHES)
        self._batch = buffer.blank(params.minibatch_size)
        self._prices = np.zeros(0)  # those of the latest rollout

    @abc.abstractmethod
    def _normalize_by(self, inputs: Inputs, is_transition: np.ndarray) -> None:
        """Add these rows to the statistics of the inputs."""

    @abc.abstractmethod
    def _add_to_buffer(self, rollout: Rollout, first_env: int, infos: Any) -> np.ndarray:
        """Returns the rows, as `ReplayBuffer.add` does."""

    @abc.abstractmethod
    def _learn(self, times: list[int], lr: float, max_grad_norm: float, progress: float) -> None:
        """Learn from one minibatch for each of `times`, the env step that it is due at."""

    @property
    def reward_level(self) -> float:
        """What is subtracted from every reward."""
        return 0.0

    @property
    def reward_scale(self) -> float:
        """What rewards are divided by: the root mean square of the returns, as in PPO.

        It is raised where a rare reward would otherwise be worth too much.
        """
        totals = self.totals
        if not (self.params.normalize_rewards and totals.largest_return):
            return 1.0
        typical = math.sqrt(totals.sum_of_squares / totals.stored)
        scale = max(typical, totals.largest_return / self._value_limit)
        if level := self.reward_level:
            scale *= 1 - abs(level) / max(-totals.lowest_reward, totals.highest_reward)
        return scale

    def store(
        self, rollout: Rollout, first_env: int = 0, infos: Any = None, costs: "Costs | None" = None
    ) -> None:
        if rollout.is_transition.any():
            self._measure(rollout)
            rows = self._add_to_buffer(rollout, first_env, infos)
            if costs is not None:
                self.buffer.keep_costs(rows, costs)
                self._prices = costs.prices

    def _measure(self, rollout: Rollout) -> None:
        """Add its steps to the totals, and to the statistics of the inputs."""
        totals, is_transition = self.totals, rollout.is_transition
        returns = rollout.discounted_returns[is_transition]
        totals.stored += len(returns)
        totals.has_terminated = totals.has_terminated or bool(rollout.terminated.any())
        totals.sum_of_squares += float(returns @ returns)
        totals.largest_return = max(totals.largest_return, float(np.abs(returns).max()))
        if self._rng.random() < len(returns) / _NORMALIZER_STEPS or not totals.updates:
            rows = rollout.inputs.map(
                lambda part: part[:-1].reshape(is_transition.size, part.shape[2])
            )
            self._normalize_by(rows, is_transition.ravel())

    def update(self, before: int, after: int, lr: float, progress: float) -> None:
        """Learn as much as is due for going from env step `before` to `after`."""
        params = self.params
        count = int(after * params.updates_per_step) - int(before * params.updates_per_step)
        if count and self.totals.stored >= params.learning_starts and not self.buffer.is_empty:
            times = [before + (after - before) * done // count for done in range(1, count + 1)]
            self._learn(times, lr, params.max_grad_norm or math.inf, progress)

    def get_state(self) -> dict[str, Any]:
        rng, buffer = self._rng.bit_generator.state, self.buffer.get_state()
        return {"totals": asdict(self.totals), "rng": rng, "buffer": buffer}

    def set_state(self, state: dict[str, Any]) -> None:
        self.totals, self._rng.bit_generator.state = Totals(**state["totals"]), state["rng"]
        self.buffer.set_state(state["buffer"])

    def _returns(self, bonus_weight: float = 0.0) -> Returns:
        n_step, gamma = self.params.n_step, self.params.gamma
        weights = 1 / self.reward_scale, bonus_weight
        return Returns(n_step, gamma, *weights, self.reward_level, self._prices)
