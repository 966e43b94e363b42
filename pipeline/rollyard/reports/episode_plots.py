"""Example episodes as small line charts, in the coordinates that the report's SVG draws."""

import math
from typing import Any, NamedTuple

from rollyard.reports.wording import number

WIDTH, HEIGHT = 1000, 100


class Chart(NamedTuple):
    name: str
    low: str
    high: str
    lines: dict[str, str]  # by player, the points of a polyline


class Plotted(NamedTuple):
    label: str
    seed: int
    steps: int
    returns: dict[str, str]  # by player
    charts: list[Chart]


def plotted(examples: list[dict[str, Any]]) -> list[Plotted]:
    """A quantity has one scale in all the examples, so that they can be compared by eye."""
    values: dict[str, list[float]] = {}
    for steps in (steps for example in examples for steps in example["steps"].values()):
        for name, column in steps.items():
            values.setdefault(name, []).extend(filter(math.isfinite, column))
    scales = {name: (min(v), max(v)) for name, v in values.items() if v and name != "step"}
    plots = []
    for example in examples:
        players = example["steps"]
        length = 1 + max(steps["step"][-1] for steps in players.values())
        charts = []
        for name, (low, high) in scales.items():
            lines = {
                player: _points(steps["step"], steps[name], length, low, high)
                for player, steps in reversed(players.items())  # the policy is drawn on top
                if name in steps
            }
            charts.append(Chart(name, number(low), number(high), lines))
        returns = {player: number(steps["return so far"][-1]) for player, steps in players.items()}
        plots.append(Plotted(example["label"], example["seed"], length, returns, charts))
    return plots


def _points(steps: list[int], values: list[float], length: int, low: float, high: float) -> str:
    """Each value holds until the next step, as an action does."""
    points = []
    for start, end, value in zip(steps, [*steps[1:], steps[-1] + 1], values, strict=True):
        if math.isfinite(value):
            y = HEIGHT * (high - value) / (high - low) if high > low else HEIGHT / 2
            points += [f"{WIDTH * x / length:.0f},{y:.0f}" for x in (start, end)]
    return " ".join(points)
