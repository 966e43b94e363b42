"""One update: a rollout in, better weights out.

A2C is PPO's loss with no clip, for one step on the whole batch (Huang et al., 2022,
arXiv:2205.09123). REINFORCE is that with the rewards to go in place of a critic.
"""

import copy
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rollyard.algorithms.on_policy.advantages import (
    explained_variance,
    generalized_advantages,
    is_dense,
    level_error,
    mean_over_envs,
    rewards_to_go,
)
from rollyard.algorithms.on_policy.compiled.engine import CompiledEngine
from rollyard.algorithms.on_policy.compiled.with_sets import PoolingEngine
from rollyard.algorithms.on_policy.engine import Batch, Coefficients, Engine
from rollyard.algorithms.on_policy.minibatches import (
    minibatch_bounds,
    sequence_starts,
    shuffled_rows,
)
from rollyard.algorithms.on_policy.torch_engine import TorchEngine
from rollyard.algorithms.on_policy.trust_region import TrustRegionEngine
from rollyard.environment.spaces.inputs import Inputs
from rollyard.kernels import specialize
from rollyard.nn.actor_critic import AnyActorCritic
from rollyard.nn.adam import AdamState, require_finite
from rollyard.nn.devices import ONE_LEARNER, Learners, facts_of, has_bfloat16
from rollyard.nn.network import InputTensors
from rollyard.nn.normalizers import InputStatistics, RunningMoments
from rollyard.nn.vision import Vision
from rollyard.sampling.bonuses import bonus_named
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Draws, generator

if TYPE_CHECKING:
    from rollyard.algorithms.on_policy.params import PPOParams


