"""The pictures: one run's learning curve, and the report's curves as SVG."""

import collections
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rollyard.reports.statistics import iqm
from rollyard.storage.journal import Event, series
from rollyard.storage.run_folder import RunFolder

_PANELS = {"eval/return_mean": "Periodic evaluation", "train/return_mean": "Training (exploring)"}
_GRID_POINTS = 101
_BOUND, _MOST_BOUNDS = "train/bound/", 4
# The first is for what the others are compared with.
_COLORS = ("#6b7280", "#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207")


def draw_learning_curve(
    events: list[Event], title: str, file: Path, subject: str = "env", measure: str = "return"
) -> None:
    """`subject` is that of the run's task, and `measure` that of its score."""
    if subject == "env":
        training, held_out = "training (exploring; last 100 episodes)", "fresh episodes"
        rival = "final/random_return_mean", "random policy"
        labels = {"xlabel": "environment steps", "ylabel": "episode return"}
    elif subject == "dataset":
        training, held_out = "the logs that train", "held-out episodes"
        rival = "final/baseline_return_mean", "baseline"
        labels = {"xlabel": "rows drawn", "ylabel": "estimated return of an episode"}
    else:
        training, held_out = "training", "held-out prompts"
        rival = "final/baseline_return_mean", "starting model"
        labels = {"xlabel": "completions or examples", "ylabel": measure}
    keys = (key for event in events for key in event.get("values", ()))
    bounded = list(dict.fromkeys(key for key in keys if key.startswith(_BOUND)))[:_MOST_BOUNDS]
    figure = Figure(figsize=(8, 4.5 + 2.5 * len(bounded)), dpi=120, layout="constrained")
    heights = [4.5] + [2.5] * len(bounded)
    axes, *others = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for key, below in zip(bounded, others, strict=True):
        below.sharex(axes)
        _draw_cost(below, events, key.removeprefix(_BOUND))
    for name, label, style in (
        ("train/return_mean", training, "-"),
        ("eval/return_mean", "periodic evaluation", "o-"),
    ):
        if points := series(events, name):
            axes.plot(*zip(*points, strict=True), style, label=label, markersize=4)
    for name, label, color in (
        ("final/return_mean", f"exported policy, on {held_out}", "tab:green"),
        (*rival, "tab:gray"),
    ):
        for _, value in series(events, name)[-1:]:  # a run that trained longer has several
            axes.axhline(value, color=color, linestyle="--", label=f"{label}: {value:.4g}")
    axes.set_title(title, parse_math=False)
    axes.set(**labels, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    figure.savefig(file)


def _draw_cost(axes: Axes, events: list[Event], name: str) -> None:
    for part, style in (("train", "-"), ("eval", "o-")):
        if points := series(events, f"{part}/constraint/{name}"):
            axes.plot(*zip(*points, strict=True), style, markersize=4)
    _, bound = series(events, _BOUND + name)[-1]
    axes.axhline(bound, color="tab:red", label=f"bound: {bound:g}")
    for _, value in series(events, f"final/constraint/{name}")[-1:]:
        axes.axhline(
            value, color="tab:green", linestyle="--", label=f"exported policy: {value:.4g}"
        )
    if bound > 0 and axes.get_ylim()[1] > 4 * bound:  # so that a first policy's cost fits too
        axes.set_yscale("symlog", linthresh=2 * bound, linscale=2)
        axes.set_ylim(bottom=min(0, axes.dataLim.y0))
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylabel(name, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()


def curves_with_bands(groups: Mapping[str, Sequence[RunFolder]]) -> bytes:
    """For each group the IQM over its runs, in a band that holds the middle half of them."""
    figure, panels = _panels()
    settled: dict[str, list[float]] = collections.defaultdict(list)
    first_color = 1 if len(groups) == 1 else 0
    for index, (label, runs) in enumerate(groups.items(), first_color):
        journals = [run.events() for run in runs]
        color = _COLORS[index % len(_COLORS)]
        for name, axes in panels.items():
            if not (curves := _curves(journals, name)):
                continue
            first, last = np.max([steps[[0, -1]] for steps, _ in curves], axis=0)
            grid = np.linspace(first, last, _GRID_POINTS)
            # A run that reached its target early stays at its last value.
            values = np.array([np.interp(grid, *curve) for curve in curves])
            band = np.quantile(values, [0.25, 0.75], axis=0)
            axes.fill_between(grid, *band, color=color, alpha=0.2, linewidth=0)
            marker = "o" if first == last else ""
            axes.plot(grid, [iqm(at) for at in values.T], color=color, marker=marker, label=label)
            settled[name] += band[:, _GRID_POINTS // 3 :].ravel().tolist()
    for name, settled_values in settled.items():  # so that a steep start does not flatten the rest
        low, high = min(settled_values), max(settled_values)
        if high > low and (bottom := low - 2 * (high - low)) > panels[name].get_ylim()[0]:
            panels[name].set_ylim(bottom, max(high + 0.2 * (high - low), panels[name].dataLim.y1))
    return _as_svg(figure)


def agent_curves(runs: Sequence[RunFolder]) -> bytes | None:
    """A line for each of the first agents, as the IQM over the runs. None if they have but one."""
    journals = [run.events() for run in runs]
    keys = (key for events in journals for event in events for key in event.get("values", ()))
    names = list(dict.fromkeys(key for key in keys if key.startswith("agent/")))[: len(_COLORS)]
    if not names:
        return None
    figure, panels = _panels()
    for name, color in zip(names, _COLORS[1:] + _COLORS[:1], strict=False):
        label = name.removeprefix("agent/").removesuffix("/return_mean")
        for key, axes in zip((f"eval/{name}", name), panels.values(), strict=True):
            if curves := _curves(journals, key):
                steps = max((steps for steps, _ in curves), key=len)
                values = np.array([np.interp(steps, *curve) for curve in curves])
                axes.plot(steps, [iqm(at) for at in values.T], color=color, label=label)
    return _as_svg(figure)


def trial_curves(runs: Sequence[RunFolder]) -> bytes:
    """A thin line for each run, and the first stands out."""
    figure, panels = _panels()
    for index, run in reversed(list(enumerate(runs))):
        events = run.events()
        style = {"color": _COLORS[0], "linewidth": 0.7, "alpha": 0.5, "label": "the others"}
        if index == 0:
            style = {"color": _COLORS[1], "linewidth": 2, "label": "ranked first"}
        for name, axes in panels.items():
            if points := series(events, name):
                axes.plot(*np.transpose(points), **style)  # type: ignore[arg-type]
    return _as_svg(figure)


def _curves(journals: Sequence[list[Event]], name: str) -> list[np.ndarray]:
    """The [steps, values] of a metric, for each run that has it."""
    return [np.transpose(points) for events in journals if (points := series(events, name))]


def _panels() -> tuple[Figure, dict[str, Axes]]:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = dict(zip(_PANELS, figure.subplots(1, len(_PANELS)), strict=True))
    for name, axes in panels.items():
        axes.set(title=_PANELS[name], xlabel="environment steps", ylabel="episode return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def _as_svg(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.set_xlim(left=0)
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    if lines:
        legend = figure.axes[0].legend(list(lines.values()), [f" {label}" for label in lines])
        for text in legend.get_texts():
            text.set_parse_math(False)
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()
