"""What several agents add to a score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rollyard.core.scores import Lines, Score, ScorePart
from rollyard.reports.statistics import iqm
from rollyard.reports.wording import number

_MOST_CURVES, _MOST_SHOWN = 32, 8
_OUTCOMES = "wins", "draws", "losses"


@dataclass(frozen=True)
class TeamPart(ScorePart):
    """Where sides compete, `wins`, `draws` and `losses` against `opponent` count every episode."""

    agent_return_means: dict[str, float]
    opponent: str | None = None
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None

    def metrics(self) -> dict[str, float | None]:
        counts = {name: getattr(self, name) for name in _OUTCOMES}
        return counts | agent_metrics(self.agent_return_means)

    def warnings(self, score: Score) -> list[str]:
        if self.opponent in (None, "random") or len(set(score.return_ci95 or ())) > 1:
            return []
        return [
            "Every round had the same result. If neither the env nor a player draws anything "
            "at random, they were all the same games. `rollyard compare` varies the openings."
        ]

    def lines(self) -> Lines:
        means, lines = list(self.agent_return_means.items()), []
        if self.wins is not None:
            counts = f"{self.wins:,} won, {self.draws:,} drawn and {self.losses:,} lost"
            lines.append(("Games", f"{counts}  (against {self.opponent})"))
        text = ", ".join(f"{agent} {number(mean)}" for agent, mean in means[:_MOST_SHOWN])
        rest = len(means) - _MOST_SHOWN
        return [*lines, ("Agents", f"{text} and {rest:,} more" if rest > 0 else text)]

    @classmethod
    def over_seeds(cls, parts: Sequence[Self]) -> Self:
        """Each agent's IQM, and the games of all the seeds."""
        by_seed = [part.agent_return_means for part in parts]
        means = {
            agent: iqm(np.array([one[agent] for one in by_seed if agent in one]))
            for agent in dict.fromkeys(agent for one in by_seed for agent in one)
        }
        if parts[0].wins is None:
            return cls(means)
        counts = (sum(getattr(part, name) for part in parts) for name in _OUTCOMES)
        return cls(means, parts[0].opponent, *counts)


def agent_metrics(means: dict[str, float], prefix: str = "") -> dict[str, float]:
    """A metric for each of the first agents' mean returns."""
    first = list(means.items())[:_MOST_CURVES]
    return {f"{prefix}agent/{agent}/return_mean": mean for agent, mean in first}
