"""The games that a team is scored on."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.core.scores import Interval
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.source import GameSource
from rollyard.reports.statistics import mean_interval
from rollyard.seeds import Episodes
from rollyard.tasks.env.measures import Played
from rollyard.tasks.env.multi.matches import Lineup, mean_return, outcome, play
from rollyard.tasks.env.multi.players import Contestant
from rollyard.tasks.env.multi.roster import Roster
from rollyard.tasks.env.scoring_envs import MAX_PARALLEL_ENVS, ScoringEnvs

Extra = TypeVar("Extra")


class GameEnvs(ScoringEnvs[GameBatch]):
    def __init__(
        self,
        source: GameSource,
        size: int,
        experiment: Experiment,
        purpose: Episodes,
        is_plain: bool,
    ) -> None:
        """The copies are the env as its author wrote it if `is_plain`, or its fastest version."""
        source, self._agents = source.for_whole_episodes(), source.agents

        def open_batch(size: int) -> GameBatch:
            in_python = min(size, experiment.num_envs, MAX_PARALLEL_ENVS)
            if is_plain:
                return source.plain_batch(source.game(), in_python)
            return source.fastest_batch(source.game(), size, most_in_python=in_python)

        max_steps = experiment.evaluation.max_steps
        super().__init__(open_batch, size, experiment.seed, purpose, max_steps, source.is_standard)

    @cached_property
    def roster(self) -> Roster:
        return Roster.of(self.envs.spaces, self._agents)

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


def duel(
    games: GameEnvs, seeds: Sequence[int], fixed: Lineup, contestants: tuple[Contestant, Contestant]
) -> np.ndarray:
    """The first contestant's `outcome` in the round of each seed.

    In a round, each of the two plays every side on the same seed while the other plays the rest,
    and the one with the higher total wins. So neither the luck of a seed nor a stronger side
    decides. Where all rounds are the same game, each agent's first action is drawn at random.
    """
    sides, envs = games.roster.trained_sides, games.envs

    def totals(has_random_openings: bool) -> tuple[np.ndarray, list[Played]]:
        sums, played = np.zeros((2, len(seeds))), dict[tuple[int, ...], Played]()
        for alone in range(2):
            for side in sides:
                who = tuple(alone if each is side else 1 - alone for each in sides)
                if who not in played:  # with two sides, one game serves both contestants
                    seats = zip(sides, who, strict=True)
                    lineup = {agent: contestants[one] for each, one in seats for agent in each}
                    played[who] = games.played_by({**fixed, **lineup}, seeds, has_random_openings)
                sums[alone] += mean_return(played[who].returns, [envs.places[a] for a in side])
        return sums, list(played.values())

    sums, played = totals(has_random_openings=False)
    repeats = all(
        np.ptp(np.nan_to_num(part), axis=0).max() == 0 for each in played for part in each[:2]
    )
    if repeats and min(each.lengths[0] for each in played) > len(envs.agents):
        sums, _ = totals(has_random_openings=True)
    return outcome(*sums)
