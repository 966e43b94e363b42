"""The gradient steps of one agent on minibatches from its replay buffer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rollyard.algorithms.off_policy.compiled.action_values import QLearning
from rollyard.algorithms.off_policy.compiled.engine import CompiledReplayEngine
from rollyard.algorithms.off_policy.compiled.repeated import RepeatedQLearning
from rollyard.algorithms.off_policy.losses import Agent
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.replay import Minibatch, ReplayBuffer, Returns
from rollyard.algorithms.off_policy.replay_updater import CRITICS_HEAD_START, ReplayUpdater
from rollyard.algorithms.off_policy.torch_engine import Optimizers, ReplayEngine, TorchReplayEngine
from rollyard.algorithms.off_policy.variant import ACTION_VALUES, DETERMINISTIC
from rollyard.environment.spaces.inputs import Inputs
from rollyard.nn.adam import require_finite
from rollyard.nn.devices import ONE_LEARNER, facts_of
from rollyard.nn.normalizers import InputStatistics
from rollyard.nn.placement import choose_engine
from rollyard.sampling.bonuses import bonus_named
from rollyard.sampling.rollout import Infos, Rollout

if TYPE_CHECKING:
    from rollyard.algorithms.off_policy.hindsight import Hindsight

# Importance sampling corrects for the priorities with this power at first, and wholly at the end.
_FIRST_CORRECTION = 0.4


class OffPolicyUpdater(ReplayUpdater):
    """`params` are `ReplayParams`, and `target` starts as a copy of `network`."""

    hindsight: Hindsight | None = None
    logs: ReplayBuffer | None = None

    def __init__(
        self, network: ReplayNetwork, target: ReplayNetwork, params: Any, seed: int, bounds: int = 0
    ) -> None:
        frame, decoder = network.encoder.blank(1, network.decoder.num_options), network.decoder
        shape = params.buffer_size, params.num_envs, frame, decoder.size, network.settings.frames
        super().__init__(params, seed, ReplayBuffer(*shape, bounds), network.variant.value_limit)
        log_alpha = network.weights.new_full((1,), math.log(network.variant.initial_alpha))
        self.network, self.agent = network, Agent(network, target, log_alpha, np.ones(1, bool))
        self.optimizers = Optimizers.fresh(self.agent)
        self.engine_name = choose_engine(params.engine, network)
        self.engine: ReplayEngine = (
            CompiledReplayEngine(self.agent, self.optimizers, self._batch)
            if self.engine_name == "compiled"
            else TorchReplayEngine(self.agent, self.optimizers)
        )
        width = network.noise_width or params.minibatch_size * decoder.num_continuous
        self._noise = np.zeros((2, width), np.float32)
        self._repeated: RepeatedQLearning | None = None
        self._own_rows = self._logged_rows = self._batch  # those from each of the two buffers
        model = self.engine.model if isinstance(self.engine, CompiledReplayEngine) else None
        is_plain = not (params.prioritized or network.variant.noisy or params.her)
        if isinstance(model, QLearning) and is_plain:
            adam, rings = self.optimizers.values, self.buffer.rings
            self._repeated = RepeatedQLearning(model, adam, rings, self._batch)
        self._input_statistics = InputStatistics(network)
        self._bonus = bonus_named(params.exploration, network, seed)
        self._diagnostics: list[float] = []

    def facts(self) -> dict[str, str]:
        return {"engine": self.engine_name} | facts_of(self.network.weights.device)

    @property
    def reward_level(self) -> float:
        """The part of a constant in the rewards that exceeds their range, and would drown it.

        Such a constant changes no policy's rank, but only as long as no episode terminates.
        """
        lowest, highest = self.totals.lowest_reward, self.totals.highest_reward
        if not self.params.level_critic or self.params.her or self.totals.has_terminated:
            return 0.0
        if (width := highest - lowest) <= 0:  # then the constant is what makes a policy explore
            return 0.0
        return min(max(0.0, lowest - width), highest + width)

    def keep_logs(self, rollouts: list[Rollout]) -> None:
        """In a buffer of their own, where nothing overwrites them (Ball et al., 2023, RLPD).

        No checkpoint holds that buffer, so a restored updater is given the logs again.
        """
        network, is_new = self.network, not self.totals.stored
        longest = max(len(each.rewards) + int(each.has_final.sum()) for each in rollouts)
        frame, frames = (
            network.encoder.blank(1, network.decoder.num_options),
            network.settings.frames,
        )
        sizes = (longest + 1) * len(rollouts), len(rollouts)
        self.logs = ReplayBuffer(*sizes, frame, network.decoder.size, frames)
        for ring, rollout in enumerate(rollouts):
            self.logs.add(rollout, np.zeros(rollout.rewards.shape), ring, self.params.reward_limit)
            if is_new:
                self._measure(rollout)
        own = math.ceil((1 - self.params.logged_share) * len(self._batch.rows))
        self._own_rows, self._logged_rows = (
            self._batch.at(slice(own)),
            self._batch.at(slice(own, None)),
        )
        self._repeated = None

    def _measure(self, rollout: Rollout) -> None:
        super()._measure(rollout)
        totals, limit = self.totals, self.params.reward_limit
        if not totals.has_terminated:
            rewards = rollout.rewards[rollout.is_transition].clip(-limit, limit).tolist()
            totals.lowest_reward = min(totals.lowest_reward, *rewards)
            totals.highest_reward = max(totals.highest_reward, *rewards)
        # A value looks past a time limit, so it can be many times any episode's return. The atoms
        # have to reach what an episode that was cut would earn if it went on as it began.
        is_cut, gamma = rollout.truncated & rollout.is_transition, self.params.gamma
        if self.network.variant.atoms > 1 and gamma < 1 and is_cut.any():
            unending = rollout.discounted_returns[is_cut] / (1 - gamma ** rollout.lengths[is_cut])
            totals.largest_return = max(totals.largest_return, float(np.abs(unending).max()))

    def _normalize_by(self, inputs: Inputs, is_transition: np.ndarray) -> None:
        if self.params.normalize_observations:
            self._input_statistics.add(inputs, is_transition, ONE_LEARNER)
            self.agent.target.copy_constants(self.network)

    def _add_to_buffer(self, rollout: Rollout, first_env: int, infos: Infos | None) -> np.ndarray:
        bonuses = np.zeros(rollout.is_transition.shape)
        if self._bonus is not None:
            bonuses = self._bonus.rewards(rollout, self.params.gamma)
        rows = self.buffer.add(rollout, bonuses, first_env, self.params.reward_limit)
        if self.hindsight is not None:
            self.hindsight.keep_infos(rows, infos)
        return rows

    def _learn(self, times: list[int], lr: float, max_grad_norm: float, progress: float) -> None:
        # Pessimism keeps a policy from steps that may end its episode. Where none do, it only
        # slows learning (Lee et al., 2025, arXiv:2410.09754).
        is_asked = getattr(self.params, "pessimism", "always") == "always"
        self.agent.is_pessimistic[0] = is_asked or self.totals.has_terminated
        has_bonus = self._bonus is not None and self._bonus.is_active
        returns = self._returns(self.params.exploration_coef if has_bonus else 0.0)
        if self._repeated is None:
            for env_steps in times:
                self._draw(returns, progress)
                self._step(lr, max_grad_norm, env_steps)
        else:
            copies = [self._starts_target_period(env_steps) for env_steps in times]
            self._repeated.learn(copies, self._rng, returns, lr, max_grad_norm)
            self.totals.updates += len(times)
        self._diagnostics = self.engine.diagnostics()
        require_finite(self._diagnostics, times[-1])

    def _draw(self, returns: Returns, progress: float) -> None:
        """Fill the minibatch, and the noise for learning from it."""
        self._draw_from(self.buffer, self._own_rows, returns)
        if self.logs is not None:
            self._draw_from(self.logs, self._logged_rows, returns)
        if self.params.prioritized:
            self.buffer.weigh(
                self._own_rows, _FIRST_CORRECTION + (1 - _FIRST_CORRECTION) * progress
            )
        if self._noise.size:
            self._rng.standard_normal(dtype=np.float32, out=self._noise)

    def _draw_from(self, buffer: ReplayBuffer, batch: Minibatch, returns: Returns) -> None:
        relabelled = self.hindsight.share_of(len(batch.rows)) if self.hindsight else 0
        buffer.draw(self._rng.random(len(batch.rows)), returns, batch, relabelled)
        if self.hindsight is not None and relabelled:
            self.hindsight.relabel(batch, buffer, returns, self._rng)

    def _step(self, lr: float, limit: float, env_steps: int) -> None:
        """Learn from the minibatch, and let the target network follow."""
        params, totals, (network, target, *_) = self.params, self.totals, self.agent
        self.engine.improve_values(self._batch, self._noise, lr, limit)
        if params.prioritized:
            rows = self._own_rows.rows
            self.buffer.prioritize(rows, self.engine.errors()[: len(rows)])
        totals.updates += 1
        if network.variant.kind == ACTION_VALUES:
            if self._starts_target_period(env_steps):
                target.weights.copy_(network.weights)
        elif totals.updates % network.variant.policy_delay == 0:
            if totals.updates > totals.actor_waits:
                self.engine.improve_policy(self._batch, self._noise, lr, limit)
            target.weights.lerp_(network.weights, params.tau)

    def _starts_target_period(self, env_steps: int) -> bool:
        previous = self.totals.target_period
        self.totals.target_period = env_steps // self.params.target_update_steps
        return self.totals.target_period != previous

    def metrics(self) -> dict[str, float]:
        """The metrics of the latest minibatch, where this updater has learned from one."""
        kind, metrics = self.network.variant.kind, {"value/reward_scale": self.reward_scale}
        if self._bonus is not None and self._bonus.is_active:
            metrics["train/novelty"] = self._bonus.recent_novelty
        if not self._diagnostics:
            return metrics
        value_loss, q_mean, policy_loss, entropy, grad_norm = self._diagnostics
        metrics |= {"value/loss": value_loss, "value/q_mean": q_mean, "update/grad_norm": grad_norm}
        if kind != ACTION_VALUES:
            metrics["update/policy_loss"] = policy_loss
        if kind not in (ACTION_VALUES, DETERMINISTIC):
            alpha = float(self.agent.log_alpha.exp())
            metrics |= {"update/entropy": entropy, "update/entropy_coef": alpha}
        return metrics

    def start_from(self, tensors: dict[str, np.ndarray]) -> None:
        """Load another policy's weights and normaliser. The normaliser then adapts only slowly."""
        self.network.load_exported(tensors)
        self.agent.target.load_arrays(self.network.arrays())
        self._input_statistics.trust_network()
        self.totals.actor_waits = CRITICS_HEAD_START

    def get_state(self) -> dict[str, Any]:
        network, target, log_alpha, _ = self.agent
        return super().get_state() | {
            "networks": [network.arrays(), target.arrays()],
            "log_alpha": float(log_alpha),
            "optimizers": [adam.get_state() for adam in self.optimizers],
            "input_moments": self._input_statistics.get_state(),
            "bonus": self._bonus and self._bonus.get_state(),
            "infos": self.hindsight and self.hindsight.infos,
            "diagnostics": self._diagnostics,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for network, arrays in zip(self.agent[:2], state["networks"], strict=True):
            network.load_arrays(arrays)
        self.agent.log_alpha.fill_(state["log_alpha"])
        for adam, saved in zip(self.optimizers, state["optimizers"], strict=True):
            adam.set_state(saved)
        self._input_statistics.set_state(state["input_moments"])
        if self._bonus is not None:
            self._bonus.set_state(state["bonus"])
        if self.hindsight is not None:
            self.hindsight.infos = state["infos"] or {}
        self._diagnostics = state["diagnostics"]
        if self._diagnostics:  # TD3's next minibatch may leave the policy's as they are
            self.engine.set_diagnostics(self._diagnostics)
