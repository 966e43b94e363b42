"""`rollyard.Score`, on which the keys of every task's part are attributes."""

from dataclasses import InitVar, dataclass, field
from typing import Any

from rollyard.core import scores
from rollyard.storage.scores import read_part, read_score
from rollyard.tasks.env.single.score_part import EpisodeScore
from rollyard.tasks.language.score_part import LanguageScore
from rollyard.tasks.logs.score_part import LogsScore


@dataclass(frozen=True)
class Score(scores.Score):
    """A policy's score on held-out episodes. What its task does not measure is None.

    `return_ci95` covers the variance between episodes, not between training seeds.
    With several agents, `agent_return_means` has each one's. Where they compete, `opponent` says
    whom the policy played, and `wins`, `draws` and `losses` add up to `episodes`.
    With `meta` an episode is a whole task, and `adaptation` has the task's own episodes in order.
    With no env, `logs` says how the return was estimated, or why it is None.
    """

    agent_return_means: dict[str, float] | None = field(default=None, hash=False)
    opponent: str | None = None
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    language: LanguageScore | None = field(default=None, hash=False)
    adaptation: list[EpisodeScore] | None = field(default=None, hash=False)
    _details: InitVar[dict[str, Any] | None] = None
    logs: LogsScore | None = field(default=None, hash=False, kw_only=True)

    def __post_init__(  # type: ignore[override]
        self, details: dict[str, Any] | None, _details: dict[str, Any] | None
    ) -> None:
        super().__post_init__(details or _details)
        object.__setattr__(self, "part", read_part(vars(self)))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Score":
        kind = scores.ScoreOverSeeds if "scores" in fields else scores.Score
        return public_score(read_score(fields, kind))


@dataclass(frozen=True)
class ScoreOverSeeds(scores.ScoreOverSeeds, Score):
    """Each mean is an IQM over training seeds."""


def public_score(score: scores.Score) -> Score:
    kind = ScoreOverSeeds if isinstance(score, scores.ScoreOverSeeds) else Score
    scenarios = {name: public_score(each) for name, each in score.scenarios.items()}
    values: dict[str, Any] = vars(score) | vars(score.part) | {"scenarios": scenarios}
    return kind(**values)
