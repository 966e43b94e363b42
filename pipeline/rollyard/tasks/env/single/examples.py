"""The episodes of a score that say most about it, thinned so that a report can plot them."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollyard.config.goals import INFO, chance_in, label_of, summed_for
from rollyard.reports.wording import number
from rollyard.tasks.env.measures import Measured
from rollyard.tasks.env.single.steps import LoggedEpisode

_MOST_EPISODES, _MOST_POINTS, _MOST_ACTIONS, _MOST_INFO_KEYS = 1000, 500, 4, 6
_MOST_OBSERVED = 6


class Examples:
    """One player's thinned episodes, in the order of their seeds."""

    def __init__(self, info_keys: Sequence[str]) -> None:
        self._info = [INFO + key for key in dict.fromkeys(info_keys)][:_MOST_INFO_KEYS]
        self.episodes: list[dict[str, np.ndarray]] = []

    def start(self) -> Callable[[LoggedEpisode], None]:
        """Forget any earlier attempt. Returns what to call with each episode."""
        self.episodes = []
        return self._add

    def _add(self, episode: LoggedEpisode) -> None:
        if len(self.episodes) == _MOST_EPISODES:
            return
        steps = episode.steps
        actions = [name for name in steps if name.startswith("action")][:_MOST_ACTIONS]
        observed = [name for name in steps if name.startswith("obs")]
        observed = [name for name in observed if steps[name].dtype != object][:_MOST_OBSERVED]
        kept = {name: steps[name] for name in ("step", *observed, *actions, "reward")}
        kept["return so far"] = steps["reward"].cumsum()
        kept |= {
            name: np.array(list(map(_number, steps[name]))) for name in self._info if name in steps
        }
        at = np.unique(np.linspace(0, episode.length - 1, _MOST_POINTS).round().astype(int))
        self.episodes.append({name: column[at] for name, column in kept.items()})


def chosen_examples(
    played: Measured, seeds: Sequence[int], players: dict[str, Examples]
) -> list[dict[str, Any]]:
    """Each example has every player's steps on that seed."""
    order = np.argsort(played.values[:_MOST_EPISODES], kind="stable").tolist()
    places = {"best": order[-1], "median": order[len(order) // 2], "worst": order[0]}
    for bound in played.objective.bounds:
        measure = label_of(summed_for(bound.measure))
        chance = chance_in(bound.measure)
        sign = -bound.sign if chance and "<" in chance.comparison else bound.sign
        place = int(np.argmax(sign * played.columns[measure][:_MOST_EPISODES]))
        places[f"worst for {measure}, with {number(played.columns[measure][place])}"] = place
    return [
        {
            "label": label,
            "seed": seeds[place],
            "steps": {
                player: {name: column.tolist() for name, column in each.episodes[place].items()}
                for player, each in players.items()
            },
        }
        for label, place in places.items()
    ]


def _number(value: Any) -> float:
    return float(value) if isinstance(value, numbers.Real) else math.nan
