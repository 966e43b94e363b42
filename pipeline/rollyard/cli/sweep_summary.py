"""What `tune`, `train --seeds` and `compare` say when they are done."""

import io
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console

from rollyard.api.sweep_progress import ranked_table
from rollyard.cli.summary import next_steps
from rollyard.results import wording
from rollyard.tracking import trials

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
        *(("Warning", text) for text in result.warnings),
        ("Trials", counts),
        ("Best", settings),
        ("File", result.best_experiment),
        ("Policy", f"{result.policy_dir}{f'  ({result.model_uri})' if result.model_uri else ''}"),
        ("Report", result.report),
    ]
    return "\n".join(["", _table(records), result.verdict, _lines(facts), next_steps(run)])


def of_seeds(result: "SeedsResult") -> str:
    run = result._folder
    facts = [
        ("Score", wording.of_estimate(result.estimate)),
        *(("Warning", text) for text in result.warnings),
        ("Policy", result.policy_dir),
        ("Report", result.report),
    ]
    return "\n".join(["", _lines(facts), next_steps(run)])


def of_comparison(result: "CompareResult") -> str:
    from rollyard.api.comparing import facts_of

    notes = [*(("Warning", text) for text in result.warnings), ("Report", result.report)]
    return "\n".join([*result.verdicts, _lines([*facts_of(result), *notes])])


def _lines(facts: Iterable[tuple[str, object]]) -> str:
    return "\n".join(f"{label:8} {text}" for label, text in facts)


def _table(records: list[trials.TrialRecord]) -> str:
    stream = io.StringIO()
    console = Console(file=stream, width=200, markup=False, emoji=False, color_system=None)
    console.print(ranked_table(records, _ROWS))
    return stream.getvalue()
