"""What `meta` adds to a score, each of whose episodes is then a whole task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rollyard.core.scores import Interval, Lines, ReportTable, Score, ScorePart, return_of
from rollyard.reports.statistics import iqm, iqm_interval
from rollyard.reports.wording import interval_text, number, range_text

_MOST_CURVES = 32


@dataclass(frozen=True)
class EpisodeScore:
    """The return of one of each task's episodes, over the held-out tasks."""

    return_mean: float
    return_ci95: Interval
    baseline_return_mean: float | None = None


@dataclass(frozen=True)
class MetaPart(ScorePart):
    adaptation: list[EpisodeScore]  # a task's own episodes, in order

    def metrics(self) -> dict[str, float | None]:
        first = enumerate(self.adaptation[:_MOST_CURVES], 1)
        return {f"episode/{place}/return_mean": episode.return_mean for place, episode in first}

    def reworded(self, score: Score, usual: Lines) -> Lines:
        aside = f"{interval_text(score.return_ci95)}, over {score.episodes} held-out tasks"
        means = [number(episode.return_mean) for episode in self.adaptation]
        shown = means if len(means) <= 10 else [*means[:7], "...", *means[-2:]]
        return [
            ("Score", f"{number(return_of(score))}  ({aside})"),
            ("Adapting", f"{', '.join(shown)}  (the return of each episode of a task)"),
            *usual[1:],
        ]

    def tables(self) -> list[ReportTable]:
        rows: list[dict[str, Any]] = []
        for place, episode in enumerate(self.adaptation, 1):
            rows.append(row := {"episode": place, "return": number(episode.return_mean)})
            row["95% interval"] = range_text(episode.return_ci95)
            if episode.baseline_return_mean is not None:
                row["baseline"] = number(episode.baseline_return_mean)
        explanation = (
            "The return of each episode, on tasks that training never met. The weights stay the "
            "same, and only the policy's memory changes."
        )
        return [ReportTable("Adapting to a new task", explanation, rows)]

    @classmethod
    def over_seeds(cls, parts: Sequence[Self]) -> Self:
        episodes = []
        for by_seed in zip(*(part.adaptation for part in parts), strict=True):
            returns, baseline = np.array([one.return_mean for one in by_seed]), None
            interval = iqm_interval(returns) if len(parts) > 1 else by_seed[0].return_ci95
            if by_seed[0].baseline_return_mean is not None:
                baseline = iqm(np.array([one.baseline_return_mean for one in by_seed]))
            episodes.append(EpisodeScore(iqm(returns), interval, baseline))
        return cls(episodes)
