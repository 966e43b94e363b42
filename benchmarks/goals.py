"""How a benchmark fails: it measures everything, names each goal that it missed, and exits 1."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from scipy.stats import trim_mean


def iqm(scores: Sequence[float]) -> float:
    return float(trim_mean(scores, 0.25))


class Goals:
    """The goals that a benchmark has missed so far. A figure that is NaN meets no goal."""

    def __init__(self) -> None:
        self.misses: list[str] = []

    def require(self, is_met: bool, miss: str) -> None:
        if not is_met:
            self.misses.append(miss)

    def at_least(self, name: str, figure: float, goal: float) -> None:
        self.require(figure >= goal, f"{name} is {figure:.5g}, and must be at least {goal:.5g}")

    def at_most(self, name: str, figure: float, goal: float) -> None:
        self.require(figure <= goal, f"{name} is {figure:.5g}, and must be at most {goal:.5g}")

    def above(self, name: str, figure: float, goal: float) -> None:
        self.require(figure > goal, f"{name} is {figure:.5g}, and must be above {goal:.5g}")

    def over_seeds(self, name: str, scores: Sequence[float], goal: float) -> None:
        """The IQM must reach the goal, and no seed may stay below half of a positive goal."""
        self.at_least(f"{name}: the IQM", iqm(scores), goal)
        if goal > 0:
            self.at_least(f"{name}: the worst seed", min(scores), goal / 2)


@contextlib.contextmanager
def checked_goals() -> Iterator[Goals]:
    goals = Goals()
    yield goals
    if goals.misses:
        sys.exit("\n".join(f"Missed: {miss}." for miss in goals.misses))
