"""The learning-curve picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rollyard.tracking.journal import Event, series


def draw_learning_curve(events: list[Event], title: str, file: Path) -> None:
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, label, style in (
        ("train/return_mean", "training (exploring; last 100 episodes)", "-"),
        ("eval/return_mean", "periodic evaluation", "o-"),
    ):
        if points := series(events, name):
            axes.plot(*zip(*points, strict=True), style, label=label, markersize=4)
    for name, label, color in (
        ("final/return_mean", "exported policy, on fresh episodes", "tab:green"),
        ("final/random_return_mean", "random policy", "tab:gray"),
    ):
        for _, value in series(events, name):
            axes.axhline(value, color=color, linestyle="--", label=f"{label}: {value:.4g}")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="environment steps", ylabel="episode return", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    figure.savefig(file)
