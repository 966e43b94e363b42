"""What `tune`, `train --seeds` and `compare` say when they are done."""

import io
import json
import os
import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console

from rollyard.api.sweep_progress import ranked_table
from rollyard.cli.summary import SAMPLED, next_steps, scored_on
from rollyard.experiment.places import default_storage
from rollyard.experiment.secrets import scrub
from rollyard.results import wording
from rollyard.tracking import trials
from rollyard.tracking.addresses import store_under

if TYPE_CHECKING:
    from rollyard.api.comparing import CompareResult
    from rollyard.sweep.outcomes import SeedsResult, TuneResult

_ROWS = 5


def of_sweep(result: "TuneResult") -> str:
    run = result._folder
    records = trials.ranked(run.trial_records())
    statuses = [record.status for record in records]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    settings = trials.settings_text(result.best_settings)
    if result.best_schedule:
        settings += f", then {wording.count_of(len(result.best_schedule), 'change')}"
    facts = [
        *(wording.of_confirmation(result.confirmation) if result.confirmation else []),
        *_about_the_score(result),
        *(("Warning", text) for text in result.warnings),
        ("Trials", counts),
        ("Best", settings),
        ("File", result.best_experiment),
        ("Policy", result.policy_dir),
        *_registered_model(result),
        ("Report", result.report),
    ]
    return "\n".join(["", _table(records), result.verdict, _lines(facts), next_steps(run)])


def of_seeds(result: "SeedsResult") -> str:
    run = result._folder
    facts = [
        ("Score", wording.of_estimate(result.estimate)),
        *_about_the_score(result),
        *(("Warning", text) for text in result.warnings),
        ("Policy", result.policy_dir),
        ("Report", result.report),
    ]
    return "\n".join(["", _lines(facts), next_steps(run)])


def of_comparison(result: "CompareResult") -> str:
    from rollyard.api.comparing import facts_of

    notes = [*(("Warning", text) for text in result.warnings), ("Report", result.report)]
    return "\n".join([*result.verdicts, _lines([*facts_of(result), *notes])])


def _about_the_score(result: "TuneResult | SeedsResult") -> list[tuple[str, str]]:
    run, facts = result._folder, []
    if result.over_baseline is not None:
        facts.append(wording.of_baseline(result.over_baseline))
    if json.loads((run.policy_dir / "policy.json").read_bytes()).get("sampled"):
        facts.append(("Actions", SAMPLED))
    return facts + scored_on(run)


def _registered_model(result: "TuneResult") -> list[tuple[str, str]]:
    """With its store, unless that is the one where `evaluate` would look anyway."""
    if result.model_uri is None:
        return []
    usual = os.environ.get("MLFLOW_TRACKING_URI") or store_under(default_storage())
    if scrub(usual) == result.tracking_uri:
        return [("Model", result.model_uri)]
    store = shlex.quote(result.tracking_uri)
    return [("Model", f"{result.model_uri}  (with MLFLOW_TRACKING_URI={store})")]


def _lines(facts: Iterable[tuple[str, object]]) -> str:
    return "\n".join(f"{label:8} {text}" for label, text in facts)


def _table(records: list[trials.TrialRecord]) -> str:
    stream = io.StringIO()
    console = Console(file=stream, width=200, markup=False, emoji=False, color_system=None)
    console.print(ranked_table(records, _ROWS))
    return stream.getvalue()
