"""Playing a game and keeping each decision of each agent, with what came of it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from rollyard.config.goals import INFO, Objective, label_of
from rollyard.data import columns
from rollyard.environment.loading.references import find_callable
from rollyard.environment.multi_agent.batch import GameBatch
from rollyard.environment.multi_agent.python import PythonGames
from rollyard.environment.report import flat_info
from rollyard.environment.spaces.inputs import Inputs
from rollyard.tasks.env.measures import Played, call_measure
from rollyard.tasks.env.multi.matches import Seat, mean_return, play
from rollyard.tasks.env.multi.players import Contestant
from rollyard.tasks.env.multi.scoring_envs import GameEnvs

_Observed = tuple[np.ndarray, np.ndarray]  # the features and the sets


@dataclass
class _Decision:
    """One agent's action, which lasts until its next one or the end of its episode."""

    round: int
    step: int  # of the env
    seen: _Observed
    values: np.ndarray
    reached: _Observed
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = True  # as it is if the step bound cuts the episode
    has_ended: bool = False  # after which only its reward can change
    info: dict[str, Any] = field(default_factory=dict)


def _observed(inputs: Inputs, env: int) -> _Observed:
    return inputs.features[env].copy(), inputs.items[env].copy()


class _DecisionLog:
    def __init__(self, envs: PythonGames) -> None:
        self._envs = envs
        self.decisions: list[list[_Decision]] = [[] for _ in envs.agents]
        self._open: dict[tuple[int, int], _Decision] = {}  # by place and round

    def before_step(self, rounds: np.ndarray) -> None:
        envs = self._envs
        for place, env in np.argwhere(envs.acting & (rounds >= 0)).tolist():
            seat, step = envs.seats[place], envs.so_far(env).length
            seen, values = _observed(seat.inputs, env), seat.values[env].copy()
            decision = _Decision(int(rounds[env]), step, seen, values, seen)
            before = self._open.get((place, decision.round))
            if before is not None and not before.has_ended:
                before.truncated = False
            self._open[place, decision.round] = decision
            self.decisions[place].append(decision)

    def after_step(self, rounds: np.ndarray) -> None:
        envs = self._envs
        for place, env in np.argwhere(np.broadcast_to(rounds >= 0, envs.acting.shape)).tolist():
            if (decision := self._open.get((place, rounds[env]))) is None:
                continue
            seat = envs.seats[place]
            decision.reward += envs.rewards[place, env]
            if decision.has_ended:
                continue
            decision.terminated = envs.terminated[place, env]
            if decision.terminated or envs.truncated[place, env]:
                decision.has_ended, decision.truncated = True, not decision.terminated
                decision.info = flat_info(envs.final_info(place, env), None)
                if decision.truncated:
                    decision.reached = _observed(seat.final_inputs, env)
            elif envs.acting[place, env]:
                decision.reached = _observed(seat.inputs, env)
                decision.info = flat_info(envs.raw(place, env).info, None)

    def table(self, place: int, for_a_dataset: bool) -> pd.DataFrame:
        seat, decisions = self._envs.seats[place], self.decisions[place]

        def column(name: str) -> np.ndarray:
            return np.array([getattr(each, name) for each in decisions])

        def observations(name: str, root: str) -> dict[str, np.ndarray]:
            features, items = map(
                np.stack, zip(*(getattr(each, name) for each in decisions), strict=True)
            )
            sets = columns.observed_sets(seat.encoder, items, root)
            return columns.observed(seat.encoder, features, root) | sets

        table = {
            "episode": column("round"),
            "step": column("step"),
            "agent": self._envs.agents[place],
        }
        table |= observations("seen", "obs")
        table |= columns.named(columns.action_columns(seat.decoder), column("values"))
        table |= {name: column(name) for name in ("reward", "terminated", "truncated")}
        if for_a_dataset:
            return pd.DataFrame(table | observations("reached", "next_obs"))
        infos = pd.DataFrame([each.info for each in decisions]).add_prefix(INFO)
        return pd.DataFrame(table).join(infos)


def play_with_steps(
    envs: GameBatch,
    seat: Seat,
    contestant: Contestant,
    max_steps: int | None,
    for_a_dataset: bool = False,
) -> tuple[Played, pd.DataFrame]:
    """The table has a row for each decision, and for a dataset only for the contestant's.

    A column that an agent's spaces lack is empty for it.
    """
    assert isinstance(envs, PythonGames)
    log, lineup = _DecisionLog(envs), seat.lineup(contestant)
    played = play(envs, lineup, seat.seeds, max_steps, False, log.before_step, log.after_step)
    tables = []
    for agent in seat.agents if for_a_dataset else envs.spaces:
        if log.decisions[place := envs.places[agent]]:
            tables.append(table := log.table(place, for_a_dataset))
            if not for_a_dataset:
                table.insert(1, "seed", np.array(seat.seeds)[table["episode"]])
                table.insert(4, "is_scored", agent in seat.agents)
    joined = pd.concat(tables or [pd.DataFrame(columns=["episode", "step", "agent"])])
    return played, joined.sort_values(["episode", "step"], kind="stable", ignore_index=True)


def steps_of_seat(
    games: GameEnvs, seat: Seat, contestant: Contestant, for_a_dataset: bool = False
) -> tuple[Played, pd.DataFrame]:
    def play_all(envs: GameBatch, bound: int) -> tuple[Played, pd.DataFrame]:
        return play_with_steps(envs, seat, contestant, bound, for_a_dataset)

    return games.watched(seat.lineup(contestant), seat.seeds, play_all)


def steps_table(
    games: GameEnvs,
    seats: list[Seat],
    contestant: Contestant,
    for_a_dataset: bool,
) -> tuple[pd.DataFrame, float]:
    """The decisions of episodes that take the seats in turn, and the mean return."""
    tables, returns = [], []
    for index, seat in enumerate(seats):
        played, table = steps_of_seat(games, seat, contestant, for_a_dataset)
        places = [games.envs.places[agent] for agent in seat.agents]
        returns.append(mean_return(played.returns, places))
        tables.append(table.assign(episode=table["episode"] * len(seats) + index))
    joined = pd.concat(tables).sort_values("episode", kind="stable", ignore_index=True)
    return joined, float(np.concatenate(returns).mean())


def measures_in(table: pd.DataFrame, seat: Seat, objective: Objective) -> dict[str, np.ndarray]:
    """For each episode of one seat: the objective's functions, and the sums of `info`.

    A sum is over an agent's steps, and is averaged over the scored agents that acted.
    """
    episodes, own = range(len(seat.seeds)), table[table["agent"].isin(seat.agents)]
    keys = [name for name in table if name.startswith(INFO)]
    numbers = own[keys].apply(pd.to_numeric, errors="coerce").dropna(axis=1, how="all")
    sums = numbers.groupby([own["episode"], own["agent"]]).sum().groupby("episode").mean()
    measures = {name: sums[name].reindex(episodes, fill_value=0).to_numpy(float) for name in sums}
    for name in objective.functions:
        function = find_callable(name, "objective")
        steps = (table[table["episode"] == each].reset_index(drop=True) for each in episodes)
        measures[label_of(name)] = np.array([call_measure(name, function, each) for each in steps])
    return measures
