"""The games that a team is scored on."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from rollyard.environment.episode_order import Trace
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.tracing import trace_game
from rollyard.tasks.multi_agent.matches import Lineup, Played, play
from rollyard.tasks.scoring_envs import LONGEST_EPISODE, ScoringEnvs

Found = TypeVar("Found")


class GameEnvs(ScoringEnvs[GameBatch]):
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
        play_all: Callable[[GameBatch, int], tuple[Played, Found]],
    ) -> tuple[Played, Found]:
        """`play_all(envs, step bound)` has `lineup` play the seeds, and may be called again."""

        def length_of(envs: GameBatch, seed: int) -> int | None:
            played = play(envs, lineup, [seed], LONGEST_EPISODE)
            return None if played.cut[0] else int(played.lengths[0])

        def cut_in(result: tuple[Played, Found]) -> np.ndarray:
            return result[0].cut

        return self.play(seeds, play_all, cut_in, length_of)

    def _trace(
        self, envs: GameBatch, seed: int, action_seed: int, steps: int, row: int = 0
    ) -> Trace:
        return trace_game(envs, seed, action_seed, steps, row)
