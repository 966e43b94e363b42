"""One HTML page that needs no other file, no network and no script."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from rollyard.core.scores import ReportTable, Score, ScoreOverSeeds, details_of, judged_by
from rollyard.reports import figures, wording
from rollyard.reports.comparison import Estimate
from rollyard.reports.episode_plots import Plotted, plotted
from rollyard.reports.heat_maps import HeatMap, heat_maps
from rollyard.reports.ratings import ratings_with_intervals
from rollyard.reports.trial_table import Importance
from rollyard.storage.journal import notices_in
from rollyard.storage.run_folder import RunFolder
from rollyard.storage.trials import value_text

_MOST_CURVES = 100


@dataclass
class Report:
    """What is left empty is left out."""

    title: str
    verdicts: list[str]
    tone: str | None = None  # a verdict's name
    facts: list[tuple[str, str]] = field(default_factory=list)  # label and text
    warnings: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    groups: Mapping[str, Sequence[RunFolder]] = field(default_factory=dict)
    changes: list[dict[str, Any]] = field(default_factory=list)
    seeds: list[dict[str, Any]] = field(default_factory=list)
    scenarios: list[dict[str, Any]] = field(default_factory=list)
    heat_maps: list[HeatMap] = field(default_factory=list)
    task_tables: list[ReportTable] = field(default_factory=list)
    episodes: dict[str, list[Plotted]] = field(default_factory=dict)  # by scenario
    matches: list[dict[str, Any]] = field(default_factory=list)  # between versions, or runs
    completions: list[dict[str, Any]] = field(default_factory=list)  # before and after
    agent_curves: bytes | None = None  # SVG
    curve: bytes | None = None  # PNG, of a single run
    trials: list[dict[str, Any]] = field(default_factory=list)
    trial_runs: Sequence[RunFolder] = ()  # in the order of `trials`
    importance: Importance | str | None = None  # or why there is none
    video: bytes | str | None = None  # MP4, or why there is none

    def show(self, scores: Mapping[str, Estimate], runs: Mapping[str, Sequence[RunFolder]]) -> None:
        """Curves and a table of seeds for groups of runs, by label. The first is the baseline."""
        self.groups = runs
        self.agent_curves = figures.agent_curves([*runs.values()][-1]) if runs else None
        for seed in sorted({seed for each in scores.values() for seed in each.scores}):
            by_label = {label: each.scores.get(seed, "") for label, each in scores.items()}
            cells = {
                f"{label} score": "failed" if at is None else at for label, at in by_label.items()
            }
            self.seeds.append({"seed": seed} | cells)

    def show_parts(self, score: Score) -> None:
        """Show the score's scenarios, and the tables of its task."""
        self.task_tables, self.heat_maps = score.part.tables(), heat_maps(score)
        if score.named_scenarios:
            named = {"(not held out)": score} | score.named_scenarios
            self.scenarios = [{"scenario": name} | _row_of(each) for name, each in named.items()]

    def show_episodes(self, score: Score) -> None:
        for name, each in ({"": score} | score.named_scenarios).items():
            if examples := details_of(each).get("examples"):
                self.episodes[name] = plotted(examples)
        self.completions = details_of(score).get("completions", [])
        if versions := details_of(score).get("versions"):
            names = [f"step {steps:,}" for steps in versions["env_steps"]]
            self.show_matches(names, np.array(versions["results"]))

    def show_matches(self, names: Sequence[str], results: np.ndarray) -> None:
        """`results` is as for `ratings_with_intervals`."""
        rated = zip(names, *ratings_with_intervals(results), results.tolist(), strict=True)
        for name, rating, (low, high), row in rated:
            cells = {
                "player": name,
                "rating": f"{rating:.0f}",
                "95% interval": f"{low:.0f} to {high:.0f}",
            }
            for other, counts in zip(names, row, strict=True):
                cells[other] = "" if other == name else " / ".join(map(str, counts))
            self.matches.append(cells)

    def as_html(self) -> str:
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
        )
        templates.filters |= {"base64": lambda data: base64.b64encode(data).decode(), "cell": _cell}
        runs = self.trial_runs[:_MOST_CURVES]
        return templates.get_template("report.html").render(
            vars(self),
            bands=self.groups and figures.curves_with_bands(self.groups),
            trial_curves=runs and figures.trial_curves(runs),
            curves_shown=len(runs),
        )


def report_of_run(run: RunFolder, score: Score, warnings: list[str]) -> Report:
    (_, text), *facts = wording.score_lines(score) + wording.training_lines(run.events())
    report = Report(str(run.experiment().name), [f"Score {text}"], facts=facts, warnings=warnings)
    report.notices = notices_in(run.events())
    report.curve = run.curve_file.read_bytes()
    report.agent_curves = figures.agent_curves([run])
    report.show_parts(score)
    report.show_episodes(score)
    return report


def _row_of(score: Score) -> dict[str, str]:
    judged = judged_by(score)
    baseline, lead = judged.baseline_mean, judged.lead_over_baseline_ci95
    others = judged.constraints
    if score.objective is None and score.random_return_mean is not None:
        others = {"random": score.random_return_mean}
    row = {judged.name: wording.number(judged.mean)}
    row["95% interval"] = wording.range_text(judged.ci95)
    if baseline is not None and lead is not None:
        row |= {"baseline": wording.number(baseline), "lead over it": wording.range_text(lead)}
    if isinstance(score, ScoreOverSeeds) and score.lead_over_start_ci95:
        row["lead over the start"] = wording.range_text(score.lead_over_start_ci95)
    others = others | {f"baseline's {key}": at for key, at in judged.baseline_constraints.items()}
    return row | {key: wording.number(value) for key, value in others.items()}


def _cell(value: Any, column: str) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and column.endswith("score"):
        return wording.number(value)
    return f"{value:,}" if column == "env_steps" else value_text(value)
