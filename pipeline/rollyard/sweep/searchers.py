"""Which points of the unit cube are tried. The starting settings come first.

Each follows from the seed, the trial's number and the scores so far, so a resumed sweep goes on
with the points that it would have had.
"""

import math
from collections.abc import Callable
from typing import Any

from ray.tune.search import Searcher

from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.schema import Search
from rollyard.experiment.space import Point, Space
from rollyard.sweep.ledger import Ledger
from rollyard.tracking import trials


class Points(Searcher):
    """Trials that were cut short come again, then new ones until `is_over`."""

    def __init__(
        self, search: Search, space: Space, seed: int, ledger: Ledger, is_over: Callable[[], bool]
    ) -> None:
        super().__init__(metric="score", mode="max")
        assert search.trials is not None
        self._start, self._ledger, self._is_over = space.start, ledger, is_over
        method = {"optuna": _Optuna, "grid": _Grid}.get(search.method, _Random)
        self._method = method(space, search.trials, seed)
        self._in_flight: dict[str, tuple[int, Point]] = {}
        numbers = range(search.trials)
        self.waiting = sorted(
            (number for number in numbers if not ledger.has_ended(name_of(number))),
            key=lambda number: name_of(number) not in ledger.records,
        )
        for record in ledger.records.values():
            if record.has_ended and record.trial is not None:
                score = None if record.status == trials.FAILED else record.score
                self._method.learn(record.trial, record.lineage[0][1], score)

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its searcher, and this one's state is the journal."""
        return Searcher, ()

    def suggest(self, trial_id: str) -> Any:
        if not self.waiting:
            # Told that no more will come, Tune would keep no actor for a trial that is paused.
            return None if self._in_flight else Searcher.FINISHED
        name = name_of(number := self.waiting.pop(0))
        if name in self._ledger.records:
            point = self._ledger.records[name].lineage[0][1]
        elif number and self._is_over():
            self.waiting.clear()
            return self.suggest(trial_id)
        else:
            point = self._method.point(number) if number else self._start
        self._in_flight[trial_id] = number, point
        return {"name": name, "point": point}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        score = result.get("score") if result and "error" not in result else None
        self._method.learn(*self._in_flight.pop(trial_id), score)

    def save(self, checkpoint_path: str) -> None:
        """Nothing, for the same reason."""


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
        """Only Optuna does."""


class _Grid(_Random):
    """Shuffled, so that a budget that ends early leaves no corner out."""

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

        # Told of a failure as such, Optuna would learn nothing from it and try the same again.
        score = -math.inf if score is None else score
        if number in self._asked:
            self._study.tell(self._asked.pop(number), score)
        elif number or self.space.holds_start:  # it would refuse a start outside its space
            trial = create_trial(params=point, distributions=self._distributions, value=score)
            self._study.add_trial(trial)
