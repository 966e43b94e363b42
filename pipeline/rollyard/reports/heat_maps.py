"""The scenarios of `evaluation.grid` as tables of coloured cells, which the report draws."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from rollyard.core.scores import ObjectiveScore, Score, judged_by
from rollyard.reports.wording import number, range_text

_FAINTEST, _STRONGEST = 0.08, 0.6


class Figure(NamedTuple):
    value: float
    aside: str
    tone: str  # good, bad, unclear or plain
    size: float  # the colour is as strong as this is large, beside that of the other cells


class Patch(NamedTuple):
    text: str
    aside: str
    tone: str
    opacity: float


class HeatMap(NamedTuple):
    title: str
    columns: list[str]
    rows: dict[str, list[Patch | None]]  # None where a scenario failed


def heat_maps(score: Score) -> list[HeatMap]:
    """One of the lead over the baseline, or else of the score, and one of each bounded measure."""
    if not (cells := score.cells):
        return []
    whole, means = judged_by(score), [judged_by(each).mean for each in cells.values()]
    worst = max(means) if whole.is_minimized else min(means)
    if whole.baseline_mean is None:
        maps = [_heat_map(score, whole.name, lambda judged: _mean(judged, worst))]
    else:
        maps = [_heat_map(score, f"The lead over the baseline in {whole.name}", _lead)]
    for name, bound in whole.bounds.items():
        maps.append(_heat_map(score, f"{name}, which must be {bound}", _of_bound(name, bound)))
    return maps


def _mean(judged: ObjectiveScore, worst: float) -> Figure:
    return Figure(judged.mean, range_text(judged.ci95), "plain", abs(judged.mean - worst))


def _lead(judged: ObjectiveScore) -> Figure:
    assert judged.baseline_mean is not None
    assert judged.lead_over_baseline_ci95 is not None
    lead = (judged.mean - judged.baseline_mean) * (-1 if judged.is_minimized else 1)
    low, high = judged.lead_over_baseline_ci95
    tone = "good" if low > 0 else "bad" if high < 0 else "unclear"
    return Figure(lead, range_text((low, high)), tone, abs(lead))


def _of_bound(name: str, bound: str) -> Callable[[ObjectiveScore], Figure]:
    def figure(judged: ObjectiveScore) -> Figure:
        mean, aside = judged.constraints[name], range_text(judged.constraints_ci95[name])
        if name in judged.baseline_constraints:
            aside += f"; baseline {number(judged.baseline_constraints[name])}"
        is_broken = any(text.startswith(f"{name} is ") for text in judged.broken)
        distance = abs(mean - float(bound.split()[-1]))
        return Figure(mean, aside, "bad" if is_broken else "good", distance)

    return figure


def _heat_map(score: Score, title: str, figure_of: Callable[[ObjectiveScore], Figure]) -> HeatMap:
    """The grid's last key gives the columns, and each combination of the others a row."""
    figures = {name: figure_of(judged_by(each)) for name, each in score.cells.items()}

    def patch(name: str) -> Patch | None:
        if (figure := figures.get(name)) is None:
            return None
        largest = max(each.size for each in figures.values() if each.tone == figure.tone)
        opacity = _FAINTEST + (_STRONGEST - _FAINTEST) * figure.size / (largest or 1)
        return Patch(number(figure.value), figure.aside, figure.tone, round(opacity, 2))

    *others, columns = score.grid
    rows = {
        ", ".join(row): [patch(" ".join((*row, column))) for column in columns]
        for row in itertools.product(*others)
    }
    return HeatMap(title, columns, rows)
