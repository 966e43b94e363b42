"""Playing the episodes of one agent, and measuring each."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollyard.config.goals import INFO, LENGTH, RETURN, Objective, label_of
from rollyard.core.errors import failures_as_bad_input
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.loading.references import find_callable
from rollyard.tasks.env.measures import (
    CUT,
    RESET,
    WHOLE_EPISODES,
    Measured,
    call_measure,
    missing_key,
    require_finite,
)
from rollyard.tasks.env.single.episodes import Decide, at_random, play
from rollyard.tasks.env.single.steps import LoggedEpisode, play_with_steps

_FIRST_STEPS = 3
# A report plots a few observed numbers, which say little of an env that has more than these.
_MOST_KEPT_FEATURES = 64


def measure(
    envs: EnvBatch,
    decide: Decide,
    seeds: Sequence[int],
    max_steps: int | None,
    objective: Objective,
    info_keys: Sequence[str] | None = (),
    on_episode: Callable[[LoggedEpisode], None] | None = None,
) -> Measured:
    """Play the episodes, and sum `info_keys` (all, if None) beside what the objective needs."""
    functions = {name: find_callable(name, "objective") for name in objective.functions}
    keys = None if functions or info_keys is None else [*objective.info_keys, *info_keys]
    if keys == [] and on_episode is None:
        returns, lengths, cut = play(envs, decide, seeds, max_steps)
        columns = {RETURN: returns, LENGTH: lengths, CUT: cut}
        return Measured(columns | objective.chances_from(columns), objective)
    rows = []
    is_plotted = on_episode is not None and envs.encoder.num_features <= _MOST_KEPT_FEATURES
    with_observations = bool(functions) or (is_plotted and not envs.encoder.sets)
    for episode in play_with_steps(envs, decide, seeds, max_steps, keys, with_observations):
        row = {RETURN: episode.total, LENGTH: episode.length, CUT: episode.is_cut}
        row |= dict.fromkeys((INFO + key for key in objective.info_keys), 0.0) | _sums(episode)
        row |= {
            label_of(name): call_measure(name, each, episode.steps)
            for name, each in functions.items()
        }
        row |= objective.chances_from(row)
        require_finite(row, objective, episode.seed)
        rows.append(row | episode.reset_info)
        if on_episode is not None:
            on_episode(episode)
    names = dict.fromkeys(name for row in rows for name in row)
    return Measured({name: _column(name, rows) for name in names}, objective)


def _column(name: str, rows: list[dict[str, Any]]) -> np.ndarray:
    if not name.startswith(RESET):
        return np.array([row.get(name, 0) for row in rows])
    return np.fromiter((row.get(name) for row in rows), object, len(rows))


def check_objective(envs: EnvBatch, objective: Objective, max_steps: int | None) -> None:
    """Try it on random actions. A key that `info` never has would make all policies tie."""
    wanted, seen = {INFO + key for key in objective.info_keys}, set[str]()

    def note(episode: LoggedEpisode) -> None:
        seen.update(_sums(episode))

    # A function may count on whole episodes, and a key may come only with the last step.
    limits = [max_steps] if objective.functions else [_FIRST_STEPS]
    for seed, limit in enumerate(limits + [max_steps] * WHOLE_EPISODES):
        with failures_as_bad_input():
            measure(envs, at_random(envs, seed), [seed], limit, objective, None, note)
        if wanted <= seen:
            return
    raise missing_key(min(wanted - seen), seen)


def _sums(episode: LoggedEpisode) -> dict[str, float]:
    """The sum of each key of `info` that held only numbers. True counts as 1."""
    sums = {}
    for name, column in episode.steps.items():
        if name.startswith(INFO):
            values = [value for value in column if value is not None]
            if all(isinstance(value, numbers.Real) for value in values):
                sums[name] = float(sum(values))
    return sums
