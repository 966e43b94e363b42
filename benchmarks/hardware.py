"""Bounds that are learned, a critic that sees hidden physics, and simulators in torch and JAX.

python -m benchmarks.hardware [heater] [critic] [hopper] [cost] [simulator] [jax]
"""

import functools
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks import speed
from benchmarks.commands import (
    chosen_names,
    cpu_seconds_of_commands,
    in_turns,
    median_ratio,
    ratio_with_spread,
    rollyard_train,
)
from benchmarks.goals import Goals, checked_goals
from rollyard.reports.statistics import lead_interval

_EXAMPLE = Path(__file__).parents[1] / "tuning" / "heater.yaml"
_PLANTS = Path(__file__).with_name("plants.py")
_UNKNOWN = f"{_PLANTS}:UnknownHeater"
_SEEDS = range(900, 905)
_HEATER_GOAL, _HOPPER_GOAL, _MOST_SLOWDOWN = -53, 1500, 1.6
_SOLVED = {"gymnax:CartPole-v1": 475, "brax:inverted_pendulum": 950}


def heater_settings() -> dict[str, Any]:
    """Those of the example, for an env that draws its own physics."""
    example = yaml.safe_load(_EXAMPLE.read_text())
    return {key: example[key] for key in ("steps", "params", "policy", "objective")}


def bounded_runs(
    name: str, env: str, settings: dict[str, Any], seeds: range, least: float | None, goals: Goals
) -> np.ndarray:
    """Each seed's return. Every seed must keep the bound, and reach any `least` return."""
    before = cpu_seconds_of_commands()
    results = [rollyard_train(env, settings | {"seed": seed}, one_core=True) for seed in seeds]
    seconds = (cpu_seconds_of_commands() - before) / len(seeds)
    returns = [result["eval_return_mean"] for result in results]
    costs = [result["objective"]["constraints"]["info.cost"] for result in results]
    for seed, result in zip(seeds, results, strict=True):
        broken = result["objective"]["broken"]
        goals.require(not broken, f"{name}, seed {seed}: {'; '.join(broken)}")
        if least is not None:
            goals.at_least(f"{name}, seed {seed}: the return", result["eval_return_mean"], least)
    cells = ("; ".join(f"{value:,.1f}" for value in column) for column in (returns, costs))
    print(f"| {name} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)
    return np.array(returns)


def heater(goals: Goals) -> None:
    no_grid = {"evaluation.grid": "null"}
    bounded_runs("the example", str(_EXAMPLE), no_grid, _SEEDS, _HEATER_GOAL, goals)
    bounded_runs("unknown physics", _UNKNOWN, heater_settings(), _SEEDS, _HEATER_GOAL, goals)


def critic(goals: Goals) -> None:
    """The lead must be clear on five seeds, and on ten."""
    env, settings = f"{_PLANTS}:RevealingHeater", {"policy.critic_only": "[truth]"}
    seeds = range(_SEEDS.start, _SEEDS.start + 10)
    told = bounded_runs("critic_only", env, heater_settings() | settings, seeds, None, goals)
    blind = bounded_runs("without it", _UNKNOWN, heater_settings(), seeds, None, goals)
    for count in (5, 10):
        low, high = lead_interval(told[:count], blind[:count], paired=True)
        print(f"On {count} seeds, the lead of critic_only is {low:.1f} to {high:.1f}.", flush=True)
        goals.above(f"the lower end of the lead of critic_only on {count} seeds", low, 0)


def hopper(goals: Goals) -> None:
    """One algorithm must reach the goal within two million steps. Both must keep the bound."""
    env, objective = f"{_PLANTS}:LimitedHopper", {"subject_to": {"info.cost": "<= 25"}}
    settings = {"objective": objective, "evaluation.episodes": 100}
    sac, ppo = {"algorithm": "sac", "steps": 400_000}, {"steps": 2_000_000}
    bounded_runs("Hopper, sac", env, settings | sac, _SEEDS[:3], _HOPPER_GOAL, goals)
    bounded_runs("Hopper, ppo", env, settings | ppo, _SEEDS[:1], None, goals)


def cost(goals: Goals) -> None:
    """The time of a step includes that of the evaluations, of which a bound needs more."""

    def steps_a_second(settings: dict[str, Any]) -> float:
        return rollyard_train(_UNKNOWN, settings, True)["steps_per_second"]

    for algorithm, steps in {"ppo": 300_000, "sac": 20_000}.items():
        free = {"algorithm": algorithm, "steps": steps, "policy.activation": "tanh"}
        bounded = free | {"objective": heater_settings()["objective"]}
        named = {"with no bound": free, "with one": bounded}
        speeds = in_turns({k: functools.partial(steps_a_second, v) for k, v in named.items()}, 3)
        name = f"{algorithm}: the time of a step with one bound, over none"
        print(f"{name}: {ratio_with_spread(*speeds.values())}", flush=True)
        goals.at_most(name, median_ratio(*speeds.values()), _MOST_SLOWDOWN)


def simulator(goals: Goals) -> None:
    for name in ("simulator", "simulator-wide"):
        print(speed.row(name, 3, goals), flush=True)


def jax(goals: Goals) -> None:
    for env, goal in _SOLVED.items():
        results = [rollyard_train(env, {"seed": seed}, one_core=True) for seed in _SEEDS[:3]]
        scores = [result["eval_return_mean"] for result in results]
        rate = statistics.median(result["steps_per_second"] for result in results)
        each = "; ".join(f"{score:,.4g}" for score in scores)
        print(f"| {env} | {results[0]['env_steps']:,} | {each} | {rate:,.0f} |", flush=True)
        goals.at_least(f"{env}: the worst seed", min(scores), goal)


def main() -> None:
    parts = {part.__name__: part for part in (heater, critic, hopper, cost, simulator, jax)}
    with checked_goals() as goals:
        for name in chosen_names(parts, __doc__):
            parts[name](goals)


if __name__ == "__main__":
    main()
