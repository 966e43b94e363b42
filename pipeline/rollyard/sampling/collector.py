"""Sampling: the policy acts in a batch of envs, and fills a rollout."""

import copy
import math
from typing import Any, Protocol

import numpy as np

from rollyard.config.params import CollectorParams, RolloutParams
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.batch.compiled import CompiledBatch
from rollyard.environment.batch.vector import VectorBatch
from rollyard.environment.spaces.inputs import History, Inputs
from rollyard.kernels import kernel, specialize
from rollyard.nn.network import InputTensors, Network
from rollyard.sampling.compiled_play import CompiledPlay
from rollyard.sampling.device_play import DevicePlay
from rollyard.sampling.noise import draw_noise, pink_noise, start_pink_noise
from rollyard.sampling.rollout import Infos, Rollout
from rollyard.seeds import Draws, Episodes, episode_seeds, generator


class Actor(Protocol):
    @property
    def network(self) -> Network: ...

    @property
    def compiled_play(self) -> tuple[Any, Any] | None:
        """The first two arguments of `CompiledPlay`, if it can act in compiled code."""

    def start_rollout(self, rng: np.random.Generator, env_steps: int) -> None:
        """The network's weights may have changed since the last one."""

    def act(
        self, inputs: Inputs, noise: np.ndarray, raw_actions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        """Fill `raw_actions` and any `log_probs`, advance the memory, and return action values.

        `inputs` may have fewer rows than it was made for. The values then start with theirs.
        """

    def take_inputs_on_gpu(self, last: Inputs) -> InputTensors | None:
        """The rows of a rollout that ends in `last`, if acting has left them on a GPU."""


class Collector:
    """Collects rollouts. `first_env` is this batch's offset among all envs, used for seeding.

    With `for_hindsight`, a rollout's `final_inputs` are those of every episode that ends, and
    `infos` has those of the latest rollout. `stays_on_device` is for an env on the network's GPU.
    """

    def __init__(
        self,
        envs: EnvBatch,
        actor: Actor,
        seed: int,
        first_env: int = 0,
        for_hindsight: bool = False,
        stays_on_device: bool = False,
    ) -> None:
        self.envs, self.actor, self.seed, self.first_env = envs, actor, seed, first_env
        network, self._for_hindsight = actor.network, for_hindsight
        self._history = History(envs.inputs, network.settings.frames, network.memory_width)
        self.inputs = self._history.inputs  # what the policy is shown next
        self._play = self._play_step_by_step
        if actor.compiled_play and isinstance(envs, CompiledBatch) and not for_hindsight:
            self._play = CompiledPlay(*actor.compiled_play, envs, self.inputs).play
        self._device_play: DevicePlay | None = None
        if stays_on_device and isinstance(envs, VectorBatch):
            self._device_play = DevicePlay(network, envs, self.inputs)
        self._sums = np.zeros((envs.size, 3))  # return, discounted return and length so far
        self._tally = specialize(tally, self._blank(1).without_items(), self._sums, 1.0, 1.0)
        self._pink: np.ndarray | None = None
        self._started = False
        self.infos: Infos | None = None

    def collect(self, steps: int, params: CollectorParams, env_steps: int) -> Rollout:
        """`steps` steps of every env, in a run that has taken `env_steps` so far."""
        envs = self.envs
        if not self._started:
            indices = range(self.first_env, self.first_env + envs.size)
            envs.reset(episode_seeds(self.seed, Episodes.TRAINING, indices, env_steps))
            self._history.advance(envs.everyone)
            self._sums[:] = 0
            self._started, self._pink = True, None
        rng = generator(self.seed, Draws.ACTIONS, self.first_env, env_steps)
        self.actor.start_rollout(rng, env_steps)
        rollout = self._blank(steps)
        noise = self._noise(rng, steps, params.is_pink_at(env_steps))
        if self._device_play is not None and self._device_play.can_play():
            parts = self._device_play.play(rollout, noise)
        else:
            rollout.inputs.put(0, self.inputs)
            parts = {"final_inputs": rollout.final_inputs.at(slice(self._play(rollout, noise)))}
        extremes = self._tally(
            rollout.without_items(), self._sums, params.gamma, params.reward_limit
        )
        envs.report.count_rewards(*extremes)
        return rollout._replace(**parts)

    def get_state(self) -> dict[str, Any]:
        if not self._started or (envs := self.envs.get_state()) is None:
            return {"envs": None}
        history, pink = [part.copy() for part in self.inputs], copy.copy(self._pink)
        return {"envs": envs, "sums": self._sums.copy(), "history": history, "pink": pink}

    def set_state(self, state: dict[str, Any]) -> bool:
        """Continue the episodes in flight where the envs can. False if new ones start."""
        self._started = state["envs"] is not None and self.envs.set_state(state["envs"])
        if self._started:
            self._sums[:], self._pink = state["sums"], copy.copy(state["pink"])
            self.inputs.put(slice(None), state["history"])
        return self._started

    def _noise(self, rng: np.random.Generator, steps: int, is_pink: bool) -> np.ndarray:
        decoder = self.envs.decoder
        noise = draw_noise(rng, decoder, steps, self.envs.size)
        if is_pink and decoder.num_continuous:
            if self._pink is None:
                self._pink = start_pink_noise(rng, self.envs.size, decoder.num_continuous)
            noise[..., len(decoder.choices) :] = pink_noise(rng, self._pink, steps)
        return noise

    def _blank(self, steps: int) -> Rollout:
        return Rollout.blank(
            self.inputs, self.envs.decoder.size, steps, self.envs.info_values.shape[1]
        )

    def _play_step_by_step(self, rollout: Rollout, noise: np.ndarray) -> int:
        envs, history, finals = self.envs, self._history, 0
        self.infos = [] if self._for_hindsight else None
        for t in range(len(noise)):
            envs.step(
                self.actor.act(
                    history.inputs, noise[t], rollout.raw_actions[t], rollout.log_probs[t]
                )
            )
            rollout.rewards[t] = envs.rewards
            rollout.terminated[t] = envs.terminated
            rollout.truncated[t] = envs.truncated
            rollout.is_transition[t] = envs.is_transition
            rollout.info_values[t] = envs.info_values
            if self.infos is not None:
                self.infos.append(envs.whole_infos())
            kept = envs.truncated | envs.terminated if self._for_hindsight else envs.truncated
            if len(ended := kept.nonzero()[0]):
                place = slice(finals, finals := finals + len(ended))
                rollout.final_inputs.put(place, history.ending_with(envs.final_inputs, ended))
            if history.keeps_anything:
                history.advance(starts=envs.terminated | envs.truncated | ~envs.is_transition)
            rollout.inputs.put(t + 1, history.inputs)
        return finals


def rollout_length(params: RolloutParams, env_steps: int, budget: int | None) -> int:
    """The steps of each env in the next rollout. The last one ends where the budget does."""
    if budget is None or env_steps >= budget:
        return params.rollout_steps
    return min(params.rollout_steps, math.ceil((budget - env_steps) / params.num_envs))


@kernel
def tally(
    rollout: Rollout, sums: np.ndarray, gamma: float, reward_limit: float
) -> tuple[float, float]:
    """Fill in the rollout's sums over each episode. Returns its lowest and highest reward."""
    (steps, envs), lowest, highest = rollout.rewards.shape, math.inf, -math.inf
    for t in range(steps):
        for env in range(envs):
            reward = rollout.rewards[t, env]
            discount = 1.0
            if rollout.is_transition[t, env]:
                lowest, highest, discount = min(lowest, reward), max(highest, reward), gamma
            clipped = min(max(reward, -reward_limit), reward_limit)
            rollout.returns[t, env] = sums[env, 0] = sums[env, 0] + reward
            rollout.discounted_returns[t, env] = sums[env, 1] = discount * sums[env, 1] + clipped
            rollout.lengths[t, env] = sums[env, 2] = sums[env, 2] + rollout.is_transition[t, env]
            if rollout.terminated[t, env] or rollout.truncated[t, env]:
                sums[env, 0] = sums[env, 1] = sums[env, 2] = 0
    return lowest, highest
