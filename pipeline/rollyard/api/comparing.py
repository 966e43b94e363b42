"""`rollyard.compare`."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.api.arguments import settings_layer
from rollyard.config.layers import Layer
from rollyard.config.places import is_address
from rollyard.config.schema import Experiment
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.core.scores import Score
from rollyard.reports import wording
from rollyard.reports.comparison import Comparison, Estimate
from rollyard.reports.fixed_episodes import comparison_of, estimate_of
from rollyard.reports.groups import SeedGroup, differences, gather
from rollyard.reports.ratings import ratings_with_intervals
from rollyard.storage.bucket import address_under
from rollyard.storage.finding import fetched_records
from rollyard.storage.run_folder import RunFolder
from rollyard.storage.trials import settings_text
from rollyard.tasks.env.multi.score_part import TeamPart

_MOST_RATED, _LEAST_ROUNDS = 40, 10
# The runs by name, and their results as `MultiAgentTask.tournament` gives them.
_Tournament = tuple[dict[str, RunFolder], np.ndarray]


@dataclass(frozen=True)
class RunGroup:
    """Runs that differ only in seed. `settings` are those in which it differs from the others.

    `comparison` is with the first group, where both were scored on the same env.
    """

    name: str
    settings: dict[str, Any]
    runs: list[Path | str]
    estimate: Estimate
    comparison: Comparison | None


@dataclass(frozen=True)
class Rating:
    """One run's Elo rating among the compared ones, whose mean is 0.

    `name` is its group and its seed. `results` has its wins, draws and losses against each other.
    """

    name: str
    run: Path | str
    rating: float
    ci95: tuple[float, float]
    results: dict[str, list[int]]


@dataclass(frozen=True)
class CompareResult:
    """There are `ratings` where the runs can play one game against each other."""

    groups: list[RunGroup]
    verdicts: list[str]
    warnings: list[str]
    report: Path | None
    ratings: list[Rating] = field(default_factory=list)


def compare(
    *runs: str | os.PathLike[str],
    report: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> CompareResult:
    """Group runs by their settings, and compare each group with the first over its seeds.

    Args:
        runs: folders of runs, of runs on several seeds, of sweeps, or any that hold such folders.
            Each may be an address in a bucket.
        report: an HTML file to write, with the learning curves.
        trust_remote_code: as for `evaluate`, where policies have to play.
        settings: as for `evaluate`. With any, every seed's policy is scored again on them.
    """
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"report: {report} must end in .html.")
    overrides = settings_layer(settings)

    def rescore(run: RunFolder) -> tuple[Score, Experiment]:
        from rollyard.api.opening import opened

        with opened(run.path, None, overrides, trust_remote_code) as (policy, task):
            assert isinstance(policy, Policy)
            return task.score_stored(policy), task.experiment

    with contextlib.ExitStack() as stack:
        folders, addresses = [], {}
        for run in [os.fspath(each) for each in runs]:
            if is_address(run):
                folders.append(stack.enter_context(fetched_records(run, bool(settings))))
                addresses[folders[-1]] = scrub(run)
            else:
                folders.append(Path(run))
        groups, warnings = gather(folders, rescore if settings else None)
        tournament = _tournament(groups, overrides, warnings, trust_remote_code)
        for folder, address in addresses.items():
            warnings = [text.replace(str(folder), address.partition("?")[0]) for text in warnings]
        return _compared(groups, warnings, tournament, addresses, report)


def _tournament(
    groups: list[SeedGroup], overrides: Layer, warnings: list[str], trust_remote_code: bool
) -> _Tournament | None:
    """Play each run against each other, if their agents compete in the first one's game."""
    runs = {
        f"{_letter(index)} seed {seed}": run
        for index, group in enumerate(groups)
        for seed, run in group.runs.items()
        if group.scores[seed] is not None and group.has_game_of(groups[0])
    }
    first = next(iter(runs.values()), None)
    if first is None or len(runs) < 2 or not _has_rivals(first.score()):
        return None
    if len(runs) > _MOST_RATED:
        warnings.append(f"Nobody is rated, since a tournament takes at most {_MOST_RATED} runs.")
        return None
    from rollyard.api.opening import opened
    from rollyard.api.policies import load_policy
    from rollyard.tasks.env.multi.task import MultiAgentTask

    try:
        teams = [
            load_policy(run.path, trust_remote_code=trust_remote_code) for run in runs.values()
        ]
        with opened(first.path, None, overrides, trust_remote_code) as (_, task):
            assert isinstance(task, MultiAgentTask)
            rounds = task.experiment.evaluation.episodes // (len(runs) - 1)
            results = task.tournament(teams, max(rounds, _LEAST_ROUNDS))
    except InputError as error:
        warnings.append(f"Nobody is rated, since these runs cannot play each other. {error}")
        return None
    return (runs, results) if results.any() else None


