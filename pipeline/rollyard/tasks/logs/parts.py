"""The episodes that train a policy, those that choose it, and those that its score comes from.

An episode's key alone decides which it is. So no seed, no order of the rows and no later round of
logs can move a held-out episode into training, unless `evaluation.dataset` names others instead.
"""

import functools
from typing import NamedTuple

import numpy as np

from rollyard.config.columns import Columns
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, errors_about
from rollyard.core.policy import Policy
from rollyard.data.columns import layout_of_env
from rollyard.data.reading import files_of
from rollyard.data.tables.logs import Logs, read_logs
from rollyard.environment.spaces.layout import Layout
from rollyard.policy.logs import LogsPolicy
from rollyard.policy.policy import SingleAgentPolicy

HELD_OUT_SHARE, SELECTION_SHARE = 0.25, 0.12
# A policy keeps this many fingerprints. A file that has more than a few of them is not new to it.
_FINGERPRINTS, _BY_CHANCE = 256, 0.02


class Parts(NamedTuple):
    whole: Logs
    training: Logs
    selection: Logs

    def seen(self, earlier: tuple[int, ...]) -> tuple[int, ...]:
        """Some fingerprints of both parts, after those from the policy's `earlier` runs."""
        own = np.unique(np.append(self.training.fingerprints, self.selection.fingerprints))
        return tuple(dict.fromkeys([*earlier, *own[:_FINGERPRINTS].tolist()]))


def layout_of(policy: Policy) -> Layout:
    if isinstance(policy, LogsPolicy):
        return policy.layout
    if type(policy) is not SingleAgentPolicy or policy._encoder.images or policy._encoder.sets:
        raise InputError(
            "Logs are for the policy of one agent, with no images, sets or options. This is not."
        )
    return layout_of_env(policy._encoder, policy._decoder)


def parts_of(experiment: Experiment, layout: Layout | None) -> Parts:
    whole = logs_in(experiment, "dataset", layout)
    is_selection = _ranks(whole) >= 1 - SELECTION_SHARE
    is_training = ~is_selection & ~(is_held_out(whole) & (experiment.evaluation.dataset is None))
    if not is_training.any():
        raise InputError(
            f"dataset: it has only {len(whole.keys)} episodes, and none is left to train on after "
            "some are held out. Log more, or check columns.episode."
        )
    return Parts(whole, whole.only(is_training), whole.only(is_selection))


def scored_part(
    experiment: Experiment, layout: Layout | None, seen: tuple[int, ...]
) -> tuple[Logs, bool]:
    """The episodes for a score, and whether a policy that has `seen` some is new to them."""
    is_own_file = experiment.evaluation.dataset is not None
    logs = logs_in(experiment, "evaluation.dataset" if is_own_file else "dataset", layout)
    if not is_own_file or _has_met(logs, seen):
        logs = logs.only(is_held_out(logs))
    return logs, not _has_met(logs, seen)


def is_held_out(logs: Logs) -> np.ndarray:
    return _ranks(logs) < HELD_OUT_SHARE


def logs_in(experiment: Experiment, key: str, layout: Layout | None) -> Logs:
    given = experiment.dataset if key == "dataset" else experiment.evaluation.dataset
    paths = (given,) if isinstance(given, str) else tuple(given or ())
    with errors_about(key):
        files = [(file, file.stat()) for path in paths for file in files_of(path)[0]]
        versions = tuple((file, status.st_mtime_ns, status.st_size) for file, status in files)
        return _reader(paths, (experiment.columns or Columns()).model_dump_json(), versions)(layout)


class _Reader:
    """Reading takes longer than an estimate, and a run's trainer and task both need it."""

    def __init__(self, paths: tuple[str, ...], columns: Columns) -> None:
        self._paths, self._columns = paths, columns
        self._logs: Logs | None = None
        self._asked: Layout | None = None

    def __call__(self, layout: Layout | None) -> Logs:
        if self._logs is None or layout not in (self._asked, self._logs.layout):
            self._logs, self._asked = read_logs(self._paths, self._columns, layout), layout
        return self._logs


@functools.lru_cache(2)
def _reader(paths: tuple[str, ...], columns: str, versions: object) -> _Reader:
    return _Reader(paths, Columns.model_validate_json(columns))


def _ranks(logs: Logs) -> np.ndarray:
    return np.asarray(logs.keys / 2.0**64)


def _has_met(logs: Logs, seen: tuple[int, ...]) -> bool:
    matches = np.isin(np.array(seen, np.uint64), logs.fingerprints).sum()
    return bool(matches > _BY_CHANCE * min(len(seen), _FINGERPRINTS))
