"""Tune's searchers on the unit cube. The starting settings come first, and a deadline ends them."""

import math
from typing import Any

from ray import tune
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher
from ray.tune.search.optuna import OptunaSearch

from rollyard.environment.seeds import Draws, generator
from rollyard.experiment.schema import Search
from rollyard.experiment.space import Space
from rollyard.sweep.deadline import Deadline
from rollyard.sweep.population import Founders


def domains(space: Space) -> dict[str, Any]:
    return {
        axis: tune.uniform(0, 1) if dimension.is_ordered else tune.choice(list(dimension.options))
        for axis, dimension in space.axes.items()
    }


def searcher_for(search: Search, space: Space, seed: int, at_once: int, deadline: Deadline) -> Any:
    assert search.trials is not None
    rng = generator(seed, Draws.SEARCH)
    if search.method == "optuna":
        optuna = _Optuna(space, search.trials, int(rng.integers(2**31)), deadline)
        return ConcurrencyLimiter(optuna, at_once)
    points = [space.start]
    if search.method == "grid":  # shuffled, so that a budget that ends early leaves no corner out
        grid = space.grid()
        points += [grid[index] for index in rng.permutation(len(grid))[: search.trials - 1]]
    presets = [{"point": point} for point in points]
    if search.is_population:
        return Founders(search.trials, points_to_evaluate=presets, random_state=rng)
    return _Variants(deadline, points_to_evaluate=presets, max_concurrent=at_once, random_state=rng)


class _Variants(BasicVariantGenerator):
    def __init__(self, deadline: Deadline, **settings: Any) -> None:
        super().__init__(**settings)
        self.deadline, self.has_begun = deadline, False

    def next_trial(self) -> Any:
        if self.has_begun and self.deadline.has_passed:
            self.set_finished()
        self.has_begun = True
        return super().next_trial()


class _Optuna(OptunaSearch):
    def __init__(self, space: Space, trials: int, seed: int, deadline: Deadline) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=min(max(trials // 4, 4), 20)
        )
        super().__init__(metric="score", mode="max", sampler=sampler)
        self.start, self.holds_start, self.deadline = space.start, space.holds_start, deadline
        self.start_id: str | None = None

    def suggest(self, trial_id: str) -> Any:
        if self.start_id is None:  # Optuna would refuse a start that lies outside its space
            self.start_id = trial_id
            return {"point": self.start}
        return Searcher.FINISHED if self.deadline.has_passed else super().suggest(trial_id)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Nothing: Optuna would keep every one, and the pruning is Tune's."""

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        # Told of a failure as such, Optuna would learn nothing from it and try the same again.
        score = result.get("score", -math.inf) if result and "error" not in result else -math.inf
        if trial_id != self.start_id:
            super().on_trial_complete(trial_id, {"score": score})
        elif self.holds_start:
            self.add_evaluated_point(
                {f"point/{axis}": at for axis, at in self.start.items()}, score
            )
