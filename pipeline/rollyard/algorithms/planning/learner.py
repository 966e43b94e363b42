"""The learner of AlphaZero and MuZero: store the searched positions, and learn from a sample."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from rollyard.algorithms.planning.arenas import Arena
from rollyard.algorithms.planning.networks import SearchNetworks
from rollyard.algorithms.planning.params import AlphaZeroParams, SearchParams
from rollyard.algorithms.planning.replay import Replay
from rollyard.algorithms.planning.self_play import SearchedSteps, SearchingNetwork
from rollyard.config.params import scheduled
from rollyard.core.policy import Policy
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import bounds_of
from rollyard.nn.adam import require_finite
from rollyard.nn.normalizers import RunningMoments
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.searching_networks import SEARCHING_NETWORKS, AlphaZeroNetwork
from rollyard.policy.team import Team, stem_of
from rollyard.sampling.sampler import Experience
from rollyard.seeds import Draws, generator
from rollyard.training.learner import Learner, LearnerSettings


class PlanningLearner(Learner):
    def __init__(self, arena: Arena, settings: LearnerSettings[SearchParams]) -> None:
        self._arena, self._settings, self._params = arena, settings, settings.params
        params, sizes = settings.params, (arena.encoder.num_features, arena.decoder.num_options)
        rng = generator(settings.seed, Draws.WEIGHTS)
        self.networks = SearchNetworks(params, settings.policy, *sizes, rng)
        length = max(params.buffer_size // params.num_envs, params.rollout_steps)
        self.replay = Replay(length, params.num_envs, *sizes)
        self._features, self._rewards = RunningMoments.empty(sizes[0]), RunningMoments.empty(1)
        self._is_scaled, self._metrics = _needs_scaling(arena.encoder), dict[str, float]()

    def weights(self, env_steps: int) -> SearchingNetwork:
        return self.network()

    def update(self, batch: list[Experience[SearchedSteps]], env_steps: int) -> None:
        (experience,) = batch
        if experience.steps.follows_a_reset:
            self.replay.cut_episodes()
        for step in experience.steps.steps:
            self.replay.add(step)
            self._features.add(step.features[step.is_transition])
            self._rewards.add(step.rewards[step.rewards != 0][:, None])
        self._learn(env_steps, env_steps + experience.env_steps)

    def metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def export_policy(self, env_steps: int, is_masked: bool) -> Policy:
        arena, network = self._arena, self.network()
        tensors = {name: array.copy() for name, array in network.tensors.items()}
        network = replace(network, tensors=tensors, simulations=self._params.play_simulations)
        if isinstance(network, AlphaZeroNetwork):
            assert isinstance(self._params, AlphaZeroParams)
            network.board, network.needs_env = arena.board, self._params.play_with_env
        policy = SingleAgentPolicy(
            arena.encoder.space,
            arena.decoder.space,
            network,
            is_masked,
            self._settings.algorithm,
            env_steps,
        )
        if not arena.agents:
            return policy
        name = stem_of(arena.agents[0])
        return Team({name: policy}, dict.fromkeys(arena.agents, name), [])

    def network(self) -> SearchingNetwork:
        """The search acts with the learner's own weights, and the scales as they are now."""
        params, (mean, std) = self._params, self._features.normalizer(self._is_scaled)
        scales = {"observation_mean": mean, "observation_std": std}
        return SEARCHING_NETWORKS[self._settings.algorithm](
            self.networks.tensors() | scales,
            self._settings.policy.activation,
            params.gamma,
            float(self._rewards.root_mean_square()[0]),
            params.simulations,
            params.considered_actions,
        )

    def facts(self) -> dict[str, str]:
        return {"engine": "torch", "device": "cpu"}

    def get_state(self) -> dict[str, Any]:
        return {
            "moments": [vars(self._features), vars(self._rewards)],
            "networks": self.networks.get_state(),
            "replay": self.replay.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._features, self._rewards = (RunningMoments(**each) for each in state["moments"])
        self.networks.set_state(state["networks"])
        self.replay.set_state(state["replay"])

    def _learn(self, before: int, after: int) -> None:
        """Make the updates that are due for going from env step `before` to `after`."""
        params, network, metrics = self._params, self.network(), dict[str, float]()
        rate, scale = params.updates_per_step, np.float32(network.reward_scale)
        updates = math.floor(rate * after) - math.floor(rate * before)
        if not (updates and self.replay.prepare(params.gamma, params.td_lambda)):
            return
        lr = scheduled(params.lr, params.lr_schedule, self._settings.progress(before))
        rng = generator(self._settings.seed, Draws.MINIBATCHES, before)
        for _ in range(updates):
            sample = self.replay.sample(rng, params.minibatch_size, self.networks.sample_length)
            features, rewards = network.normalized(sample.steps.features), sample.steps.rewards
            steps = sample.steps._replace(features=features, rewards=rewards / scale)
            metrics = self.networks.update(
                sample._replace(steps=steps, returns=sample.returns / scale), lr
            )
        require_finite(metrics.values(), before)
        self._metrics = metrics | {"update/lr": lr, "value/reward_scale": network.reward_scale}


def _needs_scaling(encoder: ObservationEncoder) -> np.ndarray:
    """Which features are standardised. A board's rare marks would become huge, so they are not."""
    needs = encoder.measured()
    for field in encoder.others:
        if np.dtype(field.space.dtype).kind != "f" and np.abs(bounds_of(field.space)).max() <= 1:
            needs[field.columns] = False
    return needs
