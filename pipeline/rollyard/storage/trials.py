"""What a sweep's journal says of each of its trials, and how they rank."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from rollyard.storage.journal import Event

SEARCH, CHOOSE, CONFIRM, SEEDS = "search", "choose", "confirm", "seeds"
RUNNING, FINISHED, PRUNED, STOPPED, FAILED = "running", "finished", "pruned", "stopped", "failed"

_TIERS = {FINISHED: 0, RUNNING: 1, STOPPED: 1, PRUNED: 2, FAILED: 3}


@dataclass
class TrialRecord:
    name: str  # its folder under trials/
    stage: str
    seed: int
    trial: int | None = None  # the number of the search trial that it is, or repeats
    settings: dict[str, Any] = field(default_factory=dict)  # the searched ones, secrets hidden
    is_start: bool = False  # until, in a population, it becomes a copy of another
    status: str = RUNNING
    env_steps: int = 0
    score: float | None = None  # by periodic evaluation until it has finished
    violation: float = 0.0  # of the objective's constraints, on the episodes of `score`
    curve_mean: float | None = None  # of the periodic evaluations: how soon it learned
    is_finalist: bool = False
    rerun_score: float | None = None  # the IQM on new seeds, of a finalist or of the start
    reruns_failed: int = 0
    seconds: float = 0.0
    device: str | None = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    # [env steps, the point of the search space from then on], through any trial it was copied from.
    lineage: list[list[Any]] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        """Whether it has ended for good. One that was stopped goes on when its sweep resumes."""
        return self.status not in (RUNNING, STOPPED)

    @property
    def feasible_score(self) -> float | None:
        """None for a run that failed or broke a constraint."""
        return None if self.violation else self.score

    def as_event(self) -> Event:
        return {"kind": "trial"} | asdict(self)

    @classmethod
    def from_event(cls, event: Event) -> "TrialRecord":
        return cls(**{each.name: event[each.name] for each in fields(cls) if each.name in event})

    @property
    def cause(self) -> str | None:
        """The line of `error` that says what went wrong: the first, or the exception's own."""
        if not self.error:
            return None
        frames, _, last = self.error.rpartition('\n  File "')
        lines = last.strip().splitlines()
        if frames:
            del lines[0]  # the rest of the last frame's heading
        return value_text(next((line for line in lines if line[:1].strip()), ""))


def standing(record: TrialRecord) -> tuple[float, ...]:
    """Lowest is best: finalists by their re-runs, the others that finished, and failures last."""
    return (
        record.status == FAILED,
        not (record.is_finalist and record.rerun_score is not None),
        record.reruns_failed if record.is_finalist else 0,
        _downwards(record.rerun_score if record.is_finalist else None),
        record.violation,
        _TIERS[record.status],
        -record.env_steps if record.status == PRUNED else 0,
        _downwards(record.score),
        _downwards(record.curve_mean),
        record.trial or 0,
        record.seed,
    )


def ranked(records: Iterable[TrialRecord], stage: str = SEARCH) -> list[TrialRecord]:
    return sorted((record for record in records if record.stage == stage), key=standing)


def _downwards(value: float | None) -> float:
    return math.inf if value is None or math.isnan(value) else -value


def settings_text(settings: dict[str, Any]) -> str:
    names = short_keys(settings)
    return " ".join(f"{names[key]}={value_text(value)}" for key, value in settings.items())


def value_text(value: Any) -> str:
    """The value on one line, with nothing in it that a terminal would act on."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return "".join(char if char.isprintable() else " " for char in text)


def short_keys(keys: Iterable[str]) -> dict[str, str]:
    """Each without its section, unless another is then the same."""
    short = {key: key.partition(".")[2] or key for key in keys}
    names = list(short.values())
    return {key: value_text(name if names.count(name) == 1 else key) for key, name in short.items()}
