"""The games that a team is scored on."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.core.scores import Interval
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.multi_agent.tracing import trace_game
from rollyard.reports.statistics import mean_interval
from rollyard.seeds import Episodes
from rollyard.tasks.env.measures import Played
from rollyard.tasks.env.multi.matches import Lineup, play
from rollyard.tasks.env.scoring_envs import MAX_PARALLEL_ENVS, ScoringEnvs

Extra = TypeVar("Extra")


class GameEnvs(ScoringEnvs[GameBatch]):
    _trace = staticmethod(trace_game)

    def __init__(
        self,
        source: GameSource,
        size: int,
        experiment: Experiment,
        purpose: Episodes,
        is_plain: bool,
    ) -> None:
        """The copies are the env as its author wrote it if `is_plain`, or its fastest version."""
        source = source.for_whole_episodes()

        def open_batch(size: int) -> GameBatch:
            in_python = min(size, experiment.num_envs, MAX_PARALLEL_ENVS)
            if is_plain:
                return source.plain_batch(source.game(), in_python)
            return source.fastest_batch(source.game(), size, most_in_python=in_python)

        max_steps = experiment.evaluation.max_steps
        super().__init__(open_batch, size, experiment.seed, purpose, max_steps, source.is_standard)

    def objective_interval(self, samples: np.ndarray) -> Interval:
        """The samples are one for each seat of a round, so `interval` would group them wrongly."""
        return mean_interval(samples)

    def played_by(
        self, lineup: Lineup, seeds: Sequence[int], has_random_openings: bool = False
    ) -> Played:
        def play_all(envs: GameBatch, bound: int) -> tuple[Played, None]:
            return play(envs, lineup, seeds, bound, has_random_openings), None

        return self.watched(lineup, seeds, play_all)[0]

    def watched(
        self,
        lineup: Lineup,
        seeds: Sequence[int],
        play_all: Callable[[GameBatch, int], tuple[Played, Extra]],
    ) -> tuple[Played, Extra]:
        """`play_all(envs, step bound)` has `lineup` play the seeds, and may be called again."""

        def play_one(envs: GameBatch, seed: int, bound: int) -> Played:
            return play(envs, lineup, [seed], bound)

        return self.play(seeds, play_all, lambda result: result[0].cut, play_one)
