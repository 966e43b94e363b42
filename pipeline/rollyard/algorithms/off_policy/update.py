"""Learning from a replay buffer: store a rollout, and take the gradient steps that it earns."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rollyard.algorithms.off_policy.compiled.action_values import QLearning
from rollyard.algorithms.off_policy.compiled.engine import CompiledEngine
from rollyard.algorithms.off_policy.compiled.repeated import RepeatedQLearning
from rollyard.algorithms.off_policy.losses import Agent
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.replay import ReplayBuffer, Returns
from rollyard.algorithms.off_policy.torch_engine import Engine, Optimizers, TorchEngine
from rollyard.algorithms.off_policy.variant import ACTION_VALUES, DETERMINISTIC
from rollyard.core.errors import RunError
from rollyard.nn.devices import ONE_LEARNER, facts_of
from rollyard.nn.normalizers import InputStatistics
from rollyard.nn.placement import choose_engine
from rollyard.sampling.bonuses import bonus_named
from rollyard.sampling.rollout import Infos, Rollout
from rollyard.seeds import Draws, generator

if TYPE_CHECKING:
    from rollyard.algorithms.off_policy.hindsight import Hindsight

# After `init_from`, the actor waits for this many updates of the critics, which start afresh.
CRITICS_HEAD_START = 1000
# Of rollouts that are shorter than this, only some update the normaliser, to save time. They are
# picked at random, since a fixed period could fall on the same part of every episode.
NORMALIZER_STEPS = 500
# Importance sampling corrects for the priorities with this power at first, and wholly at the end.
_FIRST_CORRECTION = 0.4
_STATE_FILE, _BUFFER_DIR = "updater.pkl", "replay"


@dataclass
class ReturnSizes:
    """Of the discounted returns at all the stored steps."""

    sum_of_squares: float = 0.0
    largest: float = 0.0

    def add(self, returns: np.ndarray) -> None:
        self.sum_of_squares += float(returns @ returns)
        self.largest = max(self.largest, float(np.abs(returns).max()))

    def scale(self, steps: int, value_limit: float) -> float:
        """What rewards are divided by: the root mean square of the returns, as in PPO.

        It is raised where a rare reward would otherwise be worth more than `value_limit`.
        """
        if not self.largest:
            return 1.0
        return max(math.sqrt(self.sum_of_squares / steps), self.largest / value_limit)


def require_finite(diagnostics: Iterable[float], env_steps: int) -> None:
    if not all(map(math.isfinite, diagnostics)):
        raise RunError(
            f"Training diverged after {env_steps:,} steps: the loss is not finite. Lower "
            "params.lr, and keep normalisation and params.max_grad_norm on."
        )


class Updater:
    """`params` are `ReplayParams`, and `new_network` gives the same network at each call."""

    def __init__(
        self,
        new_network: Callable[[], ReplayNetwork],
        params: Any,
        seed: int,
        hindsight: Hindsight | None = None,
    ) -> None:
        self.network = network = new_network()
        self.params, self._hindsight = params, hindsight
        log_alpha = network.weights.new_full((1,), math.log(network.variant.initial_alpha))
        self.agent = Agent(network, new_network(), log_alpha)
        self.optimizers = Optimizers.fresh(self.agent)
        frame, decoder = network.encoder.blank(1, network.decoder.num_options), network.decoder
        self.buffer = ReplayBuffer(
            params.buffer_size, params.num_envs, frame, decoder.size, network.settings.frames
        )
        self._batch = self.buffer.blank(params.minibatch_size)
        self.engine_name = choose_engine(params.engine, network)
        self.engine: Engine = (
            CompiledEngine(self.agent, self.optimizers, self._batch)
            if self.engine_name == "compiled"
            else TorchEngine(self.agent, self.optimizers)
        )
        width = network.noise_width or params.minibatch_size * decoder.num_continuous
        self._noise = np.zeros((2, width), np.float32)
        self._repeated = None
        model = self.engine.model if isinstance(self.engine, CompiledEngine) else None
        is_plain = not (params.prioritized or network.variant.noisy or hindsight)
        if isinstance(model, QLearning) and is_plain:
            adam, rings = self.optimizers.values, self.buffer.rings
            self._repeated = RepeatedQLearning(model, adam, rings, self._batch)
        self._rng = generator(seed, Draws.MINIBATCHES)
        self._input_statistics = InputStatistics(network)
        self._bonus = bonus_named(params.exploration, network, seed)
        self._counts = {"stored": 0, "updates": 0, "target_period": 0, "actor_waits": 0}
        self._return_sizes = ReturnSizes()
        self._diagnostics: list[float] = []

    @property
    def reward_scale(self) -> float:
        if not self.params.normalize_rewards:
            return 1.0
        return self._return_sizes.scale(self._counts["stored"], self.network.variant.value_limit)

    def facts(self) -> dict[str, str]:
        return {"engine": self.engine_name} | facts_of(self.network.weights.device)

    def store(self, rollout: Rollout, first_env: int = 0, infos: Infos | None = None) -> None:
        params, counts, real = self.params, self._counts, rollout.real
        returns = rollout.discounted_returns[real]
        if not len(returns):  # a vector env spent the whole rollout on resets
            return
        counts["stored"] += len(returns)
        self._return_sizes.add(returns)
        is_due = self._rng.random() < len(returns) / NORMALIZER_STEPS
        if params.normalize_observations and (is_due or not counts["updates"]):
            rows = rollout.inputs.map(lambda part: part[:-1].reshape(real.size, part.shape[2]))
            self._input_statistics.add(rows, real.ravel(), ONE_LEARNER)
            self.agent.target.copy_constants(self.network)
        bonuses = np.zeros(real.shape)
        if self._bonus is not None:
            bonuses = self._bonus.rewards(rollout, params.gamma)
        stored = self.buffer.add(rollout, bonuses, first_env, params.clip_rewards or math.inf)
        if self._hindsight is not None:
            self._hindsight.keep_infos(stored, infos)

    def update(self, before: int, after: int, lr: float, progress: float) -> None:
        """Learn as much as is due for going from env step `before` to `after`."""
        params, counts = self.params, self._counts
        count = int(after * params.updates_per_step) - int(before * params.updates_per_step)
        if not count or counts["stored"] < params.learning_starts or self.buffer.is_empty:
            return
        weight = 1 / self.reward_scale
        of_bonus = 0.0 if self._bonus is None else params.exploration_coef
        returns = Returns(params.n_step, params.gamma, weight, of_bonus)
        limit = params.max_grad_norm or math.inf
        times = [before + (after - before) * done // count for done in range(1, count + 1)]
        if self._repeated is None:
            for env_steps in times:
                self._draw(returns, progress)
                self._step(lr, limit, env_steps)
        else:
            copies = [self._starts_target_period(env_steps) for env_steps in times]
            self._repeated.learn(copies, self._rng, returns, lr, limit)
            counts["updates"] += count
        self._diagnostics = self.engine.diagnostics()
        require_finite(self._diagnostics, after)

    def _draw(self, returns: Returns, progress: float) -> None:
        """Fill the minibatch, and the noise for learning from it."""
        buffer, batch, rng = self.buffer, self._batch, self._rng
        relabelled = self._hindsight.share_of(len(batch.rows)) if self._hindsight else 0
        buffer.draw(rng.random(len(batch.rows)), returns, batch, relabelled)
        if self._hindsight is not None:
            self._hindsight.relabel(batch, buffer, returns, rng)
        if self.params.prioritized:
            buffer.weigh(batch, _FIRST_CORRECTION + (1 - _FIRST_CORRECTION) * progress)
        if self._noise.size:
            rng.standard_normal(dtype=np.float32, out=self._noise)

    def _step(self, lr: float, limit: float, env_steps: int) -> None:
        """Learn from the minibatch, and let the target network follow."""
        params, counts, (network, target, _) = self.params, self._counts, self.agent
        self.engine.improve_values(self._batch, self._noise, lr, limit)
        if params.prioritized:
            self.buffer.prioritize(self._batch.rows, self.engine.errors())
        counts["updates"] += 1
        if network.variant.kind == ACTION_VALUES:
            if self._starts_target_period(env_steps):
                target.weights.copy_(network.weights)
        elif counts["updates"] % network.variant.policy_delay == 0:
            if counts["updates"] > counts["actor_waits"]:
                self.engine.improve_policy(self._batch, self._noise, lr, limit)
            target.weights.lerp_(network.weights, params.tau)

    def _starts_target_period(self, env_steps: int) -> bool:
        previous = self._counts["target_period"]
        self._counts["target_period"] = env_steps // self.params.target_update_steps
        return self._counts["target_period"] != previous

    def metrics(self) -> dict[str, float]:
        """Those of the latest minibatch, where this updater has learned from one."""
        kind, metrics = self.network.variant.kind, {"value/reward_scale": self.reward_scale}
        if self._bonus is not None:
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
        self._counts["actor_waits"] = CRITICS_HEAD_START

    def save(self, folder: Path) -> None:
        network, target, log_alpha = self.agent
        state = {
            "networks": [network.arrays(), target.arrays()],
            "log_alpha": float(log_alpha),
            "optimizers": [adam.get_state() for adam in self.optimizers],
            "input_moments": self._input_statistics.get_state(),
            "returns": astuple(self._return_sizes),
            "bonus": self._bonus and self._bonus.get_state(),
            "infos": self._hindsight and self._hindsight.infos,
            "counts": self._counts,
            "diagnostics": self._diagnostics,
            "rng": self._rng.bit_generator.state,
        }
        (folder / _STATE_FILE).write_bytes(pickle.dumps(state))
        self.buffer.save(folder / _BUFFER_DIR)

    def load(self, folder: Path) -> None:
        state = pickle.loads((folder / _STATE_FILE).read_bytes())
        for network, arrays in zip(self.agent[:2], state["networks"], strict=True):
            network.load_arrays(arrays)
        self.agent.log_alpha.fill_(state["log_alpha"])
        for adam, saved in zip(self.optimizers, state["optimizers"], strict=True):
            adam.set_state(saved)
        self._input_statistics.set_state(state["input_moments"])
        self._return_sizes = ReturnSizes(*state["returns"])
        if self._bonus is not None:
            self._bonus.set_state(state["bonus"])
        if self._hindsight is not None:
            self._hindsight.infos = state.get("infos") or {}
        self._counts, self._diagnostics = state["counts"], state["diagnostics"]
        if self._diagnostics:  # TD3's next minibatch may leave the policy's as they are
            self.engine.set_diagnostics(self._diagnostics)
        self._rng.bit_generator.state = state["rng"]
        self.buffer.load(folder / _BUFFER_DIR)
