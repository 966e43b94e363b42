"""The loop of AlphaZero and MuZero: search each position, play the move, and learn from it."""

import math
import pickle
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollyard.algorithms.planning.arenas import Outcome, arena_for
from rollyard.algorithms.planning.learner import Learner
from rollyard.algorithms.planning.params import AlphaZeroParams, SearchParams
from rollyard.algorithms.planning.replay import Replay, Steps
from rollyard.config.params import scheduled
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, RunError
from rollyard.core.interfaces import Policy, Trainer
from rollyard.core.records import Progress
from rollyard.environment.report import EnvReport, RecentEpisodes
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import bounds_of
from rollyard.nn.normalizers import RunningMoments
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.searching_networks import SEARCHING_NETWORKS, AlphaZeroNetwork, MuZeroNetwork
from rollyard.policy.team import Team, stem_of
from rollyard.sampling.collector import rollout_length
from rollyard.seeds import Draws, Episodes, episode_seeds, generator, seed_global_generators

FORMAT_VERSION, _STATE_FILE = 1, "planning.pkl"


class PlanningTrainer(Trainer):
    def __init__(self, experiment: Experiment) -> None:
        assert isinstance(experiment.params, SearchParams)
        self._experiment, self._params = experiment, experiment.params
        params, seed = self._params, experiment.seed
        seed_global_generators(seed, Episodes.TRAINING)
        self._arena = arena = arena_for(experiment)
        sizes = arena.encoder.num_features, arena.decoder.num_options
        self.learner = Learner(params, experiment.policy, *sizes, generator(seed, Draws.WEIGHTS))
        length = max(params.buffer_size // params.num_envs, params.rollout_steps)
        self._replay = Replay(length, params.num_envs, *sizes)
        self._features, self._rewards = RunningMoments.empty(sizes[0]), RunningMoments.empty(1)
        self._is_scaled = _needs_scaling(arena.encoder)
        self._env_steps, self._episodes, self._found = 0, RecentEpisodes(), EnvReport()
        # For each episode in flight: the first player's return, the length, and 1 or -1 for
        # whether that player is to move. It is None until the envs have been reset.
        self._in_flight: np.ndarray | None = None

    def train_until(self, step: int) -> Progress:
        goal, sampling, started = max(step, self._env_steps + 1), 0.0, time.perf_counter()
        metrics: dict[str, float] = {}
        while (before := self._env_steps) < goal:
            began = time.perf_counter()
            self._play(rollout_length(self._params, before, self._experiment.steps))
            sampling += time.perf_counter() - began
            metrics = self._learn(before) or metrics
        metrics["speed/sampling_share"] = sampling / (time.perf_counter() - started)
        self._found.absorb(self._arena.take_report())
        return self._found.progress(self._env_steps, self._episodes.metrics() | metrics)

    def export_policy(self) -> Policy:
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
            self._found.masked,
            self._experiment.algorithm,
            self._env_steps,
        )
        if not arena.agents:
            return policy
        name = stem_of(arena.agents[0])
        return Team({name: policy}, dict.fromkeys(arena.agents, name), [])

    def network(self) -> AlphaZeroNetwork | MuZeroNetwork:
        """It acts with the learner's own weights, and the scales as they are now."""
        params, moments = self._params, self._features
        scales = {
            "observation_mean": np.where(self._is_scaled, moments.mean, 0).astype(np.float32),
            "observation_std": np.where(self._is_scaled, moments.std(), 1).astype(np.float32),
        }
        return SEARCHING_NETWORKS[self._experiment.algorithm](
            self.learner.tensors() | scales,
            self._experiment.policy.activation,
            params.gamma,
            float(self._rewards.root_mean_square()[0]),
            params.simulations,
            params.considered_actions,
        )

    def facts(self) -> dict[str, str]:
        return {"engine": "torch", "device": "cpu"}

    def save(self, folder: Path) -> None:
        state = {
            "format_version": FORMAT_VERSION,
            "env_steps": self._env_steps,
            "episodes": self._episodes.arguments(),
            "masked": self._found.masked,
            "moments": [vars(self._features), vars(self._rewards)],
            "learner": self.learner.get_state(),
            "replay": self._replay.get_state(),
            "in_flight": self._in_flight,
            "arena": None if self._in_flight is None else self._arena.get_state(),
        }
        with (folder / _STATE_FILE).open("wb") as stream:
            pickle.dump(state, stream, protocol=5)  # which writes arrays without copying them

    def load(self, folder: Path) -> None:
        with (folder / _STATE_FILE).open("rb") as stream:
            state = pickle.load(stream)
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("This run was saved by a newer Rollyard. Upgrade it to restore this.")
        self._env_steps, self._episodes = state["env_steps"], RecentEpisodes(**state["episodes"])
        self._found.masked = state["masked"]
        self._features, self._rewards = (RunningMoments(**each) for each in state["moments"])
        self.learner.set_state(state["learner"])
        self._replay.set_state(state["replay"])
        goes_on = state["arena"] is not None and self._arena.set_state(state["arena"])
        self._in_flight = state["in_flight"] if goes_on else None

    def close(self) -> None:
        self._arena.close()

    def _play(self, steps: int) -> None:
        arena, params, seed = self._arena, self._params, self._experiment.seed
        if self._in_flight is None:
            envs = range(params.num_envs)
            arena.reset(episode_seeds(seed, Episodes.TRAINING, envs, self._env_steps))
            self._replay.cut_episodes()
            self._in_flight = np.tile([0.0, 0.0, 1.0], (params.num_envs, 1))
        rng, network = generator(seed, Draws.ACTIONS, self._env_steps), self.network()
        for _ in range(steps):
            inputs = arena.inputs.map(np.copy)
            gumbel = rng.gumbel(size=inputs.masks.shape)
            if isinstance(network, AlphaZeroNetwork):
                found = network.search(inputs, gumbel, arena.rules())
            else:
                found = network.search(inputs, gumbel)
            # Random moves show it positions that it would not reach, and that a rival might.
            any_move = np.where(inputs.masks, rng.random(gumbel.shape), -1).argmax(axis=1)
            actions = np.where(rng.random(len(gumbel)) < params.epsilon, any_move, found.actions)
            rewards, signs, is_cut, real = outcome = arena.step(actions)
            searched = inputs.features, found.policies, found.values * network.reward_scale
            is_random = actions != found.actions
            self._replay.add(Steps(*searched, actions, rewards, signs, is_cut, is_random, real))
            self._features.add(inputs.features[real])
            self._rewards.add(rewards[rewards != 0][:, None])
            self._count(outcome, self._in_flight)

    def _count(self, outcome: Outcome, in_flight: np.ndarray) -> None:
        (rewards, signs, is_cut, real), (returns, lengths, sides) = outcome, in_flight.T
        returns += sides * rewards
        lengths += real
        sides *= signs
        ended = (signs == 0) | is_cut
        self._episodes.extend(
            [(total, int(length)) for total, length, _ in in_flight[ended].tolist()]
        )
        in_flight[ended] = 0, 0, 1
        self._env_steps += int(real.sum())
        if real.any():
            self._found.count_rewards(float(rewards[real].min()), float(rewards[real].max()))

    def _learn(self, before: int) -> dict[str, float]:
        """The updates that the steps since `before` have earned. Returns the last one's metrics."""
        params, network, metrics = self._params, self.network(), dict[str, float]()
        rate, scale = params.updates_per_step, np.float32(network.reward_scale)
        updates = math.floor(rate * self._env_steps) - math.floor(rate * before)
        if not (updates and self._replay.prepare(params.gamma, params.td_lambda)):
            return {}
        lr = scheduled(params.lr, params.lr_schedule, before / self._experiment.steps)
        rng = generator(self._experiment.seed, Draws.MINIBATCHES, before)
        for _ in range(updates):
            sample = self._replay.sample(rng, params.minibatch_size, self.learner.sample_length)
            features, rewards = network.normalized(sample.steps.features), sample.steps.rewards
            steps = sample.steps._replace(features=features, rewards=rewards / scale)
            metrics = self.learner.update(
                sample._replace(steps=steps, returns=sample.returns / scale), lr
            )
        if not all(map(math.isfinite, metrics.values())):
            raise RunError(
                f"Training diverged after {before:,} steps: the loss is not finite. Lower "
                "params.lr."
            )
        return metrics | {"update/lr": lr, "value/reward_scale": network.reward_scale}


def _needs_scaling(encoder: ObservationEncoder) -> np.ndarray:
    """Which features are standardised. A board's rare marks would become huge, so they are not."""
    needs = encoder.measured()
    for field in encoder.others:
        if np.dtype(field.space.dtype).kind != "f" and np.abs(bounds_of(field.space)).max() <= 1:
            needs[field.columns] = False
    return needs
