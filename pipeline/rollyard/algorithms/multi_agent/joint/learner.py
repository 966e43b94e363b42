"""Learning from a replay buffer of joint steps, in the same way for VDN, QMIX and MADDPG."""

import functools
import math
import pickle
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollyard.algorithms.multi_agent.central_critic import StateScaler
from rollyard.algorithms.multi_agent.identity import Arrays, Identities
from rollyard.algorithms.multi_agent.joint.engines import CompiledEngine, Engine, TorchEngine
from rollyard.algorithms.multi_agent.joint.losses import Central, Networks, TeamBatch
from rollyard.algorithms.multi_agent.joint.steps import JointRollouts, JointRows, Widths
from rollyard.algorithms.multi_agent.learners import Layout, ReplayLearner, seed_of_policy
from rollyard.algorithms.multi_agent.memory import HYPERNETWORK_WIDTH
from rollyard.algorithms.multi_agent.params import JointParams, MADDPGParams, QMIXParams
from rollyard.algorithms.multi_agent.rollouts import Rollouts
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.replay import ReplayBuffer, Returns
from rollyard.algorithms.off_policy.update import (
    CRITICS_HEAD_START,
    NORMALIZER_STEPS,
    ReturnSizes,
    require_finite,
)
from rollyard.config.params import scheduled
from rollyard.config.schema import Experiment
from rollyard.nn.adam import AdamState, CompiledAdam, adam_step
from rollyard.nn.devices import ONE_LEARNER, facts_of
from rollyard.nn.normalizers import InputStatistics
from rollyard.nn.placement import choose_engine
from rollyard.sampling.rollout import Rollout
from rollyard.seeds import Draws, generator

_STATE_FILE, _BUFFER_DIR = "learner.pkl", "replay"
# As for DQN: a rare reward is not scaled up to more than this.
_LARGEST_SCALED_RETURN = 10.0


