"""One number for each episode: its return, the sum of an `info` key, or a function of its steps."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.config.goals import INFO, LENGTH, RETURN, Objective, label_of
from rollyard.core.errors import InputError, RunError, did_you_mean, user_traceback
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.loading.references import find_callable
from rollyard.tasks.single_agent.episodes import Decide, at_random, play
from rollyard.tasks.single_agent.steps import Episode, play_with_steps

CUT = "cut"
_FIRST_STEPS, WHOLE_EPISODES = 3, 3


@dataclass(frozen=True)
class Measured:
    """Each of `columns` has an entry for each episode."""

    columns: dict[str, np.ndarray]
    objective: Objective

    @property
    def returns(self) -> np.ndarray:
        return self.columns[RETURN]

    @property
    def lengths(self) -> np.ndarray:
        return self.columns[LENGTH]

    @property
    def values(self) -> np.ndarray:
        """The objective, with the sign that makes higher better."""
        return self.objective.sign * self.columns[label_of(self.objective.measure)]

    @property
    def means(self) -> dict[str, float]:
        labels = map(label_of, self.objective.measures)
        return {label: float(self.columns[label].mean()) for label in labels}

    @property
    def violation(self) -> float:
        return self.objective.violation(self.means)


def measure(
    envs: EnvBatch,
    decide: Decide,
    seeds: Sequence[int],
    max_steps: int | None,
    objective: Objective,
    info_keys: Sequence[str] | None = (),
    on_episode: Callable[[Episode], None] | None = None,
) -> Measured:
    """Play the episodes, and sum `info_keys` (all, if None) beside what the objective needs."""
    functions = {name: find_callable(name, "objective") for name in objective.functions}
    keys = None if functions or info_keys is None else [*objective.info_keys, *info_keys]
    if keys == [] and on_episode is None:
        returns, lengths, cut = play(envs, decide, seeds, max_steps)
        return Measured({RETURN: returns, LENGTH: lengths, CUT: cut}, objective)
    rows = []
    for episode in play_with_steps(envs, decide, seeds, max_steps, keys, bool(functions)):
        row = {RETURN: episode.total, LENGTH: episode.length, CUT: episode.is_cut}
        row |= dict.fromkeys((INFO + key for key in objective.info_keys), 0.0) | _sums(episode)
        row |= {
            label_of(name): call_measure(name, each, episode.steps)
            for name, each in functions.items()
        }
        require_finite(row, objective, episode.seed)
        rows.append(row)
        if on_episode is not None:
            on_episode(episode)
    names = dict.fromkeys(name for row in rows for name in row)
    return Measured({name: np.array([r.get(name, 0) for r in rows]) for name in names}, objective)


def check_objective(envs: EnvBatch, objective: Objective, max_steps: int | None) -> None:
    """Try it on random actions. A key that `info` never has would make all policies tie."""
    wanted, seen = {INFO + key for key in objective.info_keys}, set[str]()

    def note(episode: Episode) -> None:
        seen.update(_sums(episode))

    # A function may count on whole episodes, and a key may come only with the last step.
    limits = [max_steps] if objective.functions else [_FIRST_STEPS]
    for seed, limit in enumerate(limits + [max_steps] * WHOLE_EPISODES):
        try:
            measure(envs, at_random(envs, seed), [seed], limit, objective, None, note)
        except RunError as error:
            raise InputError(str(error)) from None
        if wanted <= seen:
            return
    raise missing_key(min(wanted - seen), seen)


def missing_key(missing: str, seen: Collection[str]) -> InputError:
    return InputError(
        f"objective: in {WHOLE_EPISODES} episodes of random actions, no step had a number under "
        f"{missing}.{did_you_mean(missing, seen)} The env reported "
        f"{', '.join(sorted(seen)) or 'no numbers':.300}. If it has that key only now and then, "
        "let it report 0 in the other steps."
    )


def require_finite(row: Mapping[str, Any], objective: Objective, seed: int) -> None:
    for label in map(label_of, objective.measures):
        if not math.isfinite(row[label]):
            raise RunError(
                f"objective: {label} is {row[label]} in the episode with seed {seed}. "
                "Policies can be ranked only by finite numbers."
            )


def _sums(episode: Episode) -> dict[str, float]:
    """The sum of each key of `info` that held only numbers. True counts as 1."""
    sums = {}
    for name, column in episode.steps.items():
        if name.startswith(INFO):
            values = [value for value in column if value is not None]
            if all(isinstance(value, numbers.Real) for value in values):
                sums[name] = float(sum(values))
    return sums


def call_measure(reference: str, function: Callable[..., Any], steps: Any) -> float:
    """`steps` are the columns of one episode."""
    import pandas as pd  # slow to import, and most objectives do without it

    try:
        value = function(pd.DataFrame(steps))
    except Exception as error:
        raise RunError(f"objective: {reference} failed:\n{user_traceback(error)}") from error
    if not isinstance(value, numbers.Real | np.bool_):
        raise RunError(f"objective: {reference} must return one number, not {value!r:.80}.")
    return float(value)
