"""The learner of every offline algorithm: one step of Adam for each minibatch of logged rows."""

import itertools
import math
from typing import Any

import numpy as np
import torch

from rollyard.algorithms.offline.compiled_engine import CompiledEngine
from rollyard.algorithms.offline.losses import Minibatch
from rollyard.algorithms.offline.minibatches import Transitions
from rollyard.algorithms.offline.network import OfflineNetwork
from rollyard.algorithms.offline.params import BCParams, CQLParams, CriticParams, QParams
from rollyard.algorithms.offline.torch_engine import OfflineEngine, TorchEngine
from rollyard.config.params import scheduled
from rollyard.core.policy import Policy
from rollyard.data.dataset import OfflineDataset
from rollyard.environment.report import episode_metrics
from rollyard.nn.adam import AdamState, CompiledAdam, adam_step, require_finite
from rollyard.nn.building import build_as
from rollyard.nn.devices import facts_of
from rollyard.nn.normalizers import RunningMoments
from rollyard.nn.placement import choose_engine
from rollyard.policy.exporting import export_actor
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.starting import starting_tensors
from rollyard.sampling.sampler import Experience
from rollyard.seeds import Draws, generator
from rollyard.training.learner import Learner, LearnerSettings, Spaces

Settings = LearnerSettings[BCParams]
# Beside the logged action, CQL values this many of the actor's and this many at random.
_ACTORS_CANDIDATES, _RANDOM_CANDIDATES = 3, 2
# After `init_from`, the actor waits for this many updates of the critics, which start afresh.
_CRITICS_HEAD_START = 1000
# Without it, the deviation would shrink for ever on the logs of a policy that had no noise.
_LEAST_LOG_STD = -5.0


