"""The task of several agents in an env."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.core.records import Checked, Evaluation, Plan
from rollyard.core.scores import Score, details_of
from rollyard.environment.checks.game_survey import survey
from rollyard.environment.checks.survey import Survey
from rollyard.environment.loading.separate_process import call_in_new_process
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.recipe import users_code
from rollyard.policy.rules import Rule
from rollyard.policy.team import Team
from rollyard.reports.statistics import mean_interval
from rollyard.seeds import Episodes, global_generators_seeded
from rollyard.tasks.env.measures import is_clearly_better
from rollyard.tasks.env.multi import preflight
from rollyard.tasks.env.multi.findings import with_findings
from rollyard.tasks.env.multi.matches import outcome_counts, play
from rollyard.tasks.env.multi.roster import Roster
from rollyard.tasks.env.multi.score import SeatResults, TeamScorer
from rollyard.tasks.env.multi.score_part import agent_metrics
from rollyard.tasks.env.multi.scoring_envs import GameEnvs, duel
from rollyard.tasks.env.score import as_evaluation, as_periodic_evaluation, judged_with_caution
from rollyard.tasks.env.scoring_envs import MAX_COMPILED_ENVS
from rollyard.tasks.env.task import EnvTask
from rollyard.tasks.env.video import MAX_FRAMES, frames_into, making_a_rendering_env

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.tasks.env.recording import Recording

# The first evaluated team from each of this many parts of the run is kept, to play the others.
_VERSIONS, _VERSIONS_DIR = 4, "versions"
_LEAST_EPISODES_TO_CHOOSE_SAMPLING = 40


class MultiAgentTask(EnvTask[GameSource]):
    _source_class = GameSource

    def __init__(self, experiment: Experiment, factory: Any = None) -> None:
        super().__init__(experiment, factory)
        self._open: tuple[GameEnvs, TeamScorer] | None = None
        self._versions: list[Team] = []

    def save(self, folder: Path) -> None:
        for team in self._versions:
            team.save(folder / _VERSIONS_DIR / str(team.env_steps))

    def load(self, folder: Path) -> None:
        self._versions = []
        for each in sorted(folder.glob(f"{_VERSIONS_DIR}/*"), key=lambda path: int(path.name)):
            self._keep_version(Team.load(each))

    def close(self) -> None:
        if self._open is not None:
            self._open[0].close()

    def score(self, policy: Policy) -> Score:
        """With the results between this team and its earlier versions, if it has any."""
        score = super().score(policy)
        earlier = [team for team in self._versions if team.env_steps != policy.env_steps]
        if not earlier:
            return score
        teams = sorted([*earlier, policy], key=lambda team: team.env_steps)
        results = self.tournament(teams, self._settings.episodes // 10)
        versions = {"env_steps": [team.env_steps for team in teams], "results": results.tolist()}
        return replace(score, details=details_of(score) | {"versions": versions})

    def tournament(self, teams: Sequence[Policy], rounds: int) -> np.ndarray:
        """[teams, teams, 3]: the rounds that the first won, drew and lost against the second."""
        rounds = max(rounds, 2)
        results = np.zeros((len(teams), len(teams), 3), np.int64)
        with users_code(self.experiment), self._plain_games(self._scored_source(), rounds) as games:
            if len(games.roster.trained_sides) < 2:
                return results
            seeds, fixed = games.seeds(rounds), TeamScorer(self.experiment).fixed(games.roster)
            for one, other in itertools.combinations(range(len(teams)), 2):
                outcomes = duel(games, seeds, fixed, (teams[one], teams[other]))
                results[one, other] = outcome_counts(outcomes)
                results[other, one] = results[one, other, ::-1]
        return results

    def quick_score(self, policy: Policy) -> Evaluation:
        """The policy alone, on the env's fastest version."""
        episodes = self._settings.episodes
        games, scorer = self._fastest_games(episodes, Episodes.REPORT)
        with contextlib.closing(games):
            seats = scorer.seats(games.roster, Episodes.REPORT, episodes, games.order)
            return as_evaluation(policy, scorer.play(games, seats, policy).measured, "search")

    def record(
        self, policy: Policy, episodes: int, folder: Path, sample: bool | None
    ) -> "Recording":
        import pyarrow as pa

        from rollyard.tasks.env.recording import FILE_NAME, Recording, writing_into

        with writing_into(folder) as append:
            table, mean = self._steps(policy.with_sampling(sample), Episodes.RECORDING, episodes)
            append(pa.Table.from_pandas(table, preserve_index=False))
        counts, agents = (table["episode"].nunique(), len(table)), tuple(table["agent"].unique())
        return Recording((folder / FILE_NAME).resolve(), *counts, mean, agents)

    def _check(self, plan: Plan) -> Checked:
        arguments = self.experiment, self.factory, plan, True
        if plan.is_debugged:
            return preflight.check_here(*arguments)
        return call_in_new_process(str(self.experiment.env), preflight.check_here, *arguments)

    def _survey(self) -> Survey:
        return call_in_new_process(str(self.experiment.env), _survey, self.experiment)

    def _with_findings(self) -> tuple[Self, GameSource]:
        experiment, _ = with_findings(self.experiment, self._scored_source())
        task = type(self)(experiment, self.factory)
        return task, task._scored_source()

    def _open_envs(self) -> str:
        return self._opened()[0].envs.kind

    def _play_periodic(self, policy: Team, training_return: float | None) -> Evaluation:
        """Against random opponents a later team is preferred unless it is clearly worse.

        The highest return there goes to a reckless player as often as to a strong one.
        """
        played, _, agent_means = self._play_to_choose(policy, self._settings.periodic_episodes)
        margin, is_self_play = 0.0, played.seats > 1
        if is_self_play:
            self._keep_version(policy)
        if is_self_play and self._settings.opponent is None and len(played.returns_by_round) > 1:
            low, high = mean_interval(played.values.reshape(-1, played.seats).mean(axis=1))
            margin = high - low
        cost, metrics = int(played.lengths.sum()), agent_metrics(agent_means, "eval/")
        evaluation = as_periodic_evaluation(policy, played, cost, margin, metrics)
        return judged_with_caution(
            evaluation,
            played,
            self.experiment,
            lambda count: self._play_to_choose(policy, count)[0],
        )

    def _is_better_sampled(self, best: Evaluation, training_return: float | None) -> bool:
        episodes = max(self._settings.periodic_episodes, _LEAST_EPISODES_TO_CHOOSE_SAMPLING)
        episodes = max(min(episodes, self._settings.episodes), 2)
        greedy, sampled = (
            self._play_to_choose(best.policy.with_sampling(each), episodes).measured
            for each in (False, True)
        )
        return is_clearly_better(sampled, greedy)

    def _score_on(self, player: Policy | Rule, source: GameSource, is_in_a_run: bool) -> Score:
        with self._plain_games(source, self._settings.episodes) as games:
            return TeamScorer(self.experiment).score(games, player)

    def _steps_of(self, player: Policy | Rule, episodes: int) -> "pd.DataFrame":
        return self._steps(player, Episodes.REPORT, episodes)[0]

    def _record_video(self, policy: Policy, source: GameSource, file: Path) -> None:
        with making_a_rendering_env(file):
            source = source.with_settings(render_mode="rgb_array")
            game = source.game()
        with contextlib.closing(source.plain_batch(game, 1)) as envs:
            roster = Roster.of(envs.spaces, source.agents)
            seat, *_ = TeamScorer(self.experiment).seats(roster, Episodes.REPORT, 1)
            with (
                frames_into(file, game.env) as record_frame,
                global_generators_seeded(seat.seeds[0], Episodes.REPORT),
            ):
                lineup, envs.at_last_step = seat.lineup(policy), record_frame
                play(envs, lineup, seat.seeds[:1], MAX_FRAMES, before_step=lambda _: record_frame())

    def _keep_version(self, team: Team) -> None:
        def part_of(each: Team) -> int:
            return _VERSIONS * each.env_steps // self.experiment.steps

        if part_of(team) < _VERSIONS and part_of(team) not in map(part_of, self._versions):
            self._versions.append(team)

    def _play_to_choose(self, policy: Policy, episodes: int) -> SeatResults:
        games, scorer = self._opened()
        seats = scorer.seats(games.roster, Episodes.SELECTION, episodes, games.order)
        return scorer.play(games, seats, policy)

    def _opened(self) -> tuple[GameEnvs, TeamScorer]:
        """The games stay open for the next evaluation."""
        if self._open is None:
            self._open = self._fastest_games(self._settings.periodic_episodes, Episodes.SELECTION)
        return self._open

    def _fastest_games(self, size: int, purpose: Episodes) -> tuple[GameEnvs, TeamScorer]:
        scorer, size = TeamScorer(self.experiment), min(size, MAX_COMPILED_ENVS)
        source = self._scored_source().beside_training(self.experiment)
        return GameEnvs(source, size, self.experiment, purpose, scorer.needs_plain_envs), scorer

    def _plain_games(
        self, source: GameSource, size: int, purpose: Episodes = Episodes.REPORT
    ) -> contextlib.closing[GameEnvs]:
        return contextlib.closing(GameEnvs(source, size, self.experiment, purpose, is_plain=True))

    def _steps(
        self, player: Policy | Rule, purpose: Episodes, episodes: int
    ) -> tuple["pd.DataFrame", float]:
        from rollyard.tasks.env.multi.steps import steps_table  # imports pandas

        for_a_dataset = purpose == Episodes.RECORDING
        with (
            self._outside_a_run() as (task, source),
            task._plain_games(source, episodes, purpose) as games,
        ):
            if for_a_dataset and any(group.encoder.images for group in games.envs.groups):
                raise InputError("This env has images, which a dataset does not hold.")
            seats = TeamScorer(task.experiment).seats(games.roster, purpose, episodes, games.order)
            seats = [
                seat._replace(seeds=seat.seeds[: len(range(index, episodes, len(seats)))])
                for index, seat in enumerate(seats[:episodes])
            ]
            return steps_table(games, seats, player, for_a_dataset)


def _survey(experiment: Experiment) -> Survey:
    with users_code(experiment):
        return survey(GameSource.of(experiment))
