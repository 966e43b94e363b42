"""Learning from a replay buffer of joint steps, in the same way for VDN, QMIX and MADDPG."""

import functools
import math
from typing import Any

import numpy as np
import torch

from rollyard.algorithms.multi_agent.central_critic import StateScaler
from rollyard.algorithms.multi_agent.identity import Arrays, Identities
from rollyard.algorithms.multi_agent.joint.engines import (
    CompiledJointEngine,
    JointEngine,
    TorchJointEngine,
)
from rollyard.algorithms.multi_agent.joint.losses import Networks, TeamBatch
from rollyard.algorithms.multi_agent.joint.steps import JointRows, Widths
from rollyard.algorithms.multi_agent.params import JointParams, MADDPGParams
from rollyard.algorithms.multi_agent.team_learner import TeamLayout
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.replay import ReplayBuffer, Returns
from rollyard.algorithms.off_policy.replay_updater import CRITICS_HEAD_START, ReplayUpdater
from rollyard.environment.spaces.inputs import Inputs
from rollyard.nn.adam import AdamState, CompiledAdam, adam_step, require_finite
from rollyard.nn.devices import ONE_LEARNER, facts_of
from rollyard.nn.normalizers import InputStatistics
from rollyard.nn.placement import choose_engine
from rollyard.sampling.rollout import Rollout

# As for DQN: a rare reward is not scaled up to more than this.
_LARGEST_SCALED_RETURN = 10.0