class OfflineLearner(Learner):
    def __init__(
        self, spaces: Spaces, settings: Settings, dataset: OfflineDataset, device: torch.device
    ) -> None:
        self.settings, self._spaces, params = settings, spaces, settings.params
        self.network, self.target = (self._new_network().move_to(device) for _ in range(2))
        network, self._actor_waits = self.network, 0
        self._dataset_metrics = episode_metrics(dataset.episodes())
        if params.normalize_observations:
            mean, std = RunningMoments.of(dataset.features).normalizer(network.encoder.measured())
            network.load_arrays({"observation_mean": mean, "observation_std": std})
        self._value_level, self._value_scale = 0.0, 1.0
        if isinstance(params, CriticParams) and params.normalize_rewards:
            self._value_level, self._value_scale = dataset.moments_of_returns(params.gamma)
        # The actor and the critics each clip their own gradient.
        self.gradient = torch.zeros_like(network.weights)
        sizes = [network.num_actor_weights, len(network.weights) - network.num_actor_weights]
        self._parts = network.weights.split(sizes)
        first_of_q = len(network.weights) - network.num_q_weights
        self._q_weights = self.target.weights[first_of_q:], network.weights[first_of_q:]
        self._adams = [
            AdamState(part, torch.zeros_like(part), torch.zeros_like(part))
            for part in self.gradient.split(sizes)
        ]
        self.engine_name = choose_engine(params.engine, network)
        self.engine: OfflineEngine = TorchEngine(network, self.target, params, self.gradient)
        self._compiled_adams: list[CompiledAdam] = []
        if self.engine_name == "compiled":
            others = _ACTORS_CANDIDATES + _RANDOM_CANDIDATES if isinstance(params, CQLParams) else 0
            self.engine = CompiledEngine(network, self.target, params, self.gradient, 1 + others)
            self._compiled_adams = list(map(CompiledAdam, self._parts, self._adams))
        self._lr, self._diagnostics = params.lr, list[float]()

    def weights(self, env_steps: int) -> None:
        """Nothing acts."""

    def update(self, batch: list[Experience[Transitions]], env_steps: int) -> None:
        (experience,), settings, params = batch, self.settings, self.settings.params
        self._lr = scheduled(params.lr, params.lr_schedule, settings.progress(env_steps))
        rng = generator(settings.seed, Draws.ACTIONS, env_steps)
        for minibatch in self.minibatches(experience.steps):
            if isinstance(params, CQLParams):
                minibatch = self.with_candidates(minibatch, rng)
            self.engine.differentiate(minibatch)
            self._step()
        self._regularize(updates=len(experience.steps.rewards))
        self._diagnostics = self.engine.diagnostics()
        require_finite(self._diagnostics, env_steps)

    def minibatches(self, drawn: Transitions) -> list[Minibatch]:
        """`drawn` is [minibatches, rows]."""
        raw_actions = self.network.unsquashed(drawn.raw_actions)[:, None]
        # The critics then learn (value - level) / scale, whatever the ends of the episodes.
        rewards = (drawn.rewards - self._value_level * (1 - drawn.discounts)) / self._value_scale
        features = next_features = self._normalized(drawn.features)
        if len(self.network.critic):
            next_features = self._normalized(drawn.next_features)
        columns = features, drawn.masks, raw_actions, self.network.decoder.encoded(raw_actions)
        outcomes = rewards.astype(np.float32), drawn.discounts.astype(np.float32), next_features
        return list(map(Minibatch, *columns, *outcomes, drawn.next_masks))

    def with_candidates(self, batch: Minibatch, rng: np.random.Generator) -> Minibatch:
        """Add the actions that CQL compares with the logged one, and the actor's next actions."""
        network, decoder = self.network, self.network.decoder
        outputs = np.tile(self.engine.actor_outputs(batch.features), (_ACTORS_CANDIDATES, 1))
        logits, means = np.split(outputs, [decoder.num_options], axis=1)
        std = np.exp(network.log_std.numpy(force=True))
        noisy = np.hstack([rng.gumbel(logits), rng.normal(means, std)])
        own = decoder.best_decisions(noisy, np.tile(batch.masks, (_ACTORS_CANDIDATES, 1)))
        random = decoder.random_decisions(rng, np.tile(batch.masks, (_RANDOM_CANDIDATES, 1)))
        candidates = np.concatenate([batch.raw_actions[0], own, network.unsquashed(random)])
        raw_actions = candidates.astype(np.float32).reshape(-1, *batch.raw_actions.shape[1:])
        next_outputs = self.engine.actor_outputs(batch.next_features)
        next_actions = decoder.encoded(decoder.best_decisions(next_outputs, batch.next_masks))
        return batch._replace(
            raw_actions=raw_actions, actions=decoder.encoded(raw_actions), next_actions=next_actions
        )

    def _step(self) -> None:
        params, updates = self.settings.params, self._adams[1].steps
        limit = params.max_grad_norm or math.inf
        is_trained = updates >= self._actor_waits, isinstance(params, CriticParams)
        for part in itertools.compress(range(2), is_trained):
            if self._compiled_adams:
                self._compiled_adams[part].step(self._lr, limit)
            else:
                adam_step(self._parts[part], self._adams[part], self._lr, limit)
        if isinstance(params, QParams):
            torch.Tensor.lerp_(*self._q_weights, params.tau)

    def _regularize(self, updates: int) -> None:
        """The weight decay of that many updates (Loshchilov and Hutter, 2019, arXiv:1711.05101)."""
        network = self.network
        is_waiting = self._adams[1].steps < self._actor_waits
        first = network.num_actor_weights if is_waiting else len(network.log_std)
        network.weights[first:] *= math.exp(-updates * self._lr * self.settings.params.weight_decay)
        network.log_std.data.clamp_(min=_LEAST_LOG_STD)

    def metrics(self) -> dict[str, float]:
        actor_loss, value_loss, value_mean = self._diagnostics
        metrics = self._dataset_metrics | {"update/lr": self._lr, "update/policy_loss": actor_loss}
        if len(self.network.critic):
            metrics |= {"value/loss": value_loss, "value/reward_scale": self._value_scale}
        if self.network.q_networks:
            metrics["value/q_mean"] = value_mean + self._value_level / self._value_scale
        return metrics

    def facts(self) -> dict[str, str]:
        return {"engine": self.engine_name} | facts_of(self.network.weights.device)

    def export_policy(self, env_steps: int, is_masked: bool) -> Policy:
        return export_actor(self.network, env_steps, is_masked, self.settings.algorithm)

    def start_from(self, policy: Policy) -> dict[str, str]:
        assert isinstance(policy, SingleAgentPolicy)
        self.start_from_tensors(starting_tensors(policy, self.settings.policy))
        return {}

    def start_from_tensors(self, tensors: dict[str, np.ndarray]) -> None:
        """Take over an actor and its normaliser, in the form of an exported policy."""
        self.network.load_arrays(tensors)
        if len(self.network.critic):
            updates = (self.settings.budget or 0) // self.settings.params.minibatch_size
            self._actor_waits = min(_CRITICS_HEAD_START, updates // 5)

    def get_state(self) -> dict[str, Any]:
        return {
            "networks": [self.network.arrays(), self.target.arrays()],
            "optimizers": [adam.get_state() for adam in self._adams],
            "values": (self._value_level, self._value_scale),
            "actor_waits": self._actor_waits,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for network, arrays in zip((self.network, self.target), state["networks"], strict=True):
            network.load_arrays(arrays)
        for adam, saved in zip(self._adams, state["optimizers"], strict=True):
            adam.set_state(saved)
        self._value_level, self._value_scale = state["values"]
        self._actor_waits = state["actor_waits"]

    def _new_network(self) -> OfflineNetwork:
        settings, params = self.settings, self.settings.params

        def network(*parts: Any) -> OfflineNetwork:
            return OfflineNetwork(
                *parts, params=params, rng=generator(settings.seed, Draws.WEIGHTS)
            )

        normalized = params.normalize_observations
        return build_as(network, *self._spaces, settings.policy, settings.seed, normalized)

    def _normalized(self, features: np.ndarray) -> np.ndarray:
        network, limit = self.network, self.network.observation_clip
        features = features - network.observation_mean.numpy(force=True)
        features /= network.observation_std.numpy(force=True)
        return np.asarray(features.clip(-limit, limit, out=features))
