"""Simulators that only a benchmark or a test may see: they write logs, and know a policy's worth.

Each steps all of its episodes at once. A state is a dict of columns.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

State = dict[str, np.ndarray]
Rng = np.random.Generator
Decide = Callable[[State], Any]


class World:
    """The old policy follows its `rule`, apart from a share of random actions."""

    horizon, action = 1, "action"
    options: np.ndarray

    def start(self, count: int, rng: Rng) -> State:
        raise NotImplementedError

    def step(self, state: State, actions: np.ndarray, rng: Rng) -> tuple[State, np.ndarray]:
        raise NotImplementedError

    def rule(self, state: State) -> np.ndarray:
        raise NotImplementedError

    def shown(self, state: State) -> State:
        """A name that starts with an underscore is hidden."""
        return {name: column for name, column in state.items() if name[0] != "_"}

    def explore(self, state: State, share: float, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
        """The old policy's actions, and their probabilities."""
        usual = self.rule(state)
        random = rng.choice(self.options, len(usual))
        actions = np.where(rng.random(len(usual)) < share, random, usual)
        return actions, share / len(self.options) + (1 - share) * (actions == usual)

    def columns(self, with_probabilities: bool = True) -> dict[str, Any]:
        observed = list(self.shown(self.start(1, np.random.default_rng(0))))
        columns = {"observation": observed, "action": self.action, "reward": "outcome"}
        columns |= {"probability": "chance"} if with_probabilities else {}
        several = {"episode": "case", "step": "turn", "ends": "terminated"}
        return columns | (several if self.horizon > 1 else {})

    def logs(self, episodes: int, seed: int, share: float = 0.4) -> pd.DataFrame:
        rng, turns = np.random.default_rng(seed), []
        state, cases = self.start(episodes, rng), seed * 10**7 + np.arange(episodes)
        for turn in range(self.horizon):
            actions, chances = self.explore(state, share, rng)
            row = {"case": cases, "turn": turn, **self.shown(state), self.action: actions}
            state, rewards = self.step(state, actions, rng)
            turns.append(pd.DataFrame(row | {"chance": chances, "outcome": rewards}))
        return pd.concat(turns).sort_values(["case", "turn"], ignore_index=True)

    def value(self, decide: Decide, decisions: int = 400_000) -> float:
        """The mean return, on the same random numbers for every policy."""
        rng, total = np.random.default_rng(2**31), 0.0
        state = self.start(decisions // self.horizon, rng)
        for _ in range(self.horizon):
            state, rewards = self.step(state, np.asarray(decide(self.shown(state))), rng)
            total += float(rewards.mean())
        return total


class Pricing(World):
    """A sale at a cost of 4. The rule is worth 3.44, and the best policy 4.37."""

    action, options = "price", np.arange(6, 15, 2)

    def start(self, count: int, rng: Rng) -> State:
        return {"wealth": rng.random(count), "urgency": rng.random(count)}

    def step(self, state: State, actions: np.ndarray, rng: Rng) -> tuple[State, np.ndarray]:
        willing = rng.logistic(7 + 6 * state["wealth"] + 3 * state["urgency"], 1.5)
        return state, (actions - 4.0) * (actions < willing)

    def rule(self, state: State) -> np.ndarray:
        return np.full(len(state["wealth"]), 8)


class Placebo(Pricing):
    """No price is better than another."""

    def step(self, state: State, actions: np.ndarray, rng: Rng) -> tuple[State, np.ndarray]:
        return super().step(state, self.rule(state), rng)


class Dosing(World):
    """A drug's level should stay near 1. The rule is worth 6.09, and the best policy 7.24."""

    horizon, action, options = 8, "dose", np.arange(4)

    def start(self, count: int, rng: Rng) -> State:
        nothing = np.zeros(count)
        return {"level": nothing, "clearance": rng.uniform(0.1, 0.6, count), "day": nothing}

    def step(self, state: State, actions: np.ndarray, rng: Rng) -> tuple[State, np.ndarray]:
        level = rng.normal(state["level"] * (1 - state["clearance"]) + actions / 4, 0.05)
        toxicity = 3 * (level - 1.3).clip(min=0)
        return state | {"level": level, "day": state["day"] + 1}, 1 - abs(level - 1) - toxicity

    def rule(self, state: State) -> np.ndarray:
        return np.where(state["level"] < 0.8, 2, 1)


class Offers(World):
    """Text columns, a number that is often empty, and six columns that say nothing."""

    action, options = "offer", np.array(["none", "discount", "upgrade", "call"])

    def start(self, count: int, rng: Rng) -> State:
        months = rng.integers(1, 60, count).astype(float)
        state = {
            "plan": rng.choice(["basic", "plus", "family"], count, p=[0.5, 0.3, 0.2]),
            "region": rng.choice(["north", "east", "south", "west", "abroad"], count),
            "months": np.where(rng.random(count) < 0.15, np.nan, months),
            "complaints": rng.poisson(0.7, count),
        }
        return state | {f"score_{index}": rng.normal(size=count).round(3) for index in range(6)}

    def step(self, state: State, actions: np.ndarray, rng: Rng) -> tuple[State, np.ndarray]:
        is_new, is_upset = ~(state["months"] > 15), state["complaints"] > 1
        loyalty = 1.2 - 1.5 * is_new - 1.5 * is_upset
        loyalty += (actions == "discount") * 2.2 * is_new + (actions == "call") * 2.4 * is_upset
        loyalty += (actions == "upgrade") * np.where(state["plan"] == "plus", 2.0, -0.5)
        cost = np.select([actions == each for each in self.options], [0, 1.5, 0.5, 1.0])
        return state, 10.0 * (rng.logistic(loyalty) > 0) - cost

    def rule(self, state: State) -> np.ndarray:
        return np.where(state["plan"] == "family", "discount", "none")


class Heating(World):
    """A continuous action. The old thermostat forgets the weather, and has Gaussian noise."""

    horizon, action = 4, "power"

    def start(self, count: int, rng: Rng) -> State:
        outside, hour = rng.uniform(-5, 12, count), np.zeros(count)
        return {"inside": rng.normal(19, 1.5, count), "outside": outside, "hour": hour}

    def step(self, state: State, actions: np.ndarray, rng: Rng) -> tuple[State, np.ndarray]:
        loss = 0.15 * (state["inside"] - state["outside"])
        inside = rng.normal(state["inside"] - loss + 0.8 * actions, 0.2)
        return state | {"inside": inside, "hour": state["hour"] + 1}, -abs(inside - 20.5)

    def rule(self, state: State) -> np.ndarray:
        return 2.6 + 0.7 * (20.5 - state["inside"])

    def explore(self, state: State, share: float, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
        noise, deviation = rng.normal(size=len(state["hour"])), 2.5 * share
        density = np.exp(-(noise**2) / 2) / (deviation * np.sqrt(2 * np.pi))
        return self.rule(state) + deviation * noise, density


class Maintenance(World):
    """Sixteen weeks of a machine that wears. Today's choice decides which states come later."""

    horizon, action, options = 16, "job", np.array(["run", "oil", "repair"])

    def start(self, count: int, rng: Rng) -> State:
        load, week = rng.choice(["light", "heavy"], count), np.zeros(count)
        return {"wear": rng.uniform(0, 0.3, count), "load": load, "week": week}

    def step(self, state: State, actions: np.ndarray, rng: Rng) -> tuple[State, np.ndarray]:
        is_oiled, is_repaired = actions == "oil", actions == "repair"
        rate = np.where(state["load"] == "heavy", 0.16, 0.07) * np.where(is_oiled, 0.35, 1)
        wear = np.where(is_repaired, 0, state["wear"] + rate * rng.gamma(4, 0.25, len(rate)))
        output = rng.normal(1 - wear.clip(max=1) ** 2, 0.1) - 0.12 * is_oiled - 1.2 * is_repaired
        return state | {"wear": wear.clip(max=1), "week": state["week"] + 1}, output

    def rule(self, state: State) -> np.ndarray:
        return np.where(state["wear"] > 0.8, "repair", "run")
