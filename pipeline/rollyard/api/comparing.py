"""`rollyard.compare`."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollyard.api.arguments import settings_layer
from rollyard.config.places import is_address
from rollyard.config.schema import Experiment
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Policy
from rollyard.core.scores import Score
from rollyard.reports import wording
from rollyard.reports.comparison import Comparison, Estimate, compare_scores, estimate
from rollyard.reports.groups import Group, differences, gather
from rollyard.storage.bucket import address_under
from rollyard.storage.finding import fetched_records
from rollyard.storage.run_folder import RunFolder
from rollyard.storage.trials import settings_text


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
class CompareResult:
    groups: list[RunGroup]
    verdicts: list[str]
    warnings: list[str]
    report: Path | None


def compare(
    *runs: str | os.PathLike[str], report: str | os.PathLike[str] | None = None, **settings: Any
) -> CompareResult:
    """Group runs by their settings, and compare each group with the first over its seeds.

    Args:
        runs: folders of runs, of runs on several seeds, of sweeps, or any that hold such folders.
            Each may be an address in a bucket.
        report: an HTML file to write, with the learning curves.
        settings: as for `evaluate`. With any, every seed's policy is scored again on them.
    """
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"report: {report} must end in .html.")
    overrides = settings_layer(settings)

    def rescore(run: RunFolder) -> tuple[Score, Experiment]:
        from rollyard.api.policies import opened

        with opened(run.path, None, overrides) as (policy, task):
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
        for folder, address in addresses.items():
            warnings = [text.replace(str(folder), address.partition("?")[0]) for text in warnings]
        return _compared(groups, warnings, addresses, report)


def _compared(
    groups: list[Group],
    warnings: list[str],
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
    found, verdicts = [], []
    for index, group in enumerate(groups):
        settings = {key: values[index] for key, values in differing.items()}
        name, comparison = _letter(index), None
        if index and group.has_task_of(first):
            comparison = compare_scores(group.scores, first.scores)
            verdicts.append(wording.of_pair(name, "A", comparison))
        elif index:
            verdicts.append(f"No verdict on {name} against A: their envs differ.")
        folders = [location(run.path) for run in group.runs.values()]
        found.append(RunGroup(name, settings, folders, estimate(group.scores), comparison))
    for _, text in wording.of_objective(first.objective):
        warnings.append(f"These runs have an objective: {text}.")
    if len(groups) == 1:
        verdicts.append("These runs differ only in their seeds.")
    if len(groups) > 2:
        warnings.append("Each interval holds on its own. Among many, one in twenty will miss.")
    result = CompareResult(
        found, verdicts, warnings, None if report is None else Path(report).resolve()
    )
    if result.report is not None:
        _write_report(result, groups, result.report)
    return result


def facts_of(result: CompareResult) -> list[tuple[str, str]]:
    """Lines of a label and a text."""
    facts = []
    for group in result.groups:
        facts.append((group.name, wording.of_estimate(group.estimate)))
        if group.settings:
            facts.append(("  with", settings_text(group.settings)))
        if group.comparison is not None:
            lines = wording.of_lead(group.comparison, group.name, "A")
            facts += [(f"  {label.lower()}", text) for label, text in lines]
    return facts


def _letter(index: int) -> str:
    return f"{chr(ord('A') + index % 26)}{index // 26 or ''}"


def _write_report(result: CompareResult, groups: list[Group], file: Path) -> None:
    from rollyard.reports.report import Report

    report = Report("Comparison", result.verdicts, facts=facts_of(result), warnings=result.warnings)
    letters = [group.name for group in result.groups]
    report.show(
        {letter: group.estimate for letter, group in zip(letters, result.groups, strict=True)},
        {letter: list(group.runs.values()) for letter, group in zip(letters, groups, strict=True)},
    )
    report.changes = [
        {"setting": key} | {group.name: group.settings[key] for group in result.groups}
        for key in result.groups[0].settings
    ]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(report.as_html(), encoding="utf-8")
    except OSError as error:
        raise InputError(f"report: cannot write {file}: {error.strerror}.") from None
