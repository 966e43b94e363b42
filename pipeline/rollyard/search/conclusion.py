"""What a sweep leaves in its folder: the best settings and policy, the table and the report."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rollyard.config.changes import Settings
from rollyard.config.loading import to_yaml
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.core.scores import (
    Score,
    ScorePart,
    as_stored,
    baseline_value_of,
    scenario_metrics,
    scenario_warnings,
    value_of,
)
from rollyard.policy.loading import own_files
from rollyard.reports import wording
from rollyard.reports.comparison import Comparison, Estimate, compare_scores
from rollyard.reports.fixed_episodes import margin_of_lead, with_lead_margin
from rollyard.reports.over_seeds import over_seeds
from rollyard.reports.trial_table import as_csv, importance, trial_rows
from rollyard.search.executor import Executor
from rollyard.storage import journal, trials
from rollyard.storage.files import Disk, write_whole, written_together
from rollyard.storage.provenance import warnings_about_files
from rollyard.storage.run_folder import RunFolder, remember_settings, write_shareable
from rollyard.training.recorder import export_in_full

if TYPE_CHECKING:
    from rollyard.reports.report import Report


@dataclass(frozen=True)
class Winner:
    """The chosen and the starting settings, secrets hidden. Runs are names under trials/."""

    start: Settings
    settings: Settings
    schedule: dict[int, Settings]
    runs: list[str]
    baseline_runs: list[str]
    confirmation: Comparison | None
    warnings: list[str]
    why_there_is_none: str | None = None


def export(sweep: RunFolder, name: str, experiment: Experiment) -> None:
    """Make that trial's policy the sweep's, and `experiment` its best settings."""
    with written_together(sweep.policy_dir, own_files(sweep.policy_dir)) as folder:
        Disk().fetch_folder(sweep.trial(name).policy_dir, folder)
        write_shareable(experiment, folder)
    if sweep.kind == "tune":
        write_whole(sweep.best_file, to_yaml(experiment).encode())
        remember_settings(sweep.best_file)


def exported_among(sweep: RunFolder, ranked: list[trials.TrialRecord]) -> trials.TrialRecord:
    """The best run. Where all have the same held-out episodes, those may choose nothing."""
    score = sweep.trial(ranked[0].name).score()
    if score is None or not score.part.has_fixed_episodes:
        return ranked[0]
    return min((run for run in ranked if run.score is not None), key=lambda run: run.seed)


def write_table(sweep: RunFolder) -> None:
    if rows := trial_rows(sweep.trial_records(), sweep.searched_keys()):
        write_whole(sweep.table_file, as_csv(rows).encode())


def conclude_search(executor: Executor, winner: Winner) -> dict[str, Any]:
    """Write the report, and return the result for the journal's end."""
    sweep, experiment = executor.run, executor.experiment
    keys, confirmation = sweep.searched_keys(), winner.confirmation
    searched = trials.ranked(sweep.trial_records())
    keeps_start = confirmation is not None and confirmation.favors_baseline
    names = winner.baseline_runs if keeps_start else winner.runs
    verdict = wording.sweep_verdict(confirmation, bool(experiment.objective.subject_to))
    title, verdict = f"Tuning {experiment.name}", winner.why_there_is_none or verdict
    report = _begin_report(executor, title, verdict, winner.warnings, has_policy=bool(names))
    report.changes = [
        {"setting": key, "starting": winner.start.get(key), "chosen": winner.settings.get(key)}
        | {f"from step {step:,}": changes.get(key) for step, changes in winner.schedule.items()}
        for key in keys
    ]
    report.trials = trial_rows(searched, keys)
    report.trial_runs = [sweep.trial(record.name) for record in searched]
    if search_of(experiment)[0].is_population:
        report.importance = "Not estimated: a population's trials copy each other's weights."
    else:
        report.importance = importance(searched, keys)
    if confirmation is not None:
        sides = {"starting": confirmation.baseline, "chosen": confirmation.best}
        report.tone, report.facts = confirmation.verdict, wording.confirmation_lines(confirmation)
        runs = {"starting": _runs(sweep, winner.baseline_runs), "chosen": _runs(sweep, winner.runs)}
        report.show(sides, runs)
        values = {
            "confirm/best_iqm": confirmation.best.iqm,
            "confirm/baseline_iqm": confirmation.baseline.iqm,
            "confirm/lead": confirmation.lead,
            "confirm/lead_ci95_low": confirmation.lead_ci95 and confirmation.lead_ci95[0],
            "confirm/lead_ci95_high": confirmation.lead_ci95 and confirmation.lead_ci95[1],
            "confirm/probability_of_improvement": confirmation.probability_of_improvement,
        }
        _log(sweep, experiment, values)
    start_names = [] if names == winner.baseline_runs else winner.baseline_runs
    result = asdict(winner) | _finish_report(sweep, experiment, report, names, start_names)
    if keeps_start:
        result |= {"settings": winner.start, "schedule": {}, "runs": winner.baseline_runs}
    return result


