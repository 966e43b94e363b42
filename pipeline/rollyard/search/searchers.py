"""Which points of the unit cube are tried. The starting settings come first.

Each follows from the seed, the trial's number and the scores so far, so a resumed sweep goes on
with the points that it would have had.
"""

import math
from collections.abc import Callable
from typing import Any

from rollyard.config.schema import Search
from rollyard.config.space import Point, Space
from rollyard.core.records import merit
from rollyard.search.ledger import Ledger
from rollyard.seeds import Draws, generator
from rollyard.storage import trials
from rollyard.storage.trials import TrialRecord


class Points:
    """Hands out the points to try: interrupted trials first, then new ones until `is_over`."""

    def __init__(
        self, search: Search, space: Space, seed: int, ledger: Ledger, is_over: Callable[[], bool]
    ) -> None:
        assert search.trials is not None
        self._start, self._ledger, self._is_over = space.start, ledger, is_over
        method = {"optuna": _Optuna, "grid": _Grid}.get(search.method, _Random)
        self._method = method(space, search.trials, seed)
        # A method that learns from the trials that have ended must not start them all at once.
        self.most_worth_starting = search.trials / 2 if method is _Optuna else math.inf
        self._in_flight: dict[str, Point] = {}
        self.waiting = sorted(
            (number for number in range(search.trials) if not ledger.has_ended(name_of(number))),
            key=lambda number: name_of(number) not in ledger.records,
        )
        for record in ledger.records.values():
            if record.has_ended and record.trial is not None:
                self._method.learn(record.trial, record.lineage[0][1], _score_of(record))

    def next_trial(self) -> tuple[str, Point] | None:
        if not self.waiting:
            return None
        name = name_of(number := self.waiting.pop(0))
        if name in self._ledger.records:
            point = self._ledger.records[name].lineage[0][1]
        elif number and self._is_over():
            self.waiting.clear()
            return None
        else:
            point = self._method.point(number) if number else self._start
        self._in_flight[name] = point
        return name, point

    def learn_from(self, name: str, has_died: bool) -> None:
        record = self._ledger.records.get(name)
        score = None if has_died or record is None else _score_of(record)
        self._method.learn(int(name), self._in_flight.pop(name), score)


def _score_of(record: TrialRecord) -> float | None:
    if record.status == trials.FAILED or record.score is None:
        return None
    return merit(record.score, record.violation)


def name_of(number: int) -> str:
    return f"{number:03}"


class _Random:
    def __init__(self, space: Space, trials: int, seed: int) -> None:
        self.space, self.trials, self.seed = space, trials, seed

    def point(self, number: int) -> Point:
        rng = generator(self.seed, Draws.SEARCH, 0, number)
        return {
            axis: rng.random() if each.is_ordered else float(rng.choice(list(each.options)))
            for axis, each in self.space.axes.items()
        }

    def learn(self, number: int, point: Point, score: float | None) -> None:
        """Only Optuna learns from scores."""


class _Grid(_Random):
    """The grid is shuffled, so that a budget that ends early leaves no corner out."""

    def __init__(self, space: Space, trials: int, seed: int) -> None:
        super().__init__(space, trials, seed)
        grid = space.grid()
        self._points = [grid[i] for i in generator(seed, Draws.SEARCH).permutation(len(grid))]

    def point(self, number: int) -> Point:
        return self._points[number - 1] if number <= len(self._points) else super().point(number)


class _Optuna(_Random):
    def __init__(self, space: Space, trials: int, seed: int) -> None:
        import optuna
        from optuna.distributions import CategoricalDistribution, FloatDistribution

        super().__init__(space, trials, seed)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(direction="maximize")
        self._asked: dict[int, Any] = {}
        self._distributions: dict[str, Any] = {
            axis: FloatDistribution(0, 1)
            if each.is_ordered
            else CategoricalDistribution(list(each.options))
            for axis, each in space.axes.items()
        }

    def point(self, number: int) -> Point:
        from optuna.samplers import TPESampler

        seed = int(generator(self.seed, Draws.SEARCH, 0, number).integers(2**31))
        at_random = min(max(self.trials // 4, 4), 20)
        self._study.sampler = TPESampler(seed=seed, n_startup_trials=at_random)
        asked = self._asked[number] = self._study.ask(self._distributions)
        return dict(asked.params)

    def learn(self, number: int, point: Point, score: float | None) -> None:
        from optuna.trial import create_trial

        # Optuna ignores failed trials and would try the same point again, so they score -inf.
        score = -math.inf if score is None else score
        if number in self._asked:
            self._study.tell(self._asked.pop(number), score)
        elif number or self.space.holds_start:  # it would refuse a start outside its space
            trial = create_trial(params=point, distributions=self._distributions, value=score)
            self._study.add_trial(trial)
