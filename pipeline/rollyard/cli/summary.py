"""What a command says when it is done."""

import io
import json
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from rollyard.api.progress import ranked_table
from rollyard.config.grid import axes_of
from rollyard.config.places import default_storage
from rollyard.config.secrets import redact, scrub
from rollyard.core.scores import Score, as_json
from rollyard.reports import wording
from rollyard.reports.wording import number
from rollyard.storage import trials
from rollyard.storage.provenance import Provenance, provenance_of
from rollyard.storage.run_folder import RunFolder
from rollyard.storage.trials import value_text
from rollyard.tracking.addresses import (
    DEFAULT_PORT,
    dashboard_link,
    is_server,
    store_under,
    sweep_links,
)

if TYPE_CHECKING:
    from rollyard.api.comparing import CompareResult
    from rollyard.api.importing import Imported
    from rollyard.api.results import SeedsResult, TrainResult, TuneResult
    from rollyard.policy.c_export import WrittenHeader
    from rollyard.policy.onnx_export import Signature
    from rollyard.tasks.env.recording import Recording

_ROWS = 5


def scored_on(run: RunFolder) -> list[tuple[str, str]]:
    """A label and a text, where a run has used more than one `env_config`."""
    experiment = run.experiment()
    changing = [
        *run.searched_keys(),
        *(key for stage in experiment.schedule.values() for key in stage),
    ]
    is_changing = any(key.startswith("env_config.") for key in changing)
    if not is_changing and experiment.scored_env_config == experiment.env_config:
        return []
    return [
        ("Env", f"scored with env_config {value_text(redact(experiment.scored_env_config)):.300}")
    ]


def score_text(score: Score, warnings: list[str], more: Iterable[tuple[str, str]] = ()) -> str:
    scores = wording.score_lines(score) + wording.scenario_lines(score.scenarios, score.grid)
    return _lines([*scores, *more, *(("Warning", text) for text in warnings)])


def recording_text(made: "Recording") -> str:
    text = (
        f"Wrote    {made.file}\n"
        f"Episodes {made.episodes:,}, of {made.steps:,} steps in all, with a mean return of "
        f"{number(made.return_mean)}"
    )
    if made.agents:
        return f"{text}\nAgents   {', '.join(made.agents):.300}"
    if made.file.suffix == ".jsonl":
        file = shlex.quote(str(made.file))
        return f"{text}\n\nNext\n  rollyard train MODEL algorithm=sft dataset={file}"
    import pyarrow.parquet

    if any(map(pyarrow.types.is_list, pyarrow.parquet.read_schema(made.file).types)):
        return text  # no algorithm learns from recorded sets
    folder = shlex.quote(str(made.file.parent))
    return f"{text}\n\nNext\n  rollyard train ENV algorithm=bc dataset={folder}"


def init_text(files: list[Path]) -> str:
    experiment = shlex.quote(str(files[-1]))
    return (
        f"Wrote    {' and '.join(map(str, files))}\n\nNext\n  rollyard check {experiment}\n"
        f"  rollyard train {experiment}"
    )


def import_text(made: "Imported") -> str:
    written = made.policy_dir or made.experiment
    facts = [
        ("Wrote", written),
        *([("Took", f"the statistics in {made.vec_normalize}")] if made.vec_normalize else []),
        *(("Left out", value_text(each)) for each in made.not_carried_over),
    ]
    command = "train" if made.policy_dir is None else "evaluate"
    return f"{_lines(facts)}\n\nNext\n  rollyard {command} {shlex.quote(str(written))}"


def language_export_text(written: dict[str, str]) -> str:
    lines = []
    if "adapter" in written:
        lines += [f"Adapter  {written['adapter']}", f"Base     {written['base']}"]
    if "model" in written:
        lines.append(f"Model    {written['model']}  ({written['dtype']})")
    return "\n".join(lines)


def export_text(file: Path, inputs: "Signature", outputs: "Signature") -> str:
    lines = [f"Wrote    {file}, which onnxruntime runs as the policy acts"]
    for heading, signature in (("Input", inputs), ("Output", outputs)):
        for name, (dtype, shape) in signature.items():
            lines.append(f"{heading:9}{name}: {dtype} [{', '.join(map(str, ('batch', *shape)))}]")
    return "\n".join(lines)


def header_text(file: Path, header: "WrittenHeader") -> str:
    checked = "which acts as the policy does"
    if not header.is_checked:
        checked = "which was not tried, since there is no cc, gcc or clang"
    flash = f"{header.flash_bytes:,} bytes of weights, and about 1,000 of code"
    ram = f"{header.ram_bytes:,} bytes for each {file.stem}_state"
    return _lines([("Wrote", f"{file}, {checked}"), ("Flash", flash), ("RAM", ram)])


def run_text(result: "TrainResult") -> str:
    lines = [
        "",
        score_text(result.score, result.warnings, wording.training_lines(result._folder.events())),
        *(f"{label:8} {text}" for label, text in scored_on(result._folder)),
        f"Trained  {result.env_steps:,} steps at {wording.rate(result.steps_per_second)}; "
        f"the best policy was at step {result.policy_env_steps:,}",
    ]
    if result.stopped_by is not None:
        lines.append(f"Stopped  early: {wording.STOPS[result.stopped_by]}")
    lines.append(_lines([("Policy", result.policy_dir), ("Report", result.report)]))
    return "\n".join([*lines, next_steps(result._folder)])


