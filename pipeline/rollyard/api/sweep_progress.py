"""A sweep's progress: a live ranked table on a terminal, and otherwise a line for each run."""

from collections.abc import Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from rollyard.api.progress import Display
from rollyard.experiment.schema import Experiment
from rollyard.results.wording import count_of, number
from rollyard.tracking import trials
from rollyard.tracking.trials import TrialRecord, short_keys, value_text

_STAGES = {
    trials.SEARCH: "Searching",
    trials.CHOOSE: "Choosing among the best, on new seeds",
    trials.CONFIRM: "Confirming, on seeds that no run has seen",
    trials.SEEDS: "Training",
}
_MOST_ROWS = 10


class SweepProgress(Display):
    def __init__(self, experiment: Experiment, show: bool) -> None:
        super().__init__(experiment, show)
        self._records: dict[str, TrialRecord] = {}
        self._stage, self._planned = trials.SEARCH, None
        self._ended: set[str] = set()

    def _recall(self, events: list[dict[str, Any]]) -> None:
        past = (TrialRecord.from_event(event) for event in events if event["kind"] == "trial")
        self._records = {record.name: record for record in past}
        if ended := sum(record.has_ended for record in self._records.values()):
            self._print(f"Resuming: {count_of(ended, 'run')} had ended")

    def _follow(self, event: dict[str, Any]) -> None:
        if event["kind"] == "phase":
            self._stage, self._planned = event["text"], event["trials"]
            of_stage = trials.ranked(self._records.values(), self._stage)
            self._ended = {record.name for record in of_stage if record.has_ended}
            runs = count_of(self._planned, "run") if self._planned else "runs"
            self._print(
                f"{_STAGES[self._stage]}: {runs} of {self._experiment.steps:,} steps, "
                f"{event['at_once']} at a time"
            )
        elif event["kind"] == "trial":
            record = TrialRecord.from_event(event)
            self._records = self._records | {record.name: record}  # another thread draws them
            if record.stage == self._stage and record.status != trials.RUNNING:
                self._note_end(record)
            else:
                self._ended.discard(record.name)
        ended = len(self._ended)
        self._bar.update(
            self._task,
            total=self._planned,
            completed=ended,
            description=f"{_STAGES[self._stage]}: {ended} ended",
        )

    def _note_end(self, record: TrialRecord) -> None:
        if record.name in self._ended:
            return
        self._ended.add(record.name)
        if self._is_live and not record.error:
            return
        outcome = record.cause or ("" if record.score is None else number(record.score))
        parts = record.name, record.status, outcome, trials.settings_text(record.settings)
        self._print("  " + "  ".join(value_text(part) for part in parts if part))

    def _picture(self) -> RenderableType:
        stage = trials.SEEDS if self._stage == trials.SEEDS else trials.SEARCH
        records = trials.ranked(self._records.values(), stage)
        return Group(ranked_table(records), self._bar) if records else self._bar


def ranked_table(records: Sequence[TrialRecord], most: int = _MOST_ROWS) -> Table:
    """The first of ranked `records`, and a few that are still running."""
    names = short_keys(dict.fromkeys(key for record in records for key in record.settings))
    has_reruns = any(record.rerun_score is not None for record in records)
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ("rank", "trial", "status", *["re-run"] * has_reruns, "score", "steps"):
        table.add_column(heading, no_wrap=True, justify="left" if heading == "status" else "right")
    for heading in names.values():
        table.add_column(heading, overflow="fold", justify="right")
    rows = list(enumerate(records, 1))
    running = [row for row in rows[most:] if row[1].status == trials.RUNNING]
    for rank, record in rows[:most] + running[: most // 2]:
        scores = *[record.rerun_score] * has_reruns, record.score
        table.add_row(
            str(rank),
            "start" if record.is_start else record.name,
            record.status,
            *("" if score is None else number(score) for score in scores),
            f"{record.env_steps:,}",
            *(value_text(record.settings.get(key, ""))[:24] for key in names),
        )
    return table
