"""Playing episodes and keeping what happened in each step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollyard.config.goals import INFO
from rollyard.data import columns
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.spaces.masks import observes_mask
from rollyard.tasks.env.measures import RESET, Played
from rollyard.tasks.env.single.episodes import Decide, play


class LoggedEpisode(NamedTuple):
    """Each column of `steps` has an entry for each step. A key that `info` lacked there is None."""

    seed: int
    total: float
    length: int
    is_cut: bool
    steps: dict[str, Any]
    reset_info: dict[str, Any]  # the single numbers and texts that `reset` gave, as reset.KEY


def play_with_steps(
    envs: EnvBatch,
    decide: Decide,
    seeds: Sequence[int],
    max_steps: int | None,
    info_keys: Sequence[str] | None,
    with_observations: bool = False,
) -> Iterator[LoggedEpisode]:
    """The episodes of `play`, one wave in memory at a time. No `info_keys` means all of them."""
    for first in range(0, len(seeds), envs.size):
        wave = seeds[first : first + envs.size]
        log = StepLog(envs, decide, info_keys, with_observations)
        played, table = log.play(wave, max_steps)
        ends = played.lengths.cumsum().tolist()
        for env, (seed, total, length, is_cut) in enumerate(zip(wave, *played, strict=True)):
            steps = {name: column[ends[env] - length : ends[env]] for name, column in table.items()}
            steps |= log.info_columns(env, length)
            told = log.reset_infos[env].items()
            at_reset = {RESET + key: value for key, value in told if not isinstance(value, list)}
            yield LoggedEpisode(seed, float(total), int(length), bool(is_cut), steps, at_reset)


@dataclass
class StepLog:
    """Plays one wave of episodes, and keeps their steps."""

    envs: EnvBatch
    decide: Decide
    info_keys: Sequence[str] | None = ()
    with_observations: bool = False
    with_next_observations: bool = False
    with_masks: bool = False
    probability_of: Callable[[np.ndarray], np.ndarray] | None = None  # the latest actions
    reset_infos: list[dict[str, Any]] = field(default_factory=list)  # of each env
    _infos: list[list[dict[str, Any]]] = field(default_factory=list)  # [steps, envs]

    def play(self, seeds: Sequence[int], max_steps: int | None) -> tuple[Played, dict[str, Any]]:
        """Also returns columns with a row for each step, one episode after another."""
        envs, encoder, kept = self.envs, self.envs.encoder, defaultdict(list)

        def decide(is_first_step: bool, running: np.ndarray) -> np.ndarray:
            if is_first_step:
                self.reset_infos = envs.reset_infos()
            values = self.decide(is_first_step, running)
            kept["env"].append(np.flatnonzero(running))
            kept["action"].append(values[running])
            if self.with_observations and encoder.num_features:
                kept["obs"].append(envs.inputs.features[running])
            if self.with_observations and encoder.sets:
                kept["items"].append(envs.inputs.items[running])
            if self.probability_of is not None:
                kept["probability"].append(self.probability_of(values)[running])
            if self.with_masks and (envs.decoder.pick or not observes_mask(encoder.space)):
                kept["mask"].append(envs.inputs.masks[running])
            return values

        def after_step(running: np.ndarray) -> None:
            kept["reward"].append(envs.rewards[running])
            kept["terminated"].append(envs.terminated[running])
            if self.with_next_observations:
                ended = (envs.terminated | envs.truncated)[:, None]
                reached = np.where(ended, envs.final_inputs.features, envs.inputs.features)
                kept["next_obs"].append(reached[running])
                if encoder.sets:
                    reached = np.where(ended, envs.final_inputs.items, envs.inputs.items)
                    kept["next_items"].append(reached[running])
            if self.info_keys is None or self.info_keys:
                self._infos.append(envs.step_infos(self.info_keys))

        played = play(envs, decide, seeds, max_steps, after_step=after_step)
        order = np.argsort(np.concatenate(kept["env"]), kind="stable")
        rows = {name: np.concatenate(arrays)[order] for name, arrays in kept.items()}
        steps = np.concatenate([np.arange(length) for length in played.lengths])
        table = {"step": steps} | columns.observed(encoder, rows.get("obs"), "obs")
        table |= columns.observed_sets(encoder, rows.get("items"), "obs")
        table |= columns.named(columns.action_columns(envs.decoder), rows["action"])
        if "probability" in rows:
            table["probability"] = rows["probability"]
        for option, flags in enumerate(rows["mask"].T if "mask" in rows else ()):
            table[f"{columns.MASK[0]}_{option}"] = flags
        table["reward"], table["terminated"] = rows["reward"], rows["terminated"]
        table["truncated"] = (steps == played.lengths[rows["env"]] - 1) & ~rows["terminated"]
        table |= columns.observed(encoder, rows.get("next_obs"), "next_obs")
        return played, table | columns.observed_sets(encoder, rows.get("next_items"), "next_obs")

    def info_columns(self, env: int, length: int) -> dict[str, list[Any]]:
        infos = [each[env] for each in self._infos[:length]]
        keys = dict.fromkeys(key for info in infos for key in info)
        return {INFO + key: [info.get(key) for info in infos] for key in keys}
