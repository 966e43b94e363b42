"""The task of several agents: when a team is evaluated, how it acts, and its score."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rollyard.config.layers import overlay
from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError, ProcessLostError, RollyardError
from rollyard.core.policy import Policy
from rollyard.core.records import Checked, Evaluation, Plan
from rollyard.core.scores import Score, agent_metrics, details_of
from rollyard.environment.checks.survey import Survey
from rollyard.environment.loading.separate_process import call_in_new_process
from rollyard.environment.loading.worker_indices import take_worker_indices
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.multi_agent.survey import survey
from rollyard.environment.recipe import users_code
from rollyard.environment.report import never_counted
from rollyard.policy.rules import Rule
from rollyard.policy.team import Team
from rollyard.reports.statistics import mean_interval
from rollyard.seeds import Episodes, global_generators_seeded
from rollyard.storage.journal import Event, series
from rollyard.tasks.env_task import EnvTask
from rollyard.tasks.multi_agent import preflight
from rollyard.tasks.multi_agent.findings import with_findings
from rollyard.tasks.multi_agent.matches import Lineup, Played, duel, play
from rollyard.tasks.multi_agent.players import Contestant
from rollyard.tasks.multi_agent.roster import Roster
from rollyard.tasks.multi_agent.score import Result, Scorer
from rollyard.tasks.multi_agent.scoring_envs import GameEnvs
from rollyard.tasks.single_agent.score import (
    as_evaluation,
    is_clearly_better,
)
from rollyard.tasks.single_agent.scoring_envs import MAX_PARALLEL_ENVS
from rollyard.tasks.video import MAX_FRAMES, frames_into, making_a_rendering_env

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.tasks.recording import Recording

_MAX_COMPILED_ENVS = 256
# The first evaluated team from each of this many parts of the run is kept, to play the others.
_VERSIONS, _VERSIONS_DIR = 4, "versions"
_LEAST_EPISODES_TO_CHOOSE_SAMPLING = 40


class MultiAgentTask(EnvTask):
    """Every periodic evaluation plays the same seeds, to reduce the variance between them."""

    def __init__(self, experiment: Experiment, factory: Any = None) -> None:
        super().__init__(experiment, factory)
        self._settings = experiment.evaluation
        self._open: tuple[GameEnvs, Roster, Scorer] | None = None
        self._versions: list[Team] = []

    def check(self, plan: Plan) -> Checked:
        arguments = self.experiment, self.factory, plan, True
        if plan.is_debugged:
            return preflight.check_here(*arguments)
        return call_in_new_process(str(self.experiment.env), preflight.check_here, *arguments)

    def survey(self) -> Survey:
        return call_in_new_process(str(self.experiment.env), _survey, self.experiment)

    def open(self) -> dict[str, str]:
        take_worker_indices(self.experiment)
        self._env_kind = self._opened()[0].envs.kind
        return {"env_kind": self._env_kind}

    def evaluate(self, policy: Policy, training_return: float | None = None) -> Evaluation:
        """Against random opponents a later team is preferred unless it is clearly worse.

        The highest return there goes to a reckless player as often as to a strong one.
        """
        assert isinstance(policy, Team)
        if self._settings.actions != "auto":
            policy = policy.with_sampling(self._settings.actions == "sampled")
        result = self._play_to_choose(policy, self._settings.periodic_episodes)
        margin, is_self_play = 0.0, len(result.seats) > 1
        if is_self_play:
            self._keep_version(policy)
        if is_self_play and self._settings.opponent is None and len(result.by_round) > 1:
            values = result.measured.values.reshape(-1, len(result.seats))
            low, high = mean_interval(values.mean(axis=1))
            margin = high - low
        metrics = agent_metrics(result.agent_means, "eval/") | {
            "eval/return_std": float(result.returns.std()),
            "eval/episode_length_mean": float(result.played.lengths.mean()),
        }
        found, cost = as_evaluation(policy, result.measured, "eval"), result.played.lengths.sum()
        return replace(found, metrics=metrics | found.metrics, cost=int(cost), margin=margin)

    def final_policy(self, best: Evaluation, training_return: float | None) -> Policy:
        """It samples its actions only if that is clearly better than being greedy."""
        if self._settings.actions != "auto" or not self.experiment.spec.can_sample:
            return best.policy
        episodes = max(self._settings.periodic_episodes, _LEAST_EPISODES_TO_CHOOSE_SAMPLING)
        episodes = max(min(episodes, self._settings.episodes), 2)
        greedy, sampled = (
            self._play_to_choose(best.policy.with_sampling(each), episodes).measured
            for each in (False, True)
        )
        return best.policy.with_sampling(is_clearly_better(sampled, greedy))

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
        score = self._score_as_set(policy, self._settings.baseline)
        earlier = [team for team in self._versions if team.env_steps != policy.env_steps]
        if not earlier:
            return score
        teams = sorted([*earlier, policy], key=lambda team: team.env_steps)
        results = self.tournament(teams, self._settings.episodes // 10)
        versions = {"env_steps": [team.env_steps for team in teams], "results": results.tolist()}
        return replace(score, _details=details_of(score) | {"versions": versions})

    def quick_score(self, policy: Policy) -> Evaluation:
        games, roster, scorer = self._to_choose(self._settings.episodes, Episodes.REPORT)
        with contextlib.closing(games):
            seats = scorer.seats(roster, Episodes.REPORT, self._settings.episodes, games.order)
            return as_evaluation(policy, scorer.play(games, seats, policy).measured, "search")

    def score_stored(self, policy: Policy, video: Path | None = None) -> Score:
        with self._outside_a_run() as task:
            if video is not None:
                task.record_video(policy, video)
            return task._score_as_set(policy, self._settings.baseline)

    def score_rule(self, rule: Rule) -> Score:
        baseline = self._settings.baseline
        with self._outside_a_run() as task:  # a rule is not its own rival
            return task._score_as_set(rule, None if baseline == rule.given else baseline)

    def tournament(self, teams: Sequence[Policy], rounds: int) -> np.ndarray:
        """[teams, teams, 3]: the rounds that the first won, drew and lost against the second."""
        rounds = max(rounds, 2)
        results = np.zeros((len(teams), len(teams), 3), np.int64)
        with users_code(self.experiment), self._plain_games(rounds) as (games, roster, scorer):
            if len(roster.trained_sides) < 2:
                return results
            seeds = games.seeds(rounds)

            def play_lineup(lineup: Lineup, has_random_openings: bool) -> Played:
                return games.played_by(lineup, seeds, has_random_openings)

            for one, other in itertools.combinations(range(len(teams)), 2):
                pair, fixed = (teams[one], teams[other]), scorer.fixed(roster)
                outcomes = duel(games.envs, play_lineup, roster, fixed, pair, len(seeds))
                results[one, other] = [(outcomes == value).sum() for value in (1, 0.5, 0)]
                results[other, one] = results[one, other, ::-1]
        return results

    def steps_of(self, player: Policy | Rule, episodes: int) -> "pd.DataFrame":
        return self._steps(player, Episodes.REPORT, episodes)[0]

    def record(
        self, policy: Policy, episodes: int, folder: Path, sample: bool | None
    ) -> "Recording":
        import pyarrow as pa

        from rollyard.tasks.recording import FILE_NAME, Recording, writing_into

        with writing_into(folder) as append:
            table, mean = self._steps(policy.with_sampling(sample), Episodes.RECORDING, episodes)
            append(pa.Table.from_pandas(table, preserve_index=False))
        counts = table["episode"].nunique(), len(table)
        return Recording(
            (folder / FILE_NAME).resolve(), *counts, mean, tuple(table["agent"].unique())
        )

    def record_video(self, policy: Policy, file: Path) -> None:
        """The first of the episodes that `score` plays."""
        with making_a_rendering_env(file):
            source = self._scored_source().with_settings(render_mode="rgb_array")
            game = source.game()
        with contextlib.closing(source.plain_batch(game, 1)) as envs:
            seat, *_ = Scorer(self.experiment).seats(self._roster_of(envs), Episodes.REPORT, 1)
            with (
                frames_into(file, game.env) as record_frame,
                global_generators_seeded(seat.seeds[0], Episodes.REPORT),
            ):
                lineup, envs.at_last_step = seat.lineup(policy), record_frame
                play(envs, lineup, seat.seeds[:1], MAX_FRAMES, before_step=lambda _: record_frame())

    def warnings(self, events: list[Event]) -> list[str]:
        keys = self.experiment.info_metrics
        return [never_counted(key) for key in keys if not series(events, f"info/{key}/mean")]

    def _keep_version(self, team: Team) -> None:
        def part_of(each: Team) -> int:
            return _VERSIONS * each.env_steps // self.experiment.steps

        if part_of(team) < _VERSIONS and part_of(team) not in map(part_of, self._versions):
            self._versions.append(team)

    def _play_to_choose(self, policy: Policy, episodes: int) -> Result:
        games, roster, scorer = self._opened()
        seats = scorer.seats(roster, Episodes.SELECTION, episodes, games.order)
        return scorer.play(games, seats, policy)

    def _opened(self) -> tuple[GameEnvs, Roster, Scorer]:
        """It stays open for the next time."""
        if self._open is None:
            self._open = self._to_choose(self._settings.periodic_episodes, Episodes.SELECTION)
        return self._open

    def _to_choose(self, size: int, purpose: Episodes) -> tuple[GameEnvs, Roster, Scorer]:
        """The env's fastest version."""
        experiment, scorer = self.experiment, Scorer(self.experiment)
        source = GameSource.of(experiment, self.factory).beside_training(experiment)
        source = source.for_whole_episodes()

        def open_batch(size: int) -> GameBatch:
            in_python = min(size, experiment.num_envs, MAX_PARALLEL_ENVS)
            if scorer.needs_plain_envs:
                return source.plain_batch(source.game(), in_python)
            return source.fastest_batch(source.game(), size, most_in_python=in_python)

        games = self._games(source, open_batch, min(size, _MAX_COMPILED_ENVS), purpose)
        return games, self._roster_of(games.envs), scorer

    @contextlib.contextmanager
    def _plain_games(
        self, size: int, changes: dict[str, Any] | None = None, purpose: Episodes = Episodes.REPORT
    ) -> Iterator[tuple[GameEnvs, Roster, Scorer]]:
        """The scored env as its author wrote it, with any `changes` to its settings."""
        experiment, source = self.experiment, self._scored_source().for_whole_episodes()
        source = replace(source, config=overlay(source.config, changes or {}))
        size = min(size, experiment.num_envs, MAX_PARALLEL_ENVS)
        games = self._games(
            source, lambda size: source.plain_batch(source.game(), size), size, purpose
        )
        with contextlib.closing(games):
            yield games, self._roster_of(games.envs), Scorer(experiment)

    def _games(
        self,
        source: GameSource,
        open_batch: Callable[[int], GameBatch],
        size: int,
        purpose: Episodes,
    ) -> GameEnvs:
        seed, max_steps = self.experiment.seed, self._settings.max_steps
        return GameEnvs(open_batch, size, seed, purpose, max_steps, source.is_standard)

    def _score_as_set(self, contestant: Contestant, baseline: str | None) -> Score:
        """The score on the scored env and in each scenario, all on the same seeds."""

        def score_with(changes: dict[str, Any]) -> Score:
            with self._plain_games(self._settings.episodes, changes) as (games, roster, scorer):
                return scorer.score(games, roster, contestant, baseline)

        main, scenarios, failed = score_with({}), {}, {}
        for name, changes in self._settings.scenarios.items():
            try:
                scenarios[name] = score_with(changes)
            except ProcessLostError:
                raise
            except RollyardError as error:  # a failed run would rank last, and so change a choice
                failed[name] = scrub(str(error), known_secrets(self.experiment.model_dump()))[
                    -1000:
                ]
        details = details_of(main)
        return replace(main, scenarios=scenarios, failed_scenarios=failed, _details=details)

    def _steps(
        self, player: Contestant, purpose: Episodes, episodes: int
    ) -> tuple["pd.DataFrame", float]:
        from rollyard.tasks.multi_agent.steps import steps_table  # imports pandas

        for_a_dataset = purpose == Episodes.RECORDING
        with (
            self._outside_a_run() as task,
            task._plain_games(episodes, purpose=purpose) as (games, roster, scorer),
        ):
            if for_a_dataset and any(group.encoder.images for group in games.envs.groups):
                raise InputError("This env has images, which a dataset does not hold.")
            seats = scorer.seats(roster, purpose, episodes, games.order)
            seats = [
                seat._replace(seeds=seat.seeds[: len(range(index, episodes, len(seats)))])
                for index, seat in enumerate(seats[:episodes])
            ]
            return steps_table(games, seats, player, for_a_dataset)

    @contextlib.contextmanager
    def _outside_a_run(self) -> Iterator["MultiAgentTask"]:
        """This task, once it is known who plays and who competes."""
        with users_code(self.experiment):
            experiment, _ = with_findings(self.experiment, self._scored_source())
            yield MultiAgentTask(experiment, self.factory)

    def _scored_source(self) -> GameSource:
        return GameSource.of(self.experiment, self.factory).for_evaluation(self.experiment)

    def _roster_of(self, envs: GameBatch) -> Roster:
        assert self.experiment.agents is not None
        return Roster.of(envs.spaces, self.experiment.agents)


def _survey(experiment: Experiment) -> Survey:
    with users_code(experiment):
        return survey(GameSource.of(experiment))
