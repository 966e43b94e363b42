"""Playing a game and keeping each decision of each agent, with what came of it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from rollyard.config.goals import INFO
from rollyard.data import columns
from rollyard.environment.multi_agent.python import PythonGames
from rollyard.environment.report import flat_info
from rollyard.tasks.multi_agent.matches import mean_return, play
from rollyard.tasks.multi_agent.players import Contestant
from rollyard.tasks.multi_agent.score import Seat


@dataclass
class _Decision:
    """It lasts until that agent's next one, or the end of its episode."""

    round: int
    step: int  # of the env
    features: np.ndarray
    values: np.ndarray
    next_features: np.ndarray
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = True  # as it is if the step bound cuts the episode
    info: dict[str, Any] = field(default_factory=dict)


class _Log:
    def __init__(self, envs: PythonGames) -> None:
        self._envs = envs
        self.decisions: list[list[_Decision]] = [[] for _ in envs.agents]
        self._open: dict[tuple[int, int], _Decision] = {}  # by place and round

    def before_step(self, rounds: np.ndarray) -> None:
        envs = self._envs
        for place, env in np.argwhere(envs.acting & (rounds >= 0)).tolist():
            seat, step = envs.seats[place], envs.so_far(env).length
            features, values = seat.inputs.features[env].copy(), seat.values[env].copy()
            decision = _Decision(int(rounds[env]), step, features, values, features)
            if (before := self._open.get((place, decision.round))) is not None:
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
            decision.terminated = envs.terminated[place, env]
            if decision.terminated or envs.truncated[place, env]:
                del self._open[place, rounds[env]]
                decision.truncated = not decision.terminated
                decision.info = flat_info(envs.final_info(place, env), None)
                if decision.truncated:
                    decision.next_features = seat.final_inputs.features[env].copy()
            elif envs.acting[place, env]:
                decision.next_features = seat.inputs.features[env].copy()
                decision.info = flat_info(envs.raw(place, env).info, None)

    def table(self, place: int, for_a_dataset: bool) -> pd.DataFrame:
        seat, decisions = self._envs.seats[place], self.decisions[place]

        def column(name: str) -> np.ndarray:
            return np.array([getattr(each, name) for each in decisions])

        def observed(name: str, root: str) -> dict[str, np.ndarray]:
            if not seat.encoder.num_features:
                return {}
            values = columns.from_features(seat.encoder, column(name))
            return columns.named(columns.observation_columns(seat.encoder, root), values)

        table = {
            "round": column("round"),
            "step": column("step"),
            "agent": self._envs.agents[place],
        }
        table |= observed("features", "obs")
        table |= columns.named(columns.action_columns(seat.decoder), column("values"))
        table |= {name: column(name) for name in ("reward", "terminated", "truncated")}
        if for_a_dataset:
            return pd.DataFrame(table | observed("next_features", "next_obs"))
        infos = pd.DataFrame([each.info for each in decisions]).add_prefix(INFO)
        return pd.DataFrame(table).join(infos)


def steps_table(
    envs: PythonGames,
    seats: list[Seat],
    contestant: Contestant,
    max_steps: int | None,
    for_a_dataset: bool = False,
) -> tuple[pd.DataFrame, float]:
    """A row for each decision, and the mean return. A dataset has only the contestant's rows.

    The episodes take the seats in turn. A column that an agent's spaces lack is empty for it.
    """
    tables, returns = [], []
    for index, seat in enumerate(seats):
        log = _Log(envs)
        lineup, watchers = seat.lineup(contestant), (log.before_step, log.after_step)
        played = play(envs, lineup, seat.seeds, max_steps, False, *watchers)
        returns.append(mean_return(played.returns, [envs.places[agent] for agent in seat.agents]))
        for agent in seat.agents if for_a_dataset else envs.spaces:
            if log.decisions[place := envs.places[agent]]:
                table = log.table(place, for_a_dataset)
                rounds = table.pop("round")
                if not for_a_dataset:
                    table.insert(0, "seed", np.array(seat.seeds)[rounds])
                    table.insert(3, "is_scored", agent in seat.agents)
                table.insert(0, "episode", rounds * len(seats) + index)
                tables.append(table)
    joined = pd.concat(tables).sort_values(["episode", "step"], kind="stable", ignore_index=True)
    return joined, float(np.concatenate(returns).mean())