def _has_rivals(score: Score | None) -> bool:
    return score is not None and isinstance(score.part, TeamPart) and score.part.wins is not None


def _compared(
    groups: list[SeedGroup],
    warnings: list[str],
    tournament: _Tournament | None,
    addresses: dict[Path, str],
    report: str | os.PathLike[str] | None,
) -> CompareResult:
    """`addresses` are those of the folders that are temporary copies."""

    def location(path: Path) -> Path | str:
        for folder, address in addresses.items():
            if path.is_relative_to(folder):
                return address_under(address, *path.relative_to(folder).parts)
        return path

    if not groups:
        raise InputError(
            "\n".join([*warnings, "Give at least one run that has trained to its end."])
        )
    differing, first = differences(groups), groups[0]
    compared, verdicts = [], []
    for index, group in enumerate(groups):
        settings = {key: values[index] for key, values in differing.items()}
        name, comparison = _letter(index), None
        if index and group.has_task_of(first):
            comparison = comparison_of(group.scores, first.scores, group.reported, first.reported)
            verdicts.append(wording.pair_verdict(name, "A", comparison))
        elif index:
            what = (
                "envs" if group.settings["env"] is not None else "held-out data, rewards or scores"
            )
            verdicts.append(f"No verdict on {name} against A: their {what} differ.")
        folders = [location(run.path) for run in group.runs.values()]
        compared.append(
            RunGroup(name, settings, folders, estimate_of(group.scores, group.reported), comparison)
        )
    for _, text in wording.objective_lines(first.objective):
        warnings.append(f"These runs have an objective: {text}.")
    if len(groups) == 1:
        verdicts.append("These runs differ only in their seeds.")
    if len(groups) > 2:
        warnings.append("Each interval holds on its own. Among many, one in twenty will miss.")
    ratings = []
    if tournament is not None:
        runs, results = tournament
        rated = zip(runs, *ratings_with_intervals(results), results.tolist(), strict=True)
        for name, rating, (low, high), row in rated:
            others = {
                other: counts for other, counts in zip(runs, row, strict=True) if other != name
            }
            interval = float(low), float(high)
            ratings.append(Rating(name, location(runs[name].path), float(rating), interval, others))
    file = None if report is None else Path(report).resolve()
    result = CompareResult(compared, verdicts, warnings, file, ratings)
    if file is not None:
        _write_report(result, groups, tournament, file)
    return result


def facts_of(result: CompareResult) -> list[tuple[str, str]]:
    """Lines of a label and a text."""
    facts = []
    for group in result.groups:
        facts.append((group.name, wording.estimate_text(group.estimate)))
        if group.settings:
            facts.append(("  with", settings_text(group.settings)))
        if group.comparison is not None:
            lines = wording.lead_lines(group.comparison, group.name, "A")
            facts += [(f"  {label.lower()}", text) for label, text in lines]
    for rated in sorted(result.ratings, key=lambda each: -each.rating):
        wins, draws, losses = np.sum(list(rated.results.values()), axis=0)
        interval = "95% interval {:.0f} to {:.0f}".format(*rated.ci95)
        rounds = f"{wins} rounds won, {draws} drawn and {losses} lost"
        facts.append(("Rating", f"{rated.name}: {rated.rating:.0f}  ({interval}; {rounds})"))
    return facts


def _letter(index: int) -> str:
    return f"{chr(ord('A') + index % 26)}{index // 26 or ''}"


def _write_report(
    result: CompareResult, groups: list[SeedGroup], tournament: _Tournament | None, file: Path
) -> None:
    from rollyard.reports.report import Report

    report = Report("Comparison", result.verdicts, facts=facts_of(result), warnings=result.warnings)
    letters = [group.name for group in result.groups]
    report.show(
        {letter: group.estimate for letter, group in zip(letters, result.groups, strict=True)},
        {letter: list(group.runs.values()) for letter, group in zip(letters, groups, strict=True)},
    )
    if tournament is not None:
        report.show_matches(list(tournament[0]), tournament[1])
    report.changes = [
        {"setting": key} | {group.name: group.settings[key] for group in result.groups}
        for key in result.groups[0].settings
    ]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(report.as_html(), encoding="utf-8")
    except OSError as error:
        raise InputError(f"report: cannot write {file}: {error.strerror}.") from None
