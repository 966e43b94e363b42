"""What a sweep leaves in its folder: the best settings and policy, the table and the report."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rollyard.experiment import yaml_text
from rollyard.experiment.changes import Settings
from rollyard.experiment.loading import to_yaml
from rollyard.experiment.schema import Experiment
from rollyard.experiment.search import search_of
from rollyard.results import wording
from rollyard.results.comparison import Comparison, Estimate, compare_scores
from rollyard.results.table import as_csv, trial_rows
from rollyard.sweep.film import film_of
from rollyard.tracking import journal, trials
from rollyard.tracking.files import write_whole
from rollyard.tracking.provenance import warnings_about_files
from rollyard.tracking.run_folder import EXPERIMENT_FILE, RunFolder, shareable

if TYPE_CHECKING:
    from rollyard.results.report import Report


@dataclass(frozen=True)
class Winner:
    """The chosen and the starting settings, with no secret. Runs are names under trials/."""

    start: Settings
    settings: Settings
    schedule: dict[int, Settings]
    runs: list[str]
    baseline_runs: list[str]
    confirmation: Comparison | None
    warnings: list[str]


def export(sweep: RunFolder, name: str, experiment: Experiment) -> None:
    """Make that trial's policy the sweep's, and `experiment` its best settings."""
    folder = sweep.trial(name).policy_dir
    files = {
        str(file.relative_to(folder)): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file()
    }
    sweep.write_policy(files | {EXPERIMENT_FILE: yaml_text.dump(shareable(experiment)).encode()})
    if sweep.kind == "tune":
        write_whole(sweep.best_file, to_yaml(experiment).encode())


def write_table(sweep: RunFolder) -> None:
    if rows := trial_rows(sweep.trial_records(), sweep.searched_keys()):
        write_whole(sweep.table_file, as_csv(rows).encode())


def conclude_search(sweep: RunFolder, experiment: Experiment, winner: Winner) -> dict[str, Any]:
    """Write the report, and give the result for the journal's end."""
    from rollyard.results.importance import importance
    from rollyard.results.report import Report

    journal.append(sweep.journal_file, {"kind": "phase", "text": "reporting"})
    keys, confirmation = sweep.searched_keys(), winner.confirmation
    searched = trials.ranked(sweep.trial_records())
    keeps_start = confirmation is not None and confirmation.favors_baseline
    over_rule = _over_the_baseline(sweep, winner.baseline_runs if keeps_start else winner.runs)
    warnings = [*winner.warnings, *warnings_about_files(sweep)]
    report = Report(
        title=f"Tuning {experiment.name}",
        verdicts=[wording.of_sweep(confirmation)],
        warnings=warnings,
        changes=[
            {"setting": key, "starting": winner.start.get(key), "chosen": winner.settings.get(key)}
            | {f"from step {step:,}": later.get(key) for step, later in winner.schedule.items()}
            for key in keys
        ],
        trials=trial_rows(searched, keys),
        trial_runs=[sweep.trial(record.name) for record in searched],
        video=film_of(sweep, experiment),
    )
    if search_of(experiment)[0].is_population:
        report.importance = "Not estimated: a population's trials copy each other's weights."
    else:
        report.importance = importance(searched, keys)
    if confirmation is not None:
        sides = {"starting": confirmation.baseline, "chosen": confirmation.best}
        report.tone, report.facts = confirmation.verdict, wording.of_confirmation(confirmation)
        report.show(
            sides,
            {"starting": _runs(sweep, winner.baseline_runs), "chosen": _runs(sweep, winner.runs)},
        )
        values = {
            "confirm/best_iqm": confirmation.best.iqm,
            "confirm/baseline_iqm": confirmation.baseline.iqm,
            "confirm/lead": confirmation.lead,
            "confirm/lead_ci95_low": confirmation.lead_ci95 and confirmation.lead_ci95[0],
            "confirm/lead_ci95_high": confirmation.lead_ci95 and confirmation.lead_ci95[1],
            "confirm/probability_of_improvement": confirmation.probability_of_improvement,
        }
        _log(sweep, experiment, values)
    _show_baseline(sweep, experiment, report, over_rule)
    write_whole(sweep.report_file, report.as_html().encode())
    result = asdict(winner) | {"verdict": report.verdicts[0], "warnings": report.warnings}
    result["over_baseline"] = over_rule and asdict(over_rule)
    if keeps_start:
        result |= {"settings": winner.start, "schedule": {}, "runs": winner.baseline_runs}
    return result


def conclude_seeds(
    sweep: RunFolder,
    experiment: Experiment,
    result: Estimate,
    names: list[str],
    warnings: list[str],
) -> dict[str, Any]:
    from rollyard.results.report import Report

    journal.append(sweep.journal_file, {"kind": "phase", "text": "reporting"})
    verdict = f"Score {wording.of_estimate(result)}"
    warnings = [*warnings, *warnings_about_files(sweep)]
    report = Report(
        str(experiment.name), [verdict], warnings=warnings, video=film_of(sweep, experiment)
    )
    report.show({"all seeds": result}, {"all seeds": _runs(sweep, names)})
    over_rule = _over_the_baseline(sweep, names)
    _show_baseline(sweep, experiment, report, over_rule)
    write_whole(sweep.report_file, report.as_html().encode())
    low, high = result.ci95 or (None, None)
    _log(
        sweep, experiment, {"seeds/iqm": result.iqm, "seeds/ci95_low": low, "seeds/ci95_high": high}
    )
    return {
        "estimate": asdict(result),
        "runs": names,
        "warnings": report.warnings,
        "verdict": verdict,
        "over_baseline": over_rule and asdict(over_rule),
    }


def _over_the_baseline(sweep: RunFolder, names: list[str]) -> Comparison | None:
    """These runs' policies beside `evaluation.baseline`, which played the same episodes."""
    seeds = {record.name: record.seed for record in sweep.trial_records()}
    policy, rule = {}, {}
    for name in names:
        score = (sweep.trial(name).end() or {}).get("result", {}).get("score", {})
        if score.get("baseline_return_mean") is not None:
            policy[seeds[name]] = score["return_mean"]
            rule[seeds[name]] = score["baseline_return_mean"]
    return compare_scores(policy, rule) if policy else None


def _show_baseline(
    sweep: RunFolder, experiment: Experiment, report: "Report", over_rule: Comparison | None
) -> None:
    if over_rule is None:
        return
    report.facts.append(wording.of_baseline(over_rule))
    if warning := wording.of_losing_to_baseline(over_rule):
        report.warnings.append(warning)
    values = {"baseline/iqm": over_rule.baseline.iqm, "baseline/lead": over_rule.lead}
    _log(sweep, experiment, values)


def _runs(sweep: RunFolder, names: list[str]) -> list[RunFolder]:
    return [sweep.trial(name) for name in names]


def _log(sweep: RunFolder, experiment: Experiment, values: dict[str, float | None]) -> None:
    known = {name: value for name, value in values.items() if value is not None}
    event = {"kind": "metrics", "step": experiment.steps, "values": known}
    journal.append(sweep.journal_file, *journal.Frontier(sweep.events()).beyond([event]))
