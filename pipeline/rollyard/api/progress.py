"""Progress on standard error: redrawn in place on a terminal, and otherwise a few plain lines."""

import abc
import time
from typing import Any, Self

import rich.progress
from rich.console import Console, RenderableType
from rich.live import Live

from rollyard.experiment.schema import Experiment
from rollyard.results.wording import number
from rollyard.tracking.journal import Frontier

_PLAIN_LINES = 10
_PLAIN_SILENCE_SECONDS = 60
_PHASES = {
    "starting": "starting Ray (a first run also compiles)",
    "scoring": "scoring the best policy on fresh episodes",
    "reporting": "writing the report",
    "stopping": "stopping",
    "saving": "saving to MLflow",
}


class Display(abc.ABC):
    def __init__(self, experiment: Experiment, show: bool) -> None:
        self._experiment, self._show = experiment, show
        self._console = console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._is_live = show and (console.is_terminal or console.is_jupyter)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
        )
        self._task = self._bar.add_task("checking the env", total=experiment.steps)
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
    def __init__(self, experiment: Experiment, show: bool) -> None:
        super().__init__(experiment, show)
        self._lines_shown, self._last_line = 0, time.monotonic()

    def _recall(self, events: list[dict[str, Any]]) -> None:
        if steps := Frontier(events).env_steps:
            self._bar.update(self._task, completed=steps)
            self._print(f"Resuming: it had reached step {steps:,}")

    def _follow(self, event: dict[str, Any]) -> None:
        if facts := event.get("facts"):
            experiment = self._experiment
            how = f" with {experiment.algorithm}" * (experiment.algorithm != "ppo")
            self._print(
                f"Training {experiment.name}{how} for {experiment.steps:,} steps: "
                f"{facts['engine']} engine on {facts['device']}, {facts['env_kind']} env"
                + (f" in {facts['env_processes']} processes" if "env_processes" in facts else "")
            )
        elif "speed/steps_per_second" in event["values"]:
            self._advance(event["step"], event["values"])

    def _advance(self, steps: int, values: dict[str, float]) -> None:
        budget, speed = self._experiment.steps, values["speed/steps_per_second"]
        mean = values.get("train/return_mean")
        minutes, seconds = divmod(round(max(budget - steps, 0) / speed), 60)
        whose = "the dataset's " * (self._experiment.family == "offline")
        text = (
            f"{'no episode finished' if mean is None else f'{whose}return {number(mean)}'}  "
            f"{speed:,.0f} steps/s  {minutes}:{seconds:02} left"
        )
        self._bar.update(self._task, completed=steps, description=text)
        due = steps * _PLAIN_LINES // budget
        silence = time.monotonic() - self._last_line
        if not self._is_live and (due > self._lines_shown or silence > _PLAIN_SILENCE_SECONDS):
            self._lines_shown, self._last_line = due, time.monotonic()
            self._print(
                f"{min(steps / budget, 1):4.0%}  {steps:>{len(f'{budget:,}')},} steps  {text}"
            )
