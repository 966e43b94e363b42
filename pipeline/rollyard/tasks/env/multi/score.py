"""The score of a team: the mean return of its agents, and against opponents from every seat."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollyard.config.agents import RANDOM, is_rule
from rollyard.config.goals import INFO, LENGTH, RETURN
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.core.scores import Score
from rollyard.environment.episode_order import DecidedBy, EpisodeOrder
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.policy.rules import Rule
from rollyard.seeds import Episodes, episode_seeds
from rollyard.tasks.env.measures import (
    CUT,
    WHOLE_EPISODES,
    Measured,
    Played,
    missing_key,
    require_finite,
)
from rollyard.tasks.env.multi.matches import (
    Lineup,
    Seat,
    mean_return,
    outcome,
    outcome_counts,
)
from rollyard.tasks.env.multi.players import Contestant, contestant_named
from rollyard.tasks.env.multi.roster import Roster
from rollyard.tasks.env.multi.score_part import TeamPart
from rollyard.tasks.env.multi.scoring_envs import GameEnvs
from rollyard.tasks.env.score import as_score

_BY_SEED = EpisodeOrder()


class SeatResults(NamedTuple):
    measured: Measured
    returns: np.ndarray  # [seats, rounds, agents]
    agent_means: dict[str, float]


class TeamScorer:
    """Seats a team beside the experiment's fixed agents and opponent, and scores it."""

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

    def play(self, games: GameEnvs, seats: list[Seat], contestant: Contestant) -> SeatResults:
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
        in_turn = {name: column.T.ravel() for name, column in columns.items()}
        in_turn |= self._objective.chances_from(in_turn)
        return SeatResults(Measured(in_turn, self._objective, len(seats)), played.returns, means)

    def check_objective(self, envs: GameBatch, roster: Roster) -> None:
        """Try it on random actions. A key that `info` never has would make all policies tie."""
        if self._reads_steps:
            from rollyard.tasks.env.multi.steps import measures_in, play_with_steps  # pandas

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
        from rollyard.tasks.env.multi.steps import measures_in, steps_of_seat  # imports pandas

        played, table = steps_of_seat(games, seat, contestant)
        measures = measures_in(table, seat, self._objective)
        zeros = np.zeros(len(seat.seeds))
        measures = {INFO + key: zeros for key in self._objective.info_keys} | measures
        for index, seed in enumerate(seat.seeds):
            row = {RETURN: 0, LENGTH: 0} | {name: each[index] for name, each in measures.items()}
            require_finite(row, self._objective, seed)
        return played, measures

    def score(self, games: GameEnvs, contestant: Policy | Rule) -> Score:
        envs, roster, baseline = games.envs, games.roster, self._settings.baseline
        seats = self.seats(roster, Episodes.REPORT, self._settings.episodes, games.order)
        played, returns, agent_means = self.play(games, seats, contestant)
        random = self.play(games, seats, None).measured
        rival = None if baseline is None else self.play(games, seats, Rule(baseline)).measured
        part, columns = TeamPart(agent_means), {}  # each column is [seats, rounds]
        if roster.is_competitive:
            outcomes = _outcomes(envs, roster, seats, returns)
            names = np.array([", ".join(seat.agents) for seat in seats])
            columns["seat"] = np.broadcast_to(names[:, None], outcomes.shape)
            columns["outcome"] = np.array(["loss", "draw", "win"])[(2 * outcomes).astype(int)]
            part = TeamPart(agent_means, self._opponent_text(roster), *outcome_counts(outcomes))
        columns |= {f"return.{agent}": returns[..., envs.places[agent]] for agent in envs.spaces}
        in_turn = {name: column.T.ravel() for name, column in columns.items()}
        played = replace(played, columns=played.columns | in_turn)
        seeds = np.array([seat.seeds for seat in seats]).T.ravel().tolist()
        return as_score(games, seeds, played, random, rival, sampled=contestant.sampled, part=part)

    def _opponent_text(self, roster: Roster) -> str:
        names = [self._settings.opponent or RANDOM]
        if self._settings.opponent is None:
            own = roster.trained_sides
            rivals = [a for side in roster.sides if own[0][0] not in side or own[1:] for a in side]
            names = [roster.fixed.get(agent, RANDOM) for agent in rivals]
        short = (Path(name).name if is_rule(name) else name for name in dict.fromkeys(names))
        return " and ".join(short)


def _outcomes(
    envs: GameBatch, roster: Roster, seats: list[Seat], by_seat: np.ndarray
) -> np.ndarray:
    """A side wins if the mean return of its agents is above that of every other side."""
    places = [[envs.places[agent] for agent in side] for side in roster.sides]
    rows = []
    for seat, returns in zip(seats, by_seat, strict=True):
        own = next(index for index, side in enumerate(roster.sides) if seat.agents[0] in side)
        means = np.stack([mean_return(returns, side) for side in places])
        rows.append(outcome(means[own], np.delete(means, own, axis=0).max(axis=0)))
    return np.stack(rows)
