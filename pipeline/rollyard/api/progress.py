"""Progress on standard error: one bar on a terminal, and otherwise a few plain lines."""

import time
from typing import Any, Self

import rich.progress
from rich.console import Console

from rollyard.experiment.schema import Experiment

_PLAIN_LINES = 10
_PLAIN_SILENCE_SECONDS = 60
_PHASES = {
    "starting": "starting Ray (a first run also compiles)",
    "scoring": "scoring the best policy on fresh episodes",
    "stopping": "stopping",
    "saving": "saving to MLflow",
}


def number(value: float) -> str:
    """Four significant digits or so, whatever the reward scale."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 100 else f"{value:.4g}"


class Progress:
    def __init__(self, experiment: Experiment, show: bool) -> None:
        self._experiment, self._show = experiment, show
        self._console = console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = show and (console.is_terminal or console.is_jupyter)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._live,
        )
        self._task = self._bar.add_task("checking the env", total=experiment.steps)
        self._said: set[str] = set()
        self._lines_shown, self._last_line = 0, time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    def listen(self, event: dict[str, Any]) -> None:
        if event["kind"] == "notice":
            # The quick check and training may both find the same thing.
            if (subject := event.get("subject", event["text"])) not in self._said:
                self._said.add(subject)
                self._print(f"Note: {event['text']}")
        elif not self._show:
            return
        elif event["kind"] == "started":
            self._print(f"Run folder: {event['run_dir']}")
            self._status(_PHASES["starting"])
        elif facts := event.get("facts"):
            self._print(
                f"Training {self._experiment.name} for {self._experiment.steps:,} steps: "
                f"{facts['engine']} engine on {facts['device']}, {facts['env_kind']} env"
            )
        elif event["kind"] == "phase":
            self._status(_PHASES[event["text"]])
        elif "speed/steps_per_second" in event["values"]:
            self._advance(event["step"], event["values"])

    def _advance(self, steps: int, values: dict[str, float]) -> None:
        budget, speed = self._experiment.steps, values["speed/steps_per_second"]
        mean = values.get("train/return_mean")
        minutes, seconds = divmod(round(max(budget - steps, 0) / speed), 60)
        text = (
            f"{'no episode finished' if mean is None else f'return {number(mean)}'}  "
            f"{speed:,.0f} steps/s  {minutes}:{seconds:02} left"
        )
        self._bar.update(self._task, completed=steps, description=text)
        due = steps * _PLAIN_LINES // budget
        silence = time.monotonic() - self._last_line
        if not self._live and (due > self._lines_shown or silence > _PLAIN_SILENCE_SECONDS):
            self._lines_shown, self._last_line = due, time.monotonic()
            self._print(
                f"{min(steps / budget, 1):4.0%}  {steps:>{len(f'{budget:,}')},} steps  {text}"
            )

    def _status(self, text: str) -> None:
        self._bar.update(self._task, description=text)
        if not self._live:
            self._print(text[0].upper() + text[1:])

    def _print(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)