def next_steps(run: RunFolder) -> str:
    folder, links = shlex.quote(str(run.located(run.path))), links_to(run).splitlines()
    lines = ["", "Next", f"  rollyard evaluate {folder}"]
    if not run.policy_dir.is_dir():
        del lines[-1]
    elif (provenance_of(run) or Provenance()).can_render:
        lines[-1] += " --video episode.mp4"
    opening = "  open"
    if not is_server(run.manifest()["tracking_uri"]):
        lines.append(f"  rollyard dashboard {folder}")
        opening = "    then open"
    if len(links) == 1:
        return "\n".join([*lines, f"{opening} {links[0]}"])
    return "\n".join([*lines, opening, *(f"      {link}" for link in links)])


def links_to(run: RunFolder, port: int = DEFAULT_PORT) -> str:
    """Into the dashboard: one for a run, and for a sweep several, each with its label."""
    uri, ids = run.manifest()["tracking_uri"], run.mlflow_ids()
    if ids is None or run.kind == "train":
        return dashboard_link(uri, ids, port)
    return "\n".join(f"{label:14} {link}" for label, link in sweep_links(uri, ids, port).items())


def run_as_json(result: "TrainResult") -> dict[str, Any]:
    return {
        "run_dir": str(result.run_dir),
        "policy_dir": str(result.policy_dir),
        "tracking_uri": result.tracking_uri,
        "mlflow_run_id": result.mlflow_run_id,
        "env_steps": result.env_steps,
        "steps_per_second": result.steps_per_second,
        "eval_return_mean": result.eval_return_mean,
        "eval_return_ci95": result.eval_return_ci95,
        "random_return_mean": result.score.random_return_mean,
        "baseline_return_mean": result.score.baseline_return_mean,
        "lead_over_baseline_ci95": result.score.lead_over_baseline_ci95,
        "sampled": result.score.sampled,
        "objective": result.score.objective and asdict(result.score.objective),
        "scenarios": scenarios_as_json(result.scenarios),
        "stopped_by": result.stopped_by,
        "report": result.report,
        "warnings": result.warnings,
        "notices": result.notices,
    } | asdict(result.score.part)


def scenarios_as_json(scenarios: Mapping[str, Score]) -> dict[str, Any]:
    return {name: as_json(score) for name, score in scenarios.items()}


def sweep_text(result: "TuneResult") -> str:
    run = result._folder
    records = trials.ranked(run.trial_records())
    statuses = [record.status for record in records]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    settings = trials.settings_text(result.best_settings)
    if result.best_schedule:
        settings += f", then {wording.count_of(len(result.best_schedule), 'change')}"
    facts = [
        *wording.objective_lines(run.experiment().objective),
        *(wording.confirmation_lines(result.confirmation) if result.confirmation else []),
        *_about_the_score(result),
        *(("Warning", text) for text in result.warnings),
        ("Trials", counts),
        ("Best", settings or None),
        ("File", result.best_experiment),
        ("Policy", result.policy_dir),
        *_registered_model(result),
        ("Report", result.report),
    ]
    return "\n".join(["", _table(records), result.verdict, _lines(facts), next_steps(run)])


def seeds_text(result: "SeedsResult") -> str:
    run = result._folder
    facts = [
        *wording.objective_lines(run.experiment().objective),
        ("Score", wording.estimate_text(result.estimate)),
        *_about_the_score(result),
        *(("Warning", text) for text in result.warnings),
        ("Policy", result.policy_dir),
        ("Report", result.report),
    ]
    return "\n".join(["", _lines(facts), next_steps(run)])


def comparison_text(result: "CompareResult") -> str:
    from rollyard.api.comparing import facts_of

    notes = [*(("Warning", text) for text in result.warnings), ("Report", result.report)]
    return "\n".join([*result.verdicts, _lines([*facts_of(result), *notes])])


def _about_the_score(result: "TuneResult | SeedsResult") -> list[tuple[str, str]]:
    run, facts = result._folder, []
    if result.over_baseline is not None:
        facts.append(wording.baseline_line(result.over_baseline))
    facts += wording.scenario_lines(result.scenarios, axes_of(run.experiment().evaluation.grid))
    description = run.policy_dir / "policy.json"
    has_actions = description.is_file() and run.experiment().model is None
    if has_actions and json.loads(description.read_bytes()).get("sampled"):
        facts.append(("Actions", wording.SAMPLED))
    return facts + scored_on(run)


def _registered_model(result: "TuneResult") -> list[tuple[str, str]]:
    """The model's address, with its store unless `evaluate` would look there anyway."""
    if result.model_uri is None:
        return []
    usual = os.environ.get("MLFLOW_TRACKING_URI") or store_under(default_storage())
    if scrub(usual) == result.tracking_uri:
        return [("Model", result.model_uri)]
    store = shlex.quote(result.tracking_uri)
    return [("Model", f"{result.model_uri}  (with MLFLOW_TRACKING_URI={store})")]


def _lines(facts: Iterable[tuple[str, object]]) -> str:
    return "\n".join(f"{label:8} {text}" for label, text in facts if text is not None)


def _table(records: list[trials.TrialRecord]) -> str:
    stream = io.StringIO()
    console = Console(file=stream, width=200, markup=False, emoji=False, color_system=None)
    console.print(ranked_table(records, _ROWS))
    return stream.getvalue()