class JointLearner(ReplayLearner):
    def __init__(self, experiment: Experiment, layout: Layout, device: torch.device) -> None:
        super().__init__(experiment, layout, device)
        params, self._has_actors = self.params, isinstance(self.params, MADDPGParams)
        self._agents = list(map(len, layout.roster.policies.values()))
        self.online, self.target = (self._new_networks(device) for _ in range(2))
        self.networks = policies = self.online.policies
        self._weights, self._target_weights = (
            [network.weights for network in (*each.policies, each.central) if network is not None]
            for each in (self.online, self.target)
        )
        self.adams = list(map(AdamState.fresh, self._weights))
        widths = list(map(_widths_of, policies, layout.identities))
        self._rows = JointRows(widths, layout.identities, layout.state_size)
        self.buffer = ReplayBuffer(
            params.buffer_size,
            params.num_envs,
            self._rows.blank,
            self._rows.num_decisions,
            frames=1,
        )
        self._drawn = self.buffer.blank(params.minibatch_size)
        engines = {choose_engine(params.engine, network) for network in policies}
        self._engine_name = "torch" if "torch" in engines else "compiled"
        parts, each = (
            (self.online, self.target, self.adams),
            zip(self._weights, self.adams, strict=True),
        )
        self.engine: Engine
        self._optimizers: list[Any]
        if self._engine_name == "compiled":
            self.engine = CompiledEngine(*parts, self._agents, params.minibatch_size)
            self._optimizers = [CompiledAdam(*pair).step for pair in each]
        else:
            self.engine = TorchEngine(*parts)
            self._optimizers = [functools.partial(adam_step, *pair) for pair in each]
        self._rng = generator(experiment.seed, Draws.MINIBATCHES)
        self._input_statistics = list(map(InputStatistics, policies))
        self._scaler = StateScaler(sum(self._agents) + layout.state_size)
        self._counts = {"stored": 0, "updates": 0, "actors_wait": 0}
        self._return_sizes = ReturnSizes()
        self._metrics: dict[str, float] = {}

    @classmethod
    def epsilon_at(cls, experiment: Experiment, env_steps: int) -> float:
        assert isinstance(experiment.params, JointParams)
        return experiment.params.epsilon_at(env_steps, experiment.steps, not experiment.init_from)

    @classmethod
    def new_rollouts(cls, experiment: Experiment, layout: Layout) -> list[Rollouts]:
        params = experiment.params
        assert isinstance(params, JointParams)
        return [JointRollouts(params.gamma, is_common=not isinstance(params, MADDPGParams))]

    @property
    def reward_scale(self) -> float:
        if not self.params.normalize_rewards:
            return 1.0
        return self._return_sizes.scale(self._counts["stored"], _LARGEST_SCALED_RETURN)

    def learn(self, rollouts: list[Rollout], states: np.ndarray, before: int, after: int) -> None:
        params = self.params
        self._store(*rollouts)
        lr = scheduled(params.lr, params.lr_schedule, before / self.experiment.steps)
        self._metrics |= {"update/lr": lr, "value/reward_scale": self.reward_scale}
        self._metrics["update/epsilon"] = self.epsilon_at(self.experiment, after)
        count = int(after * params.updates_per_step) - int(before * params.updates_per_step)
        if not count or after < params.learning_starts:
            return
        for _ in range(count):
            latest = self._step(self.draw(), lr)
        self._metrics |= {name: float(value) for name, value in latest.items()}
        require_finite(self._metrics.values(), after)

    def draw(self) -> TeamBatch:
        params, drawn, weight = self.params, self._drawn, 1 / self.reward_scale
        returns = Returns(params.n_step, params.gamma, weight, 0.0)
        self.buffer.draw(self._rng.random(len(drawn.rows)), returns, drawn)
        rewards = self._own_rewards(returns) if self._has_actors else drawn.rewards
        contexts = map(self._rows.context_in, (drawn.inputs, drawn.next_inputs))
        return self._rows.batch(drawn, rewards, list(map(self._scaler.scaled, contexts)))

    def metrics(self) -> dict[str, float]:
        return dict(self._metrics)

    def facts(self) -> dict[str, str]:
        return {"engine": self._engine_name} | facts_of(self._weights[0].device)

    def start_from(self, index: int, tensors: Arrays) -> None:
        network = self.online.policies[index]
        network.load_exported(tensors)
        self.target.policies[index].load_arrays(network.arrays())
        self._input_statistics[index].trust_network()
        self._counts["actors_wait"] = CRITICS_HEAD_START

    def save(self, folder: Path) -> None:
        state = {
            "policies": [each.arrays() for each in (*self.online.policies, *self.target.policies)],
            "weights": [each.numpy(force=True) for each in (*self._weights, *self._target_weights)],
            "optimizers": [adam.get_state() for adam in self.adams],
            "input_moments": [each.get_state() for each in self._input_statistics],
            "state_moments": self._scaler.get_state(),
            "returns": astuple(self._return_sizes),
            "counts": self._counts,
            "metrics": self._metrics,
            "rng": self._rng.bit_generator.state,
        }
        (folder / _STATE_FILE).write_bytes(pickle.dumps(state))
        self.buffer.save(folder / _BUFFER_DIR)

    def load(self, folder: Path) -> None:
        state = pickle.loads((folder / _STATE_FILE).read_bytes())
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
        self._return_sizes = ReturnSizes(*state["returns"])
        self._counts, self._metrics = state["counts"], state["metrics"]
        self._rng.bit_generator.state = state["rng"]
        self.buffer.load(folder / _BUFFER_DIR)

    def _new_networks(self, device: torch.device) -> Networks:
        experiment, layout, agents = self.experiment, self.layout, sum(self._agents)
        policies = [
            self.new_network(experiment, layout, i).move_to(device)
            for i in range(len(layout.spaces))
        ]
        context = agents + layout.state_size
        if isinstance(self.params, QMIXParams):
            sizes = [context, HYPERNETWORK_WIDTH, (agents + 2) * self.params.mixer_size + 1]
        elif self._has_actors:
            each = zip(policies, self._agents, strict=True)
            actions = sum(count * network.decoder.num_outputs for network, count in each)
            sizes = [context + actions, *experiment.policy.hidden, agents]
        else:
            return Networks(policies, None)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_of_policy(experiment, len(policies)))
            return Networks(policies, Central(sizes, experiment.policy.activation, device))

    def _store(self, rollout: Rollout) -> None:
        returns, counts = rollout.discounted_returns.ravel(), self._counts
        counts["stored"] += len(returns)
        self._return_sizes.add(returns)
        if self._rng.random() < len(returns) / NORMALIZER_STEPS or not counts["updates"]:
            rows = rollout.inputs.map(lambda part: part[:-1].reshape(len(returns), part.shape[2]))
            self._scaler.add(self._rows.context_in(rows))
            acting = self._rows.acting_in(rows) > 0
            for index, places in enumerate(self.layout.places):
                if self.params.normalize_observations and acting[:, places].any():
                    inputs, real = self._rows.inputs_of(rows, index), acting[:, places].ravel()
                    self._input_statistics[index].add(inputs, real, ONE_LEARNER)
                    self.target.policies[index].copy_constants(self.online.policies[index])
        self.buffer.add(rollout, np.zeros(rollout.rewards.shape), 0, math.inf)

    def _own_rewards(self, returns: Returns) -> np.ndarray:
        """[steps, agents]: each one's over the steps that the buffer has added up for the row."""
        drawn, envs = self._drawn, self.params.num_envs
        stored = self._rows.rewards_in(self.buffer.rings.columns.decisions)
        counts, ahead = (
            (drawn.next_rows - drawn.rows) % len(stored) // envs,
            np.arange(returns.n_step),
        )
        weights = returns.reward_weight * returns.gamma**ahead * (ahead < counts[:, None])
        rewards = stored[(drawn.rows[:, None] + envs * ahead) % len(stored)]
        sums: np.ndarray = (weights[:, None].astype(np.float32) @ rewards)[:, 0]
        return sums

    def _step(self, batch: TeamBatch, lr: float) -> dict[str, Any]:
        """Learn from the minibatch, and let the target networks follow."""
        limit, optimizers, found = self.params.max_grad_norm or math.inf, self._optimizers, {}
        self._counts["updates"] += 1
        if not self._has_actors:
            loss, value = self.engine.team_value_gradients(batch)
            norms = [step(lr, limit) for step in optimizers]
        else:
            loss, value = self.engine.critic_gradient(batch)
            norms = [optimizers[-1](lr, limit)]
            if self._counts["updates"] > self._counts["actors_wait"]:
                shapes = (inputs.masks.shape for inputs in batch.inputs)
                gumbels = [self._rng.gumbel(size=shape).astype(np.float32) for shape in shapes]
                found["update/policy_loss"] = self.engine.actor_gradients(batch, gumbels)
                for step in optimizers[:-1]:
                    step(lr, limit)
        for slow, weights in zip(self._target_weights, self._weights, strict=True):
            slow.lerp_(weights, self.params.tau)
        norm = sum(each**2 for each in norms) ** 0.5
        return found | {"value/loss": loss, "value/q_mean": value, "update/grad_norm": norm}


def _widths_of(network: ReplayNetwork, identities: Identities) -> Widths:
    features = network.num_features - identities.frames * identities.width
    pixels = network.settings.frames * network.encoder.num_pixels
    return Widths(features, pixels, network.decoder.num_options, network.decoder.size)
