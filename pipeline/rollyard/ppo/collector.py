"""Sampling: the policy acts in a batch of envs, and fills a rollout."""

from typing import Any, Protocol

import numpy as np

from rollyard.environment.batch import EnvBatch
from rollyard.environment.compiled_batch import CompiledBatch
from rollyard.environment.seeds import Draws, Episodes, episode_seeds, generator
from rollyard.kernels import kernel, specialize
from rollyard.ppo.compiled.actor import CompiledActor, CompiledPlay
from rollyard.ppo.distribution import draw_noise
from rollyard.ppo.network import ActorCritic
from rollyard.ppo.rollout import Rollout
from rollyard.ppo.torch_engine import TorchActor


class Actor(Protocol):
    def act(
        self,
        observations: np.ndarray,
        noise: np.ndarray,
        decisions: np.ndarray,
        log_probs: np.ndarray,
    ) -> np.ndarray:
        """Fill `decisions` and `log_probs`, and return the action values for the envs."""


class Collector:
    """`first_env` is the place of this batch among all the run's envs; seeds follow from it."""

    def __init__(
        self, envs: EnvBatch, network: ActorCritic, engine: str, seed: int, first_env: int = 0
    ) -> None:
        self.envs, self.seed, self.first_env = envs, seed, first_env
        self._actor: Actor = (
            CompiledActor(network, envs.size) if engine == "compiled" else TorchActor(network)
        )
        self._play = self._play_step_by_step
        if isinstance(self._actor, CompiledActor) and isinstance(envs, CompiledBatch):
            self._play = CompiledPlay(self._actor, envs).play
        self._sums = np.zeros((envs.size, 3))  # return, discounted return and length so far
        self._tally = specialize(_tally, Rollout.blank(envs, 1), self._sums, 1.0)
        self._started = False

    def collect(self, steps: int, gamma: float, env_steps: int) -> Rollout:
        """`steps` steps of every env, in a run that has taken `env_steps` so far."""
        envs = self.envs
        if not self._started:
            indices = range(self.first_env, self.first_env + envs.size)
            envs.reset(episode_seeds(self.seed, Episodes.TRAINING, indices, env_steps))
            self._sums[:] = 0
            self._started = True
        rng = generator(self.seed, Draws.ACTIONS, self.first_env, env_steps)
        rollout = Rollout.blank(envs, steps)
        rollout.observations[0] = envs.observations
        truncations = self._play(rollout, draw_noise(rng, envs.decoder, steps, envs.size))
        self._tally(rollout, self._sums, gamma)
        return rollout._replace(final_observations=rollout.final_observations[:truncations])

    def get_state(self) -> dict[str, Any]:
        return {"envs": self.envs.get_state() if self._started else None, "sums": self._sums.copy()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Continue the episodes in flight where the envs can; else start new ones."""
        self._started = state["envs"] is not None and self.envs.set_state(state["envs"])
        if self._started:
            self._sums[:] = state["sums"]

    def _play_step_by_step(self, rollout: Rollout, noise: np.ndarray) -> int:
        envs, truncations = self.envs, 0
        for t in range(len(noise)):
            envs.step(
                self._actor.act(
                    envs.observations, noise[t], rollout.decisions[t], rollout.log_probs[t]
                )
            )
            rollout.observations[t + 1] = envs.observations
            rollout.rewards[t] = envs.rewards
            rollout.terminated[t] = envs.terminated
            rollout.truncated[t] = envs.truncated
            for env in envs.truncated.nonzero()[0]:
                rollout.final_observations[truncations] = envs.final_observations[env]
                truncations += 1
        return truncations


@kernel
def _tally(rollout: Rollout, sums: np.ndarray, gamma: float) -> None:
    steps, envs = rollout.rewards.shape
    for t in range(steps):
        for env in range(envs):
            reward = rollout.rewards[t, env]
            rollout.returns[t, env] = sums[env, 0] = sums[env, 0] + reward
            rollout.discounted_returns[t, env] = sums[env, 1] = gamma * sums[env, 1] + reward
            rollout.lengths[t, env] = sums[env, 2] = sums[env, 2] + 1
            if rollout.terminated[t, env] or rollout.truncated[t, env]:
                sums[env, 0] = sums[env, 1] = sums[env, 2] = 0
