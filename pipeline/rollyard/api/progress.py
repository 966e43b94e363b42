"""Progress on standard error: redrawn in place on a terminal, and otherwise a few plain lines."""

import abc
import time
from collections.abc import Sequence
from typing import Any, Self

import rich.progress
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table

from rollyard.config.schema import Experiment
from rollyard.reports.wording import count_of, number, rate
from rollyard.storage import trials
from rollyard.storage.journal import Frontier
from rollyard.storage.trials import TrialRecord, short_keys, value_text

_PLAIN_LINES = 10
_PLAIN_SILENCE_SECONDS = 60
_PHASES = {
    "starting": "starting (a first run also compiles)",
    "scoring": "scoring the best policy on held-out cases",
    "reporting": "writing the report",
    "stopping": "stopping",
    "saving": "saving to MLflow",
}

_STAGES = {
    trials.SEARCH: "Searching",
    trials.CHOOSE: "Choosing among the best, on new seeds",
    trials.CONFIRM: "Confirming, on seeds that no run has seen",
    trials.SEEDS: "Training",
}
_MOST_ROWS = 10


class Display(abc.ABC):
    def __init__(self, experiment: Experiment, show: bool, is_plain: bool = False) -> None:
        self._experiment, self._show = experiment, show
        self._console = console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._is_live = show and not is_plain and (console.is_terminal or console.is_jupyter)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
        )
        self._task = self._bar.add_task(
            "checking the env" if experiment.model is None else "checking the model and data",
            total=experiment.steps,
        )
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        if self._is_live:
            self._live = Live(
                console=self._console,
                get_renderable=self._picture,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            self._live.stop()

    def listen(self, event: dict[str, Any]) -> None:
        if event["kind"] == "notice":
            # The quick check and training may both find the same thing.
            if (subject := event.get("subject", event["text"])) not in self._said:
                self._said.add(subject)
                self._print(f"Note: {event['text']}")
        elif not self._show:
            return
        elif event["kind"] == "started":
            # The check may have turned a budget in epochs into steps.
            self._experiment = self._experiment.model_copy(update={"steps": event["steps"]})
            self._bar.update(self._task, total=event["steps"])
            self._print(f"Run folder: {event['run_dir']}")
            self._recall(event["past"])
            self._status(_PHASES["starting"])
        elif event["kind"] == "phase" and event["text"] in _PHASES:
            self._status(_PHASES[event["text"]])
        elif event["kind"] in ("phase", "metrics", "trial"):
            self._follow(event)

    @abc.abstractmethod
    def _recall(self, events: list[dict[str, Any]]) -> None:
        """What happened before the run was resumed."""

    @abc.abstractmethod
    def _follow(self, event: dict[str, Any]) -> None: ...

    def _picture(self) -> RenderableType:
        return self._bar

    def _status(self, text: str) -> None:
        self._bar.update(self._task, description=text)
        if not self._is_live:
            self._print(text[0].upper() + text[1:])

    def _print(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)


class RunProgress(Display):
    def __init__(self, experiment: Experiment, show: bool, is_plain: bool = False) -> None:
        super().__init__(experiment, show, is_plain)
        self._lines_shown, self._last_line = 0, time.monotonic()

    def _recall(self, events: list[dict[str, Any]]) -> None:
        if steps := Frontier(events).env_steps:
            self._bar.update(self._task, completed=steps)
            self._print(f"Resuming: it had reached step {steps:,}")

    def _follow(self, event: dict[str, Any]) -> None:
        if facts := event.get("facts"):
            experiment = self._experiment
            text = (
                f"Training {experiment.name} with {experiment.algorithm} for {experiment.steps:,} "
                f"steps: {facts['engine']} engine on {facts['device']}"
            )
            if "precision" in facts:
                text += f" in {facts['precision']}"
            if "env_kind" in facts:
                text += f", {facts['env_kind']} env"
            if "env_processes" in facts:
                text += f" in {facts['env_processes']} processes"
            self._print(text)
        elif "speed/steps_per_second" in event["values"]:
            self._advance(event["step"], event["values"])

    def _advance(self, steps: int, values: dict[str, float]) -> None:
        budget, speed = self._experiment.steps, values["speed/steps_per_second"]
        mean = values.get("train/return_mean")
        minutes, seconds = divmod(round(max(budget - steps, 0) / speed), 60)
        label = self._experiment.spec.return_label
        returned = "no episode finished" if mean is None else f"{label} {number(mean)}"
        for bound in self._experiment.taught_bounds:
            if (cost := values.get(f"train/constraint/{bound.label}")) is not None:
                returned += f"  {bound.label} {number(cost)} ({bound.comparison} {bound.limit:g})"
        text = f"{returned}  {rate(speed)}  {minutes}:{seconds:02} left"
        self._bar.update(self._task, completed=steps, description=text)
        due = steps * _PLAIN_LINES // budget
        silence = time.monotonic() - self._last_line
        if not self._is_live and (due > self._lines_shown or silence > _PLAIN_SILENCE_SECONDS):
            self._lines_shown, self._last_line = due, time.monotonic()
            self._print(
                f"{min(steps / budget, 1):4.0%}  {steps:>{len(f'{budget:,}')},} steps  {text}"
            )


class SweepProgress(Display):
    def __init__(self, experiment: Experiment, show: bool, is_plain: bool = False) -> None:
        super().__init__(experiment, show, is_plain)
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
            stage_records = trials.ranked(self._records.values(), self._stage)
            self._ended = {record.name for record in stage_records if record.has_ended}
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
        text = f"{_STAGES[self._stage]}: {ended} ended"
        self._bar.update(self._task, total=self._planned, completed=ended, description=text)

    def _note_end(self, record: TrialRecord) -> None:
        if record.name in self._ended:
            return
        self._ended.add(record.name)
        if self._is_live and not record.error:
            return
        outcome = record.cause or ("" if record.score is None else number(record.score))
        if record.violation and not record.error:
            outcome += " (breaks a constraint)"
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
    score_headings = ["re-run", "score"] if has_reruns else ["score"]
    for heading in ("rank", "trial", "status", *score_headings, "steps"):
        table.add_column(heading, no_wrap=True, justify="left" if heading == "status" else "right")
    for heading in names.values():
        table.add_column(heading, overflow="fold", justify="right")
    rows = list(enumerate(records, 1))
    running = [row for row in rows[most:] if row[1].status == trials.RUNNING]
    for rank, record in rows[:most] + running[: most // 2]:
        scores = [record.rerun_score, record.score] if has_reruns else [record.score]
        table.add_row(
            str(rank),
            "start" if record.is_start else record.name,
            "over a limit" if record.violation and record.has_ended else record.status,
            *("" if score is None else number(score) for score in scores),
            f"{record.env_steps:,}",
            *(value_text(record.settings.get(key, ""))[:24] for key in names),
        )
    return table
