"""Population-based training in synchronous rounds: who copies whom, and with which new settings.

Tune's PBT cannot be restored, waits for ever for a dead trial, and needs storage that every node
shares. Here each round's decision is a line of the journal, and a copy is one checkpoint file.
"""

import math
from itertools import pairwise

import numpy as np

from rollyard.config.changes import can_change_in_training
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.config.space import Dimension, Point
from rollyard.core.records import Standing
from rollyard.search.stopping import Deadline
from rollyard.seeds import Draws, Episodes, generator, seed_global_generators
from rollyard.storage.journal import Event
from rollyard.storage.run_folder import RunFolder

# After a round, each trial in this bottom fraction copies one in the same top fraction.
_SHARE = 0.25
# A mutation resamples the value with this probability, or moves it by this fraction of its range.
_REDRAW_PROBABILITY, _MOVE = 0.25, 0.1
_MOST_OBSERVATIONS = 1000


class Population:
    def __init__(self, sweep: RunFolder, experiment: Experiment, deadline: Deadline) -> None:
        search, space = search_of(experiment)
        self.deadline = deadline
        self._sweep, self._method, self._seed = sweep, search.method, experiment.seed
        self._axes = {
            axis: dimension
            for axis, dimension in space.axes.items()
            if can_change_in_training(experiment, dimension.key)
        }
        self._rounds = [event for event in sweep.events() if event["kind"] == "round"]
        if self._rounds:
            self._copy_checkpoints()

    @property
    def decided_step(self) -> int:
        """The step at which the last round ended."""
        return int(self._rounds[-1]["step"]) if self._rounds else 0

    def new_point(self, name: str) -> Point | None:
        """The point that the trial was last given, if it has ever copied another."""
        copies = (event["copies"].get(name) for event in reversed(self._rounds))
        return next((copy["point"] for copy in copies if copy), None)

    def end_round(self, standings: dict[str, Standing], points: dict[str, Point]) -> None:
        """Decide who copies whom. Both arguments have an entry for each trial that is alive."""
        step = max(standing.step for standing in standings.values())
        scores = {name: standing.latest_return for name, standing in standings.items()}
        event: Event = {"kind": "round", "step": step, "scores": scores, "points": points}
        copies = event["copies"] = {}
        self._rounds.append(event)
        ranked = sorted(scores, key=lambda name: (-scores[name], name))
        count = min(math.ceil(_SHARE * len(ranked)), len(ranked) // 2)
        rng = generator(self._seed, Draws.SEARCH, 1, step)
        for name in ranked[len(ranked) - count :]:
            donor = ranked[rng.integers(count)]
            if self._method == "pb2":
                point = chosen_by_bandit(donor, self._axes, self._rounds, rng)
            else:
                point = mutated(points[donor], self._axes, rng)
            number = self._sweep.trial(name).checkpoints.next_number
            copies[name] = {"from": donor, "point": point, "checkpoint": number}
        self._sweep.append(event)
        self._copy_checkpoints()

    def _copy_checkpoints(self) -> None:
        """Make the last round's copies that are not there yet. No donor trains on until then."""
        for name, copy in self._rounds[-1]["copies"].items():
            own, donor = (self._sweep.trial(each).checkpoints for each in (name, copy["from"]))
            is_due = own.files and own.next_number <= copy["checkpoint"]
            if is_due and (file := donor.newest()[0]) is not None:
                own.add_copy_of(file)


def mutated(point: Point, axes: dict[str, Dimension], rng: np.random.Generator) -> Point:
    """PBT (Jaderberg et al., 2017), but additive: scaling could push gamma out of its range."""
    return point | {axis: _moved(point[axis], each, rng) for axis, each in axes.items()}


def chosen_by_bandit(
    donor: str, axes: dict[str, Dimension], rounds: list[Event], rng: np.random.Generator
) -> Point:
    """PB2 (Parker-Holder et al., 2020): where Tune's model expects the most gain in a round.

    `rounds` ends with the one being decided, which holds the copies made so far.
    """
    from ray.tune.schedulers.pb2 import _select_config  # imports scikit-learn

    now, rows, gains = rounds[-1], [], []
    for before, after in pairwise(rounds):
        for name in after["scores"].keys() & before["scores"].keys():
            start = before["scores"][before["copies"].get(name, {}).get("from", name)]
            rows.append([after["step"], start, *(after["points"][name][axis] for axis in axes)])
            gains.append(after["scores"][name] - start)
    if not rows:
        return mutated(now["points"][donor], axes, rng)
    order = sorted(range(len(rows)), key=rows.__getitem__)[-_MOST_OBSERVATIONS:]
    taken = [[copy["point"][axis] for axis in axes] for copy in now["copies"].values()]
    seed_global_generators(int(rng.integers(2**31)), Episodes.SELECTION)  # PB2 samples from them
    chosen = _select_config(
        np.array(rows)[order],
        np.array(gains)[order],
        np.array(taken) if taken else None,
        np.array([now["step"], now["scores"][donor]]),
        dict.fromkeys(axes, (0.0, 1.0)),
        num_f=2,
    )
    return dict(now["points"][donor]) | dict(zip(axes, chosen.tolist(), strict=True))


def _moved(coordinate: float, dimension: Dimension, rng: np.random.Generator) -> float:
    if rng.random() < _REDRAW_PROBABILITY:
        return rng.random()
    move = max(_MOVE, 1 / (dimension.size or np.inf)) * rng.choice([-1, 1])
    if not 0 <= coordinate + move <= 1:
        move = -move
    return float(np.clip(coordinate + move, 0, 1))