def conclude_seeds(
    executor: Executor, result: Estimate, names: list[str], warnings: list[str]
) -> dict[str, Any]:
    sweep, experiment = executor.run, executor.experiment
    verdict = f"Score {wording.estimate_text(result)}"
    report = _begin_report(executor, str(experiment.name), verdict, warnings, has_policy=True)
    report.show({"all seeds": result}, {"all seeds": _runs(sweep, names)})
    reported = _finish_report(sweep, experiment, report, names, [])
    low, high = result.ci95 or (None, None)
    values = {"seeds/iqm": result.iqm, "seeds/ci95_low": low, "seeds/ci95_high": high}
    _log(sweep, experiment, values)
    return reported | {"estimate": asdict(result), "runs": names}


def _begin_report(
    executor: Executor, title: str, verdict: str, warnings: list[str], has_policy: bool
) -> "Report":
    from rollyard.reports.report import Report  # slow to import

    executor.run.append({"kind": "phase", "text": "reporting"})
    warnings = [*warnings, *warnings_about_files(executor.run)]
    can_render = has_policy and executor.experiment.spec.task.subject == "env"
    video = executor.record_video() if can_render else None
    return Report(title, [verdict], warnings=warnings, video=video)


def _finish_report(
    sweep: RunFolder, experiment: Experiment, report: "Report", names: list[str], start: list[str]
) -> dict[str, Any]:
    """Add what the runs `names` scored beside the baseline and in the scenarios, and write it.

    `start` names the runs of the starting settings. Returns this part of the sweep's result.
    """
    scores, scenarios, return_mean, part = reported_scores(sweep, names), {}, None, ScorePart()
    report.facts = wording.objective_lines(experiment.objective) + report.facts
    over_baseline = _over_the_baseline(scores)
    if scores:
        together = over_seeds(scores, experiment.objective, reported_scores(sweep, start))
        if over_baseline is not None:
            _show_baseline(report, over_baseline, together)
            iqm, lead = over_baseline.baseline.iqm, over_baseline.lead
            _log(sweep, experiment, {"baseline/iqm": iqm, "baseline/lead": lead})
        scenarios, return_mean, part = together.scenarios, together.return_mean, together.part
        warnings = scenario_warnings(together, "Over its seeds, this setup")
        report.warnings += [text for text in warnings if text not in report.warnings]
        report.show_parts(together)
        _log(sweep, experiment, scenario_metrics(scenarios))
        stage = trials.CONFIRM if sweep.kind == "tune" else trials.SEEDS
        ranked = [
            each for each in trials.ranked(sweep.trial_records(), stage) if each.name in names
        ]
        exported = scores[exported_among(sweep, ranked).seed]
        report.show_episodes(exported)
        report.facts += part.lines() or exported.part.lines()
    report.notices = journal.notices_in(sweep.events())
    export_in_full(sweep, experiment)
    write_whole(sweep.report_file, report.as_html().encode())
    return {
        "return_mean": return_mean,
        **asdict(part),
        "verdict": report.verdicts[0],
        "warnings": report.warnings,
        "over_baseline": over_baseline and asdict(over_baseline),
        "scenarios": {name: as_stored(each) for name, each in scenarios.items()},
    }


def reported_scores(sweep: RunFolder, names: list[str]) -> dict[int, Score]:
    """By seed, for those of the runs that have a reported score."""
    seeds = {record.name: record.seed for record in sweep.trial_records()}
    scores = {
        seeds[name]: sweep.trial(name).score() for name in sorted(names, key=seeds.__getitem__)
    }
    return {seed: score for seed, score in scores.items() if score is not None}


def _over_the_baseline(scores: dict[int, Score]) -> Comparison | None:
    """The policies beside `evaluation.baseline`, which played the same episodes."""
    baseline = {seed: baseline_value_of(score) for seed, score in scores.items()}
    values = {seed: value_of(score) for seed, score in scores.items()}
    if not baseline or None in baseline.values() or any(map(math.isnan, values.values())):
        return None
    return with_lead_margin(compare_scores(values, baseline), margin_of_lead(scores.values()))


def _show_baseline(report: "Report", over_baseline: Comparison, together: Score) -> None:
    report.facts.append(wording.baseline_line(over_baseline))
    if together.objective is not None and together.objective.baseline_broken:
        broken = "; ".join(together.objective.baseline_broken)
        report.warnings.append(f"The baseline is no rival, since its {broken}.")
    elif warning := wording.baseline_warning(over_baseline):
        report.warnings.append(warning)


def _runs(sweep: RunFolder, names: list[str]) -> list[RunFolder]:
    return [sweep.trial(name) for name in names]


def _log(sweep: RunFolder, experiment: Experiment, values: Mapping[str, float | None]) -> None:
    known = {name: value for name, value in values.items() if value is not None}
    event = {"kind": "metrics", "step": experiment.steps, "values": known}
    sweep.append(*journal.Frontier(sweep.events()).beyond([event]))
