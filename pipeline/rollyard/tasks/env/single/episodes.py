"""Playing a given list of episodes with a policy, at random, or with the user's heuristic."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollyard.core.errors import InputError
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.batch.tracing import DEFAULT_MAX_STEPS
from rollyard.environment.spaces.picking import require_an_item
from rollyard.policy.options import OptionsPolicy
from rollyard.policy.player import Player, probability_of
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.rules import RuleCaller
from rollyard.seeds import Draws, generator
from rollyard.tasks.env.measures import Played

# Maps (whether this is the first step, which envs are still running) to the envs' actions.
Decide = Callable[[bool, np.ndarray], np.ndarray]


def acting(
    policy: SingleAgentPolicy, envs: EnvBatch, rng: np.random.Generator | None = None
) -> Decide:
    """Act greedily, or sample the actions if `rng` is given."""
    if isinstance(policy, OptionsPolicy):
        return _with_options(policy, envs, rng)
    return Acting(policy, envs, rng)


class Acting:
    """A network as a `Decide`."""

    def __init__(
        self, policy: SingleAgentPolicy, envs: EnvBatch, rng: np.random.Generator | None
    ) -> None:
        self._features, self._latest = envs.inputs.features, envs.inputs
        self._is_seen = envs.encoder.seen_by_policy(policy.critic_only)
        if not self._is_seen.all():
            self._latest = envs.inputs._replace(features=self._features.compress(self._is_seen, 1))
        self._player = Player(policy._network, policy._decoder, self._latest)
        self._decoder, self._rng = policy._decoder.fitting(envs.inputs.masks), rng
        self._is_sampled = rng is not None and policy._network.head != "values"

    def __call__(self, is_first_step: bool, running: np.ndarray) -> np.ndarray:
        if self._latest.features is not self._features:
            self._latest.features[:] = self._features[:, self._is_seen]
        return self._player.decide(is_first_step, self._rng)

    def probability_of(self, values: np.ndarray) -> np.ndarray:
        """Of the latest call's discrete actions."""
        chances = self._player.probabilities(self._is_sampled)
        return probability_of(self._decoder, chances, self._decoder.to_raw_actions(values))


def _with_options(policy: OptionsPolicy, envs: EnvBatch, rng: np.random.Generator | None) -> Decide:
    """Options read each env's own observation, so the policy plays as a rule does."""
    seeds = rng or np.random.default_rng(0)  # an option may sample though the chooser does not

    class Policy:
        def __init__(self) -> None:
            self._own = policy._copy(sampled=rng is not None)
            self._own.reset(int(seeds.integers(2**31)))

        def __call__(self, observation: Any, action_mask: np.ndarray, env: Any) -> Any:
            mask = action_mask if action_mask.size else None
            return self._own.act(observation, action_mask=mask, env=env)

    return Baseline(Policy, envs, "options")


def acting_as_deployed(policy: SingleAgentPolicy, envs: EnvBatch, seed: int) -> Decide:
    """Act in the policy's own default way. The seed makes sampled actions repeat."""
    return acting(policy, envs, generator(seed, Draws.SCORED_ACTIONS) if policy.sampled else None)


def at_random(envs: EnvBatch, seed: int) -> Decide:
    rng = np.random.default_rng(seed)
    return lambda is_first_step, running: envs.random_values(rng)


def play(
    envs: EnvBatch,
    decide: Decide,
    seeds: Sequence[int],
    max_steps: int | None = None,
    on_step: Callable[[], None] | None = None,
    after_step: Callable[[np.ndarray], None] | None = None,
) -> Played:
    """One episode per seed, in waves. Taking the first that finish would favour short ones."""
    max_steps = max_steps or envs.time_limit or DEFAULT_MAX_STEPS
    waves = []
    for first in range(0, len(seeds), envs.size):
        wave = seeds[first : first + envs.size]
        envs.reset(wave)
        running = np.arange(envs.size) < len(wave)
        returns, lengths = np.zeros(envs.size), np.zeros(envs.size, np.int64)
        for step in range(max_steps):
            if on_step is not None:
                on_step()
            envs.step(decide(step == 0, running), running)
            if after_step is not None:
                after_step(running)
            returns += envs.rewards * running
            lengths += running
            running &= ~(envs.terminated | envs.truncated)
            if not running.any():
                break
        waves.append([part[: len(wave)] for part in (returns, lengths, running)])
    return Played._make(np.concatenate(part) for part in zip(*waves, strict=True))


class Baseline:
    """A rule as a `Decide`."""

    def __init__(
        self, rule: str | Callable[..., Any], envs: EnvBatch, key: str = "evaluation.baseline"
    ) -> None:
        self._rule, self._envs = RuleCaller(rule, key, ("action_mask", "info", "env")), envs
        self._functions: list[Any] = []

    def __call__(self, is_first_step: bool, running: np.ndarray) -> np.ndarray:
        envs, rule = self._envs, self._rule
        # A vector env also steps the envs whose episodes are over, and they need legal actions.
        rows = np.zeros((envs.size, envs.decoder.num_outputs))
        values = envs.decoder.to_values(envs.decoder.best_decisions(rows, envs.inputs.masks))
        if is_first_step:
            self._functions = [rule.for_an_episode() for _ in rows]
        for env in running.nonzero()[0].tolist():
            observation, info, made = envs.raw(env)
            action = rule.ask(
                self._functions[env],
                observation=observation,
                action_mask=envs.inputs.masks[env].copy(),
                info=info,
                env=made.unwrapped,
            )
            try:
                values[env] = envs.decoder.values_of(action)
                require_an_item(envs.encoder, envs.decoder, envs.inputs.at(env), values[env])
            except ValueError as error:
                raise InputError(f"{rule.name} must return an action: {error}.") from None
        return values