class Updater:
    def __init__(
        self,
        network: AnyActorCritic,
        params: "PPOParams",
        engine: str,
        seed: int,
        learners: Learners = ONE_LEARNER,
        algorithm: str = "ppo",
        has_second_core: bool = False,
        conjugate_gradient: tuple[int, float] | None = None,
    ) -> None:
        """With the iterations and the damping of a `conjugate_gradient`, the update is TRPO's."""
        self.network, self.params, self.seed, self.learners = network, params, seed, learners
        self._is_clipped, self._has_critic = algorithm == "ppo", algorithm != "reinforce"
        self.adam = AdamState.fresh(network.weights)
        self.engine_name = engine
        self.in_bfloat16 = params.mixed_precision and has_bfloat16(network.weights.device)
        for module in network.modules():
            if isinstance(module, Vision):
                module.in_bfloat16 = self.in_bfloat16
        self.engine: Engine
        if conjugate_gradient is not None:
            self.engine = TrustRegionEngine(network, self.adam, *conjugate_gradient)
            self.engine_name = "torch"
        elif engine == "compiled" and network.encoder.sets:
            self.engine = PoolingEngine(network, self.adam)
        elif engine == "compiled":
            self.engine = CompiledEngine(network, self.adam, has_second_core)
        else:
            self.engine = TorchEngine(network, self.adam, learners)
        self.bonus = bonus_named(params.exploration, network, seed)
        self.input_statistics = InputStatistics(network)
        self.return_moments = RunningMoments.empty(1)
        doubles, floats, flags = (np.zeros((1, 1), dtype) for dtype in (float, np.float32, bool))
        self._advantages = specialize(
            generalized_advantages, doubles, floats, floats, flags, flags, 1.0, 1.0
        )

    @property
    def reward_scale(self) -> float:
        """What rewards are divided by, and so the unit of the critic's values."""
        return float(self.return_moments.root_mean_square()[0])

    def facts(self) -> dict[str, str]:
        """The engine, device and precision that are actually in use."""
        facts = {"engine": self.engine_name} | facts_of(self.network.weights.device)
        if self.params.mixed_precision:
            facts["precision"] = "bfloat16" if self.in_bfloat16 else "float32"
        return facts

    def update(
        self,
        rollout: Rollout,
        coefficients: Coefficients,
        env_steps: int,
        on_gpu: InputTensors | None = None,
    ) -> dict[str, float]:
        """`on_gpu` holds the rows of the rollout's inputs, where acting has left them there."""
        params, is_transition = self.params, rollout.is_transition
        if not self._is_clipped:
            coefficients = coefficients._replace(clip=math.inf)
        rows = rollout.inputs.map(_rows)
        self._update_normalizers(rollout, rows.at(slice(is_transition.size)))
        inputs = self.engine.hold(rows) if on_gpu is None else on_gpu
        bonuses = None if self.bonus is None else self.bonus.rewards(rollout, params.gamma)
        values, advantages = self._estimate(rollout, inputs, bonuses)
        targets = values + advantages
        moments = RunningMoments.empty(2)  # over the batch of all the learners
        moments.add(np.stack([advantages[is_transition], targets[is_transition]]).T, self.learners)
        if params.normalize_advantages:
            mean, variance = float(moments.mean[0]), float(moments.variance[0])
            advantages = (advantages - mean) / (math.sqrt(variance) + 1e-8)
        starts = np.ones_like(is_transition)
        if self.network.memory_width:
            starts = sequence_starts(rollout.lengths, params.sequence_steps)
            starts[1:] |= ~is_transition[:-1]
        batch = Batch(
            inputs=inputs,
            sequence_starts=starts.ravel(),
            raw_actions=_rows(rollout.raw_actions),
            log_probs=rollout.log_probs.ravel(),
            advantages=advantages.ravel(),
            value_targets=targets.ravel(),
        )
        rng = generator(self.seed, Draws.MINIBATCHES, env_steps)
        order = np.stack([shuffled_rows(rng, is_transition, starts) for _ in range(params.epochs)])
        bounds = minibatch_bounds(rollout.env_steps, params.minibatch_size, moments.count)
        diagnostics = self.engine.update(batch, order, bounds, coefficients)
        require_finite(diagnostics, env_steps)
        report = diagnostics._asdict() | {
            "explained_variance": explained_variance(*moments.variance.tolist()),
            "reward_scale": self.reward_scale,
            "lr": coefficients.lr,
            "clip": coefficients.clip,
            "entropy_coef": coefficients.entropy_coef,
        }
        if self.network.decoder.num_continuous:
            report["action_std"] = self.network.action_std(rows.at(slice(is_transition.size)))
        if not self._is_clipped:
            del report["clip"], report["clip_fraction"], report["epochs"]
            if not isinstance(self.engine, TrustRegionEngine):
                del report["approx_kl"]
        if self.bonus is not None and self.bonus.is_active:
            report["novelty"] = self.bonus.recent_novelty
        if not self._has_critic:
            del report["value_loss"], report["explained_variance"]
        return report

    def start_from(self, tensors: dict[str, np.ndarray]) -> None:
        """Load another policy's weights and normaliser. The normaliser then adapts only slowly."""
        self.network.load_arrays(self.network.with_privileged(tensors))
        self.input_statistics.trust_network()

    def get_state(self) -> dict[str, Any]:
        return self.adam.get_state() | {
            "network": self.network.arrays(),
            "input_moments": self.input_statistics.get_state(),
            "return_moments": copy.deepcopy(vars(self.return_moments)),
            "bonus": self.bonus and self.bonus.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.network.load_arrays(state["network"])
        self.adam.set_state(state)
        self.input_statistics.set_state(state["input_moments"])
        self.return_moments = RunningMoments(**state["return_moments"])
        if self.bonus is not None and state["bonus"]:
            self.bonus.set_state(state["bonus"])

    def _estimate(
        self, rollout: Rollout, inputs: Any, bonuses: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Values and advantages, [time, env], in units of `reward_scale`."""
        params, rewards = self.params, rollout.rewards
        if params.clip_rewards is not None:
            rewards = rewards.clip(-params.clip_rewards, params.clip_rewards)
        rewards = rewards / self.reward_scale
        if bonuses is not None:
            rewards += params.exploration_coef * bonuses
        if not self._has_critic:
            returns = rewards_to_go(rewards, rollout.terminated | rollout.truncated, params.gamma)
            baseline = mean_over_envs(returns, rollout.is_transition, self.learners.total)
            return np.broadcast_to(baseline, returns.shape), returns - baseline
        along = self.engine.values(inputs).reshape(-1, rewards.shape[1])
        values, next_values = along[:-1], along[1:].copy()
        if len(rollout.final_inputs.features):
            final_inputs = self.engine.hold(rollout.final_inputs)
            next_values[rollout.truncated] = self.engine.values(final_inputs)
        levels = params.level_critic and self.network.value_head.is_linear
        if levels and (shift := self._level_error(rollout, rewards, values, next_values)):
            self.network.shift_values(shift)
            values += shift
            next_values += shift
        flags = rollout.terminated, rollout.truncated
        return values, self._advantages(
            rewards, values, next_values, *flags, params.gamma, params.gae_lambda
        )

    def _level_error(
        self, rollout: Rollout, rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray
    ) -> float:
        is_transition, total = rollout.is_transition, self.learners.total
        if not is_dense(rewards, is_transition, total):
            return 0.0
        steps = (
            rewards[is_transition],
            values[is_transition],
            next_values[is_transition],
            rollout.terminated[is_transition],
        )
        return level_error(*steps, self.params.gamma, total)

    def _update_normalizers(self, rollout: Rollout, inputs: Inputs) -> None:
        """Run before the update, so that weights are trained with the statistics they ship with.

        The probability ratio stays correct, since it uses the log-probs recorded while acting.
        """
        if self.params.normalize_rewards:
            self.return_moments.add(
                rollout.discounted_returns[rollout.is_transition][:, None], self.learners
            )
        if self.params.normalize_observations:
            self.input_statistics.add(inputs, rollout.is_transition.ravel(), self.learners)


def _rows(array: np.ndarray) -> np.ndarray:
    """[time, env, width] to [time * env, width]."""
    time, envs, width = array.shape
    return array.reshape(time * envs, width)
