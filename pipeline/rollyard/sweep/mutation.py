"""The new settings of a population's trial that has just copied a better one."""

from itertools import pairwise

import numpy as np

from rollyard.environment.seeds import Episodes, seed_global_generators
from rollyard.experiment.space import Dimension, Point
from rollyard.tracking.journal import Event

# A mutation draws a new value, or moves by this share of the range.
_REDRAW_CHANCE, _MOVE = 0.25, 0.1
_MOST_OBSERVATIONS = 1000


def mutated(point: Point, axes: dict[str, Dimension], rng: np.random.Generator) -> Point:
    """PBT (Jaderberg et al., 2017). A factor, as there, would throw a discount out of its range."""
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
    seed_global_generators(int(rng.integers(2**31)), Episodes.SELECTION)  # it draws from them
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
    if rng.random() < _REDRAW_CHANCE:
        return rng.random()
    move = max(_MOVE, 1 / (dimension.size or np.inf)) * rng.choice([-1, 1])
    if not 0 <= coordinate + move <= 1:
        move = -move
    return float(np.clip(coordinate + move, 0, 1))