class JointUpdater(ReplayUpdater):
    def __init__(
        self, online: Networks, target: Networks, layout: TeamLayout, params: JointParams, seed: int
    ) -> None:
        self.online, self.target, self._places, policies = (
            online,
            target,
            layout.places,
            online.policies,
        )
        self._has_actors = isinstance(params, MADDPGParams)
        self._agents = list(map(len, layout.roster.policies.values()))
        self._weights, self._target_weights = (
            [network.weights for network in (*each.policies, each.central) if network is not None]
            for each in (online, target)
        )
        self.adams = list(map(AdamState.fresh, self._weights))
        widths = list(map(_widths_of, policies, layout.identities))
        self._rows = rows = JointRows(widths, layout.identities, layout.state_size)
        buffer = ReplayBuffer(
            params.buffer_size, params.num_envs, rows.blank, rows.num_raw_actions, 1
        )
        super().__init__(params, seed, buffer, _LARGEST_SCALED_RETURN)
        engines = {choose_engine(params.engine, network) for network in policies}
        self._engine_name = "torch" if "torch" in engines else "compiled"
        parts, each = (
            (self.online, self.target, self.adams),
            zip(self._weights, self.adams, strict=True),
        )
        self.engine: JointEngine
        self._optimizers: list[Any]
        if self._engine_name == "compiled":
            self.engine = CompiledJointEngine(*parts, self._agents, params.minibatch_size)
            self._optimizers = [CompiledAdam(*pair).step for pair in each]
        else:
            self.engine = TorchJointEngine(*parts)
            self._optimizers = [functools.partial(adam_step, *pair) for pair in each]
        self._input_statistics = list(map(InputStatistics, policies))
        self._scaler = StateScaler(sum(self._agents) + layout.state_size)
        self._metrics: dict[str, float] = {}

    def draw(self) -> TeamBatch:
        drawn, returns = self._batch, self._returns()
        self.buffer.draw(self._rng.random(len(drawn.rows)), returns, drawn)
        rewards = self._own_rewards(returns) if self._has_actors else drawn.rewards
        contexts = map(self._rows.context_in, (drawn.inputs, drawn.next_inputs))
        return self._rows.batch(drawn, rewards, list(map(self._scaler.scaled, contexts)))

    def metrics(self) -> dict[str, float]:
        return self._metrics | {"value/reward_scale": self.reward_scale}

    def facts(self) -> dict[str, str]:
        return {"engine": self._engine_name} | facts_of(self._weights[0].device)

    def start_from(self, index: int, tensors: Arrays) -> None:
        network = self.online.policies[index]
        network.load_exported(tensors)
        self.target.policies[index].load_arrays(network.arrays())
        self._input_statistics[index].trust_network()
        self.totals.actor_waits = CRITICS_HEAD_START

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "policies": [each.arrays() for each in (*self.online.policies, *self.target.policies)],
            "weights": [each.numpy(force=True) for each in (*self._weights, *self._target_weights)],
            "optimizers": [adam.get_state() for adam in self.adams],
            "input_moments": [each.get_state() for each in self._input_statistics],
            "state_moments": self._scaler.get_state(),
            "metrics": self._metrics,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        policies = *self.online.policies, *self.target.policies
        for network, arrays in zip(policies, state["policies"], strict=True):
            network.load_arrays(arrays)
        for weights, saved in zip(
            (*self._weights, *self._target_weights), state["weights"], strict=True
        ):
            weights.copy_(torch.from_numpy(saved))
        for adam, saved in zip(self.adams, state["optimizers"], strict=True):
            adam.set_state(saved)
        for statistics, saved in zip(self._input_statistics, state["input_moments"], strict=True):
            statistics.set_state(saved)
        self._scaler.set_state(state["state_moments"])
        self._metrics = state["metrics"]

    def _normalize_by(self, inputs: Inputs, is_transition: np.ndarray) -> None:
        self._scaler.add(self._rows.context_in(inputs))
        acting = self._rows.acting_in(inputs) > 0
        for index, places in enumerate(self._places):
            if self.params.normalize_observations and acting[:, places].any():
                own = self._rows.inputs_of(inputs, index)
                self._input_statistics[index].add(own, acting[:, places].ravel(), ONE_LEARNER)
                self.target.policies[index].copy_constants(self.online.policies[index])

    def _add_to_buffer(self, rollout: Rollout, first_env: int, infos: None) -> np.ndarray:
        return self.buffer.add(rollout, np.zeros(rollout.rewards.shape), first_env, math.inf)

    def _learn(self, times: list[int], lr: float, max_grad_norm: float, progress: float) -> None:
        for _ in times:
            latest = self._step(self.draw(), lr, max_grad_norm)
        self._metrics |= {name: float(value) for name, value in latest.items()}
        require_finite(self._metrics.values(), times[-1])

    def _own_rewards(self, returns: Returns) -> np.ndarray:
        """[steps, agents]: each one's over the steps that the buffer has added up for the row."""
        drawn, envs = self._batch, self.params.num_envs
        stored = self._rows.rewards_in(self.buffer.rings.columns.raw_actions)
        counts, ahead = (
            (drawn.next_rows - drawn.rows) % len(stored) // envs,
            np.arange(returns.n_step),
        )
        weights = returns.reward_weight * returns.gamma**ahead * (ahead < counts[:, None])
        rewards = stored[(drawn.rows[:, None] + envs * ahead) % len(stored)]
        sums: np.ndarray = (weights[:, None].astype(np.float32) @ rewards)[:, 0]
        return sums

    def _step(self, batch: TeamBatch, lr: float, limit: float) -> dict[str, Any]:
        """Learn from the minibatch, and let the target networks follow."""
        optimizers, metrics = self._optimizers, {}
        self.totals.updates += 1
        if not self._has_actors:
            loss, value = self.engine.team_value_gradients(batch)
            norms = [step(lr, limit) for step in optimizers]
        else:
            loss, value = self.engine.critic_gradient(batch)
            norms = [optimizers[-1](lr, limit)]
            if self.totals.updates > self.totals.actor_waits:
                shapes = (inputs.masks.shape for inputs in batch.inputs)
                gumbels = [self._rng.gumbel(size=shape).astype(np.float32) for shape in shapes]
                metrics["update/policy_loss"] = self.engine.actor_gradients(batch, gumbels)
                for step in optimizers[:-1]:
                    step(lr, limit)
        for slow, weights in zip(self._target_weights, self._weights, strict=True):
            slow.lerp_(weights, self.params.tau)
        norm = sum(each**2 for each in norms) ** 0.5
        return metrics | {"value/loss": loss, "value/q_mean": value, "update/grad_norm": norm}


def _widths_of(network: ReplayNetwork, identities: Identities) -> Widths:
    features = network.num_features - identities.frames * identities.width
    pixels = network.settings.frames * network.encoder.num_pixels
    return Widths(features, pixels, network.decoder.num_options, network.decoder.size)
