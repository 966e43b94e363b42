"""Sampling: the policy acts in a batch of envs, and fills a rollout."""

import math
from typing import Any, Protocol

import numpy as np

from rollyard.algorithms.ppo.compiled.actor import CompiledActor, CompiledPlay
from rollyard.algorithms.ppo.params import PPOParams
from rollyard.algorithms.ppo.rollout import Rollout
from rollyard.algorithms.ppo.torch_engine import TorchActor
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.batch.compiled import CompiledBatch
from rollyard.environment.spaces.inputs import History, Inputs
from rollyard.kernels import kernel, specialize
from rollyard.nn.compiled.sampling import draw_noise
from rollyard.nn.network import InputTensors, Network
from rollyard.seeds import Draws, Episodes, episode_seeds, generator


class Actor(Protocol):
    def take_weights(self) -> None:
        """Call this when the network's weights have changed."""

    def act(
        self, inputs: Inputs, noise: np.ndarray, decisions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        """Fill `decisions` and `log_probs`, advance the memory, and return the action values."""


class Collector:
    """Collects rollouts. `first_env` is this batch's offset among all envs, used for seeding."""

    def __init__(
        self, envs: EnvBatch, network: Network, engine: str, seed: int, first_env: int = 0
    ) -> None:
        self.envs, self.seed, self.first_env = envs, seed, first_env
        self._history = History(envs.inputs, network.settings.frames, network.memory_width)
        self._actor: Actor = (CompiledActor if engine == "compiled" else TorchActor)(
            network, envs.size
        )
        self._play = self._play_step_by_step
        if isinstance(self._actor, CompiledActor) and isinstance(envs, CompiledBatch):
            self._play = CompiledPlay(self._actor, envs, self._history.inputs).play
        self._sums = np.zeros((envs.size, 3))  # return, discounted return and length so far
        self._tally = specialize(_tally, self._blank(1), self._sums, 1.0, 1.0)
        self._started = False

    def collect(self, steps: int, params: PPOParams, env_steps: int) -> Rollout:
        """`steps` steps of every env, in a run that has taken `env_steps` so far."""
        envs = self.envs
        if not self._started:
            indices = range(self.first_env, self.first_env + envs.size)
            envs.reset(episode_seeds(self.seed, Episodes.TRAINING, indices, env_steps))
            self._history.advance(envs.everyone)
            self._sums[:] = 0
            self._started = True
        self._actor.take_weights()
        rng = generator(self.seed, Draws.ACTIONS, self.first_env, env_steps)
        rollout = self._blank(steps)
        rollout.inputs.put(0, self._history.inputs)
        truncations = self._play(rollout, draw_noise(rng, envs.decoder, steps, envs.size))
        self._tally(rollout, self._sums, params.gamma, params.clip_rewards or math.inf)
        return rollout._replace(final_inputs=rollout.final_inputs.at(slice(truncations)))

    def take_inputs_on_gpu(self) -> InputTensors | None:
        """Those of the latest rollout, if the network acts on a GPU."""
        if isinstance(self._actor, TorchActor):
            return self._actor.take_inputs_on_gpu(self._history.inputs)
        return None

    def get_state(self) -> dict[str, Any]:
        if not self._started or (envs := self.envs.get_state()) is None:
            return {"envs": None}
        history = [part.copy() for part in self._history.inputs]
        return {"envs": envs, "sums": self._sums.copy(), "history": history}

    def set_state(self, state: dict[str, Any]) -> None:
        """Continue the episodes in flight where the envs can; else start new ones."""
        self._started = state["envs"] is not None and self.envs.set_state(state["envs"])
        if self._started:
            self._sums[:] = state["sums"]
            self._history.inputs.put(slice(None), state["history"])

    def _blank(self, steps: int) -> Rollout:
        return Rollout.blank(self._history.inputs, self.envs.decoder.size, steps)

    def _play_step_by_step(self, rollout: Rollout, noise: np.ndarray) -> int:
        envs, history, truncations = self.envs, self._history, 0
        for t in range(len(noise)):
            envs.step(
                self._actor.act(
                    history.inputs, noise[t], rollout.decisions[t], rollout.log_probs[t]
                )
            )
            rollout.rewards[t] = envs.rewards
            rollout.terminated[t] = envs.terminated
            rollout.truncated[t] = envs.truncated
            rollout.real[t] = envs.real
            if len(cut := envs.truncated.nonzero()[0]):
                place = slice(truncations, truncations := truncations + len(cut))
                rollout.final_inputs.put(place, history.ending_with(envs.final_inputs, cut))
            if history.keeps_anything:
                history.advance(starts=envs.terminated | envs.truncated | ~envs.real)
            rollout.inputs.put(t + 1, history.inputs)
        return truncations


@kernel
def _tally(rollout: Rollout, sums: np.ndarray, gamma: float, reward_limit: float) -> None:
    steps, envs = rollout.rewards.shape
    for t in range(steps):
        for env in range(envs):
            reward = rollout.rewards[t, env]
            clipped = min(max(reward, -reward_limit), reward_limit)
            rollout.returns[t, env] = sums[env, 0] = sums[env, 0] + reward
            rollout.discounted_returns[t, env] = sums[env, 1] = gamma * sums[env, 1] + clipped
            rollout.lengths[t, env] = sums[env, 2] = sums[env, 2] + rollout.real[t, env]
            if rollout.terminated[t, env] or rollout.truncated[t, env]:
                sums[env, 0] = sums[env, 1] = sums[env, 2] = 0
