"""The score of a team: the mean return of its agents, and against opponents from every seat."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.config.agents import RANDOM, is_rule
from rollyard.config.goals import INFO, LENGTH, RETURN
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.scores import Score
from rollyard.environment.episode_order import DecidedBy, EpisodeOrder
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.policy.rules import Rule
from rollyard.seeds import Episodes, episode_seeds
from rollyard.tasks.multi_agent.matches import Lineup, Played, Seat, mean_return, outcome
from rollyard.tasks.multi_agent.players import Contestant, contestant_named
from rollyard.tasks.multi_agent.roster import Roster
from rollyard.tasks.multi_agent.scoring_envs import GameEnvs
from rollyard.tasks.single_agent.measures import (
    CUT,
    WHOLE_EPISODES,
    Measured,
    missing_key,
    require_finite,
)
from rollyard.tasks.single_agent.score import objective_score

_BY_SEED = EpisodeOrder()


@dataclass(frozen=True)
class Result:
    """Arrays are [seats, rounds, ...]."""

    seats: list[Seat]
    played: Played
    returns: np.ndarray
    agent_means: dict[str, float]
    measured: Measured  # its episodes take the seats in turn

    @property
    def by_round(self) -> np.ndarray:
        """Independent samples of the score, since each round has every seat once."""
        means: np.ndarray = self.returns.mean(axis=0)
        return means


class Scorer:
    """It has loaded the experiment's fixed agents, its opponent and its baseline."""

    def __init__(self, experiment: Experiment) -> None:
        assert experiment.agents is not None
        self._experiment, self._settings = experiment, experiment.evaluation
        keys = dict.fromkeys(experiment.agents.fixed.values(), "agents.fixed")
        keys[self._settings.opponent or RANDOM] = "evaluation.opponent"
        self._objective = objective = experiment.objective
        self._reads_steps = bool(objective.info_keys or objective.functions)
        self._named = {name: contestant_named(name, key) for name, key in keys.items()}

    @property
    def needs_plain_envs(self) -> bool:
        """A compiled batch keeps nothing that a rule or an objective could look at."""
        return self._reads_steps or any(isinstance(each, Rule) for each in self._named.values())

    def fixed(self, roster: Roster) -> Lineup:
        return {agent: self._named[name] for agent, name in roster.fixed.items()}

    def seats(
        self, roster: Roster, purpose: Episodes, episodes: int, order: EpisodeOrder = _BY_SEED
    ) -> list[Seat]:
        """`episodes` is rounded up, so that each seat has as many."""
        opponent, fixed = self._settings.opponent, self.fixed(roster)
        if opponent is not None and not roster.is_competitive:
            raise InputError(
                "evaluation.opponent: all the agents are on one side, so there is nobody for it to "
                "play. Leave it out, or say who competes in agents.sides."
            )
        sides = [side for side in roster.sides if not fixed.keys() >= set(side)]
        rounds = max(-(-episodes // len(sides)), min(episodes, 2))
        seeds = episode_seeds(self._experiment.seed, purpose, range(rounds * len(sides)))
        seats = []
        for index, side in enumerate(sides):
            rivals = [agent for each in roster.sides if each is not side for agent in each]
            others = dict.fromkeys(rivals, self._named[opponent or RANDOM])
            others |= {a: each for a, each in fixed.items() if a in side or opponent is None}
            trained = [agent for agent in side if agent not in fixed]
            own = seeds[index :: len(sides)]
            if order.decided_by is DecidedBy.CYCLE:  # each seat meets the same, distinct places
                own = (order.in_laps if purpose is Episodes.RECORDING else order.to_score)(
                    seeds[:rounds]
                )
            seats.append(Seat(trained, others, own))
        return seats

    def play(self, games: GameEnvs, seats: list[Seat], contestant: Contestant) -> Result:
        each, measures = zip(
            *(self._play_seat(games, seat, contestant) for seat in seats), strict=True
        )
        envs, played = games.envs, Played._make(map(np.stack, zip(*each, strict=True)))
        returns = [
            mean_return(table, [envs.places[agent] for agent in seat.agents])
            for seat, table in zip(seats, played.returns, strict=True)
        ]
        means = {}
        for agent in envs.spaces:
            # A trained agent counts only where it was the contestant's.
            own = [index for index, seat in enumerate(seats) if agent in seat.agents]
            column = played.returns[own or slice(None), :, envs.places[agent]]
            if not np.isnan(column).all():
                means[agent] = float(np.nanmean(column))
        columns = {RETURN: np.stack(returns), LENGTH: played.lengths, CUT: played.cut}
        for name in dict.fromkeys(name for own in measures for name in own):
            columns[name] = np.stack([own.get(name, np.zeros(len(returns[0]))) for own in measures])
        measured = Measured({name: c.T.ravel() for name, c in columns.items()}, self._objective)
        return Result(seats, played, columns[RETURN], means, measured)

    def check_objective(self, envs: GameBatch, roster: Roster) -> None:
        """Try it on random actions. A key that `info` never has would make all policies tie."""
        if self._reads_steps:
            from rollyard.tasks.multi_agent.steps import measures_in, play_with_steps  # pandas

            seen = set[str]()
            for seat in self.seats(roster, Episodes.REPORT, WHOLE_EPISODES):
                _, table = play_with_steps(envs, seat, None, self._settings.max_steps)
                seen.update(measures_in(table, seat, self._objective))
            if missing := {INFO + key for key in self._objective.info_keys} - seen:
                raise missing_key(min(missing), [name for name in seen if name.startswith(INFO)])

    def _play_seat(
        self, games: GameEnvs, seat: Seat, contestant: Contestant
    ) -> tuple[Played, dict[str, np.ndarray]]:
        if not self._reads_steps:
            return games.played_by(seat.lineup(contestant), seat.seeds), {}
        from rollyard.tasks.multi_agent.steps import measures_in, steps_of_seat  # imports pandas

        played, table = steps_of_seat(games, seat, contestant)
        found = measures_in(table, seat, self._objective)
        zeros = np.zeros(len(seat.seeds))
        found = {INFO + key: zeros for key in self._objective.info_keys} | found
        for index, seed in enumerate(seat.seeds):
            row = {RETURN: 0, LENGTH: 0} | {name: column[index] for name, column in found.items()}
            require_finite(row, self._objective, seed)
        return played, found

    def score(
        self, games: GameEnvs, roster: Roster, contestant: Contestant, baseline: str | None
    ) -> Score:
        seats = self.seats(roster, Episodes.REPORT, self._settings.episodes, games.order)
        result, random = self.play(games, seats, contestant), self.play(games, seats, None)
        envs, interval = games.envs, games.interval
        columns = {"seed": np.array([seat.seeds for seat in seats])} | result.measured.columns
        facts: dict[str, Any] = {}
        if roster.is_competitive:
            outcomes = _outcomes(envs, roster, result)
            names = np.array([", ".join(seat.agents) for seat in seats])
            columns["seat"] = np.broadcast_to(names[:, None], outcomes.shape)
            columns["outcome"] = np.array(["loss", "draw", "win"])[(2 * outcomes).astype(int)]
            counts = (int((outcomes == value).sum()) for value in (1, 0.5, 0))
            facts = dict(zip(("wins", "draws", "losses"), counts, strict=True))
            facts["opponent"] = self._opponent_text(roster)
        for agent in envs.spaces:
            columns[f"return.{agent}"] = result.played.returns[..., envs.places[agent]]
        columns["random_return"] = random.returns
        rival = None if baseline is None else self.play(games, seats, Rule(baseline))
        if not self._objective.is_the_return:
            to_beat = None if rival is None else rival.measured
            facts["objective"] = objective_score(result.measured, to_beat)
        if rival is not None:
            columns |= {f"baseline_{name}": each for name, each in rival.measured.columns.items()}
            facts["baseline_return_mean"] = float(rival.returns.mean())
            facts["lead_over_baseline_ci95"] = interval(result.by_round - rival.by_round)
        table = {name: column.T.ravel().tolist() for name, column in columns.items()}
        return Score(
            episodes=result.returns.size,
            return_mean=float(result.returns.mean()),
            return_ci95=interval(result.by_round),
            random_return_mean=float(random.returns.mean()),
            episode_length_mean=float(result.played.lengths.mean()),
            episodes_cut=int(result.played.cut.sum()),
            sampled=contestant is not None and contestant.sampled,
            agent_return_means=result.agent_means,
            remarks=games.remarks(len(result.by_round)),
            **facts,
            _details={"table": {"episode": list(range(result.returns.size))} | table},
        )

    def _opponent_text(self, roster: Roster) -> str:
        names = [self._settings.opponent or RANDOM]
        if self._settings.opponent is None:
            own = roster.trained_sides
            rivals = [a for side in roster.sides if own[0][0] not in side or own[1:] for a in side]
            names = [roster.fixed.get(agent, RANDOM) for agent in rivals]
        short = (Path(name).name if is_rule(name) else name for name in dict.fromkeys(names))
        return " and ".join(short)


def _outcomes(envs: GameBatch, roster: Roster, result: Result) -> np.ndarray:
    """A side wins if the mean return of its agents is above that of every other side."""
    places = [[envs.places[agent] for agent in side] for side in roster.sides]
    rows = []
    for seat, returns in zip(result.seats, result.played.returns, strict=True):
        own = next(index for index, side in enumerate(roster.sides) if seat.agents[0] in side)
        means = np.stack([mean_return(returns, side) for side in places])
        rows.append(outcome(means[own], np.delete(means, own, axis=0).max(axis=0)))
    return np.stack(rows)
