"""One PPO update: a rollout in, better weights out."""

import copy
import math
from typing import Any

import numpy as np
import torch

from rollyard.environment.seeds import Draws, generator
from rollyard.errors import RunError
from rollyard.experiment.schema import PPOParams
from rollyard.kernels import specialize
from rollyard.ppo.advantages import (
    explained_variance,
    generalized_advantages,
    is_dense,
    level_error,
    standardize,
)
from rollyard.ppo.compiled.engine import CompiledEngine
from rollyard.ppo.engine import AdamState, Batch, Coefficients, Engine
from rollyard.ppo.network import ActorCritic
from rollyard.ppo.normalizers import RunningMoments
from rollyard.ppo.rollout import Rollout
from rollyard.ppo.schedules import scheduled
from rollyard.ppo.torch_engine import TorchEngine


def choose_engine(params: PPOParams, on_gpu: bool) -> str:
    if params.engine != "auto":
        return params.engine
    return "torch" if on_gpu else "compiled"


def coefficients_at(params: PPOParams, progress: float) -> Coefficients:
    return Coefficients(
        lr=scheduled(params.lr, params.lr_schedule, progress),
        clip=scheduled(params.clip, params.clip_schedule, progress),
        entropy_coef=scheduled(params.entropy_coef, params.entropy_schedule, progress),
        value_coef=params.value_coef,
        max_grad_norm=params.max_grad_norm or math.inf,
        target_kl=params.target_kl or math.inf,
    )


def minibatch_bounds(rows: int, minibatch_size: int) -> np.ndarray:
    """Minibatches as equal as can be and none over the size, so none is a noisy remainder."""
    count = -(-rows // minibatch_size)
    return np.arange(count + 1) * rows // count


class Trainer:
    def __init__(self, network: ActorCritic, params: PPOParams, seed: int) -> None:
        self.network, self.params, self.seed = network, params, seed
        self.adam = AdamState.fresh(network.weights)
        self.engine_name = choose_engine(params, on_gpu=not network.weights.is_cpu)
        engine_class = CompiledEngine if self.engine_name == "compiled" else TorchEngine
        self.engine: Engine = engine_class(network, self.adam)
        self.observation_moments = RunningMoments.empty(network.encoder.size)
        self.return_moments = RunningMoments.empty(1)
        self._measured = network.encoder.measured()
        doubles, floats, flags = (np.zeros((1, 1), dtype) for dtype in (float, np.float32, bool))
        self._advantages = specialize(
            generalized_advantages, doubles, floats, floats, flags, flags, 1.0, 1.0
        )

    @property
    def reward_scale(self) -> float:
        """What rewards are divided by, and so the unit of the critic's values."""
        return float(self.return_moments.root_mean_square()[0])

    def update(
        self, rollout: Rollout, coefficients: Coefficients, env_steps: int
    ) -> dict[str, float]:
        params = self.params
        self._update_normalizers(rollout)
        values, advantages = self._estimate(rollout)
        targets = values + advantages
        batch = Batch(
            observations=_rows(rollout.observations[:-1]),
            decisions=_rows(rollout.decisions),
            log_probs=rollout.log_probs.ravel(),
            advantages=(
                standardize(advantages) if params.normalize_advantages else advantages
            ).ravel(),
            value_targets=targets.ravel(),
        )
        rows = rollout.env_steps
        rng = generator(self.seed, Draws.MINIBATCHES, env_steps)
        order = np.stack([rng.permutation(rows) for _ in range(params.epochs)])
        bounds = minibatch_bounds(rows, params.minibatch_size)
        diagnostics = self.engine.update(batch, order, bounds, coefficients)
        if not all(map(math.isfinite, diagnostics)):
            raise RunError(
                f"Training diverged after {env_steps:,} steps: the loss is not finite. Lower "
                "params.lr, and keep normalisation and params.max_grad_norm on."
            )
        report = diagnostics._asdict() | {
            "explained_variance": explained_variance(values, targets),
            "reward_scale": self.reward_scale,
            "lr": coefficients.lr,
            "clip": coefficients.clip,
            "entropy_coef": coefficients.entropy_coef,
        }
        if len(self.network.log_std):
            report["action_std"] = float(np.exp(self.network.log_std.numpy(force=True)).mean())
        return report

    def get_state(self) -> dict[str, Any]:
        """Everything but the network, which is saved as a module."""
        return {
            "first_moment": self.adam.first_moment.numpy(force=True).copy(),
            "second_moment": self.adam.second_moment.numpy(force=True).copy(),
            "adam_steps": self.adam.steps,
            "observation_moments": copy.deepcopy(vars(self.observation_moments)),
            "return_moments": copy.deepcopy(vars(self.return_moments)),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.adam.first_moment.copy_(torch.tensor(state["first_moment"]))
        self.adam.second_moment.copy_(torch.tensor(state["second_moment"]))
        self.adam.steps = state["adam_steps"]
        self.observation_moments = RunningMoments(**state["observation_moments"])
        self.return_moments = RunningMoments(**state["return_moments"])

    def _estimate(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """Values and advantages, [time, env], in units of `reward_scale`."""
        params, rewards = self.params, rollout.rewards / self.reward_scale
        along = self.engine.values(_rows(rollout.observations)).reshape(-1, rewards.shape[1])
        values, next_values = along[:-1], along[1:].copy()
        next_values[rollout.truncated] = self.engine.values(rollout.final_observations)
        if params.level_critic and is_dense(rewards):
            shift = level_error(rewards, values, next_values, rollout.terminated, params.gamma)
            self.network.shift_values(shift)
            values += shift
            next_values += shift
        flags = rollout.terminated, rollout.truncated
        return values, self._advantages(
            rewards, values, next_values, *flags, params.gamma, params.gae_lambda
        )

    def _update_normalizers(self, rollout: Rollout) -> None:
        """Before the update, so that the weights are trained under the statistics they ship with.

        The loss compares with the probabilities recorded while acting, which stays correct.
        """
        if self.params.normalize_rewards:
            self.return_moments.add(rollout.discounted_returns.reshape(-1, 1))
        if self.params.normalize_observations:
            moments, network = self.observation_moments, self.network
            moments.add(_rows(rollout.observations[:-1]))
            network.observation_mean.copy_(
                torch.from_numpy(np.where(self._measured, moments.mean, 0))
            )
            network.observation_std.copy_(
                torch.from_numpy(np.where(self._measured, moments.std(), 1))
            )


def _rows(array: np.ndarray) -> np.ndarray:
    """[time, env, width] to [time * env, width]."""
    return array.reshape(-1, array.shape[-1])
