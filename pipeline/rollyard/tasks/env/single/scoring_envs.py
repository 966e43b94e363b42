"""The envs that one agent is scored on."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from rollyard.config.goals import Objective
from rollyard.config.schema import Experiment
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.loading.normalizing_wrappers import has_normalizer
from rollyard.environment.source import EnvSource
from rollyard.seeds import Episodes
from rollyard.tasks.env.measures import CUT, Measured, Played
from rollyard.tasks.env.scoring_envs import MAX_PARALLEL_ENVS, ScoringEnvs
from rollyard.tasks.env.single.episodes import Decide, play
from rollyard.tasks.env.single.examples import Examples
from rollyard.tasks.env.single.measures import measure

THE_RETURN = Objective()

# It gives a player's way of acting in these envs, from the start of the player's random numbers.
PlayerFactory = Callable[[EnvBatch], Decide]


class AgentEnvs(ScoringEnvs[EnvBatch]):
    @classmethod
    def to_report(
        cls,
        source: EnvSource,
        size: int,
        seed: int,
        max_steps: int | None = None,
        are_looked_at: bool = False,
        purpose: Episodes = Episodes.REPORT,
    ) -> "AgentEnvs":
        """The plain env. Copies that `are_looked_at`, as by a rule, must be in this process."""
        (source, is_trusted), size = _to_score_on(source), min(size, MAX_PARALLEL_ENVS)
        open_batch = source.plain_batch if are_looked_at else source.array_batch
        return cls(open_batch, size, seed, purpose, max_steps, is_trusted)

    @classmethod
    def to_choose(
        cls, source: EnvSource, size: int, experiment: Experiment, purpose: Episodes
    ) -> "AgentEnvs":
        """The env's fastest version that gives what the objective and any options read."""
        (source, is_trusted), objective = _to_score_on(source), experiment.objective

        def open_batch(size: int) -> EnvBatch:
            in_python = min(size, experiment.num_envs, MAX_PARALLEL_ENVS)
            if experiment.options:
                return source.plain_batch(in_python)
            if objective.functions:
                return source.array_batch(in_python)
            reading = replace(source.reading, cost_keys=objective.info_keys)
            return replace(source, reading=reading).fastest_batch(
                size, in_python, not objective.info_keys
            )

        max_steps = experiment.evaluation.max_steps
        return cls(open_batch, size, experiment.seed, purpose, max_steps, is_trusted)

    def measure(
        self,
        player: PlayerFactory,
        seeds: Sequence[int],
        objective: Objective = THE_RETURN,
        info_keys: Sequence[str] | None = (),
        examples: Examples | None = None,
    ) -> Measured:
        def play_all(envs: EnvBatch, max_steps: int) -> Measured:
            on_episode = None if examples is None else examples.start()
            return measure(envs, player(envs), seeds, max_steps, objective, info_keys, on_episode)

        def play_one(envs: EnvBatch, seed: int, max_steps: int) -> Played:
            return play(envs, player(envs), [seed], max_steps)

        return self.play(seeds, play_all, lambda played: played.columns[CUT], play_one)

    def step_bound_for(self, player: PlayerFactory, seeds: Sequence[int]) -> int:
        """For a caller that can play its episodes only once."""
        if self._may_be_longer and self.envs.time_limit is None:
            self.measure(player, seeds[:1])
        return self.step_bound


def _to_score_on(source: EnvSource) -> tuple[EnvSource, bool]:
    """The source of the copies, and whether it is known that nothing can be found out about them.

    Running statistics that the user keeps make every episode differ, and settle only with use.
    """
    if source.keeps_normalizers and not source.is_isolated:
        with contextlib.closing(source.batch_of(source.make())) as envs:
            if has_normalizer(envs.env):
                return source, True
    return source.for_whole_episodes(), source.is_standard
