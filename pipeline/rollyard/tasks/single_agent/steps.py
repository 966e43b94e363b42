"""Playing episodes and keeping what happened in each step."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollyard.config.goals import INFO
from rollyard.data import columns
from rollyard.environment.batch.base import EnvBatch
from rollyard.tasks.single_agent.episodes import Decide, play


class Episode(NamedTuple):
    """Each column of `steps` has an entry for each step. A key that `info` lacked there is None."""

    seed: int
    total: float
    length: int
    is_cut: bool
    steps: dict[str, Any]


def play_with_steps(
    envs: EnvBatch,
    decide: Decide,
    seeds: Sequence[int],
    max_steps: int | None,
    info_keys: Sequence[str] | None,
    with_observations: bool = False,
) -> Iterator[Episode]:
    """The episodes of `play`, one wave in memory at a time. No `info_keys` means all of them."""
    for first in range(0, len(seeds), envs.size):
        wave = seeds[first : first + envs.size]
        log = _Log(envs, decide, info_keys, with_observations)
        played = play(envs, log.decide, wave, max_steps, after_step=log.after_step)
        for seed, total, length, is_cut, steps in zip(
            wave, *played, log.by_env(played.lengths), strict=True
        ):
            yield Episode(seed, float(total), int(length), bool(is_cut), steps)


class _Log:
    def __init__(
        self,
        envs: EnvBatch,
        decide: Decide,
        info_keys: Sequence[str] | None,
        with_observations: bool,
    ) -> None:
        self._envs, self._decide, self._info_keys = envs, decide, info_keys
        self._with_observations = with_observations and envs.encoder.num_features > 0
        # An entry for each step, and in it a row for each env.
        self._features: list[np.ndarray] = []
        self._actions: list[np.ndarray] = []
        self._rewards: list[np.ndarray] = []
        self._terminated: list[np.ndarray] = []
        self._infos: list[list[dict[str, Any]]] = []

    def decide(self, is_first_step: bool, running: np.ndarray) -> np.ndarray:
        if self._with_observations:
            self._features.append(self._envs.inputs.features.copy())
        self._actions.append(self._decide(is_first_step, running))
        return self._actions[-1]

    def after_step(self, running: np.ndarray) -> None:
        self._rewards.append(self._envs.rewards.copy())
        self._terminated.append(self._envs.terminated.copy())
        if self._info_keys is None or self._info_keys:
            self._infos.append(self._envs.step_infos(self._info_keys))

    def by_env(self, lengths: np.ndarray) -> Iterator[dict[str, Any]]:
        encoder, decoder = self._envs.encoder, self._envs.decoder
        # All [steps, envs, ...].
        features, actions = np.array(self._features), np.array(self._actions)
        rewards, terminated = np.array(self._rewards), np.array(self._terminated)
        for env, length in enumerate(lengths.tolist()):
            steps: dict[str, Any] = {"step": np.arange(length)}
            if self._with_observations:
                observed = columns.from_features(encoder, features[:length, env])
                steps |= columns.named(columns.observation_columns(encoder), observed)
            steps |= columns.named(columns.action_columns(decoder), actions[:length, env])
            steps["reward"], steps["terminated"] = rewards[:length, env], terminated[:length, env]
            steps["truncated"] = (steps["step"] == length - 1) & ~steps["terminated"]
            infos = [each[env] for each in self._infos[:length]]
            for key in dict.fromkeys(key for info in infos for key in info):
                steps[INFO + key] = [info.get(key) for info in infos]
            yield steps
