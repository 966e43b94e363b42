"""AlphaZero and MuZero: their scores, a match against PPO, and the speed of the search.

python -m benchmarks.planning [scores] [match] [speed]
"""

import contextlib
import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import rollyard
from benchmarks.commands import (
    chosen_names,
    in_turns,
    median_ratio,
    ratio_with_spread,
    rollyard_json,
)
from benchmarks.goals import Goals, checked_goals
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.storage.run_folder import RunFolder

TIC_TAC_TOE = "pettingzoo.classic.tictactoe_v3"
CONNECT_FOUR = "pettingzoo.classic.connect_four_v3"
PERFECT = f"{Path(__file__).with_name('games.py')}:perfect_tic_tac_toe"
SEEDS = 200, 201, 202
SIMULATIONS = 64
MOST_LOSSES = {"alphazero": 0, "muzero": 4}  # in 200 games against the perfect player
CART_POLE_GOAL = 475
SPEED_GOAL = 10  # times OpenSpiel's simulations a second, with a batch of games
_LAYERS = 91, 128, 128, 8  # the sizes of AlphaZero's default network in Connect Four


def seconds_of(run: dict[str, Any]) -> float:
    return run["env_steps"] / run["steps_per_second"]


def scores(storage: str, goals: Goals) -> None:
    """The perfect player has no part in training, or in choosing the checkpoint."""
    for algorithm, most_losses in MOST_LOSSES.items():
        for seed in SEEDS:
            run = rollyard_json(
                "train", TIC_TAC_TOE, algorithm=algorithm, seed=seed, storage=storage
            )
            losses = rollyard_json(
                "evaluate", run["run_dir"], "--opponent", PERFECT, "--episodes", 200
            )["losses"]
            print(f"{algorithm}, seed {seed}: lost {losses}, {seconds_of(run):.0f} s")
            goals.at_most(f"{algorithm}, seed {seed}: the count of lost games", losses, most_losses)
    for seed in SEEDS:
        run = rollyard_json("train", "CartPole-v1", algorithm="muzero", seed=seed)
        score = run["eval_return_mean"]
        print(f"muzero, CartPole, seed {seed}: {score:.0f}, {seconds_of(run):.0f} s")
        goals.at_least(f"muzero, seed {seed}: the score on CartPole", score, CART_POLE_GOAL)


def match(storage: str, goals: Goals) -> None:
    """AlphaZero is stopped, at the latest, when it has had the time that PPO took."""
    for seed in SEEDS[:2]:
        common = {"seed": seed, "storage": storage}
        ppo = rollyard_json("train", CONNECT_FOUR, **common, **{"agents.self_play": "league"})
        limit = {"stop.minutes": seconds_of(ppo) / 60}
        ours = rollyard_json("train", CONNECT_FOUR, algorithm="alphazero", **common, **limit)
        searching, alone = (rollyard.load_policy(ours["run_dir"]) for _ in range(2))
        for policy in alone.policies.values():
            policy._network = replace(policy._network, simulations=0)
        teams = [rollyard.load_policy(ppo["run_dir"]), searching, alone]
        results = RunFolder(Path(ours["run_dir"])).experiment().task().tournament(teams, rounds=100)
        print(
            f"seed {seed}: PPO {seconds_of(ppo):.0f} s, AlphaZero {seconds_of(ours):.0f} s. "
            f"Won, drawn, lost: with search {results[1, 0]}, network alone {results[2, 0]}"
        )
        won, _, lost = results[1, 0]
        goals.above(f"seed {seed}: AlphaZero's count of wins, against PPO's,", won, lost)


def our_search(games: int, stack: contextlib.ExitStack) -> Callable[[], int]:
    """A function that plays a rollout of self-play with no update, and counts its simulations."""
    params = {"num_envs": games, "simulations": SIMULATIONS, "updates_per_step": 1e-9}
    settings = {"algorithm": "alphazero", "steps": 10**8, "params": params}
    experiment = resolve(CONNECT_FOUR, keyword_layer(settings)).experiment
    trainer = experiment.spec.build_trainer(experiment, None)
    stack.callback(trainer.close)
    steps = 0

    def search() -> int:
        nonlocal steps
        before, steps = steps, trainer.train_until(steps + 1).env_steps
        return (steps - before) * SIMULATIONS

    return search


def open_spiel_search(has_network: bool) -> Callable[[], int]:
    """A function that searches 16 positions after six random moves, and counts its simulations."""
    import pyspiel
    from open_spiel.python.algorithms import mcts

    game, rng = pyspiel.load_game("connect_four"), np.random.default_rng(0)
    *hidden, output = (
        rng.normal(0, 0.1, shape).astype(np.float32) for shape in itertools.pairwise(_LAYERS)
    )

    class WithNetwork(mcts.Evaluator):
        """One pass of a network as large as Rollyard's, for each new position."""

        def evaluate(self, state: Any) -> list[float]:
            x = np.array([state.observation_tensor()[: _LAYERS[0]]], np.float32)
            for weights in hidden:
                x = np.maximum(x @ weights, 0)
            value = float((x @ output)[0, -1])
            return [value, -value]

        def prior(self, state: Any) -> list[tuple[int, float]]:
            return [(action, 1 / 7) for action in state.legal_actions()]

    evaluator = WithNetwork() if has_network else mcts.RandomRolloutEvaluator(1)
    bot, states = mcts.MCTSBot(game, 2, SIMULATIONS, evaluator, solve=False), []
    for moves in rng.integers(7, size=(16, 6)).tolist():
        states.append(game.new_initial_state())
        for move in moves:
            states[-1].apply_action(move)
    return lambda: sum(bot.mcts_search(state).explore_count for state in states)


def simulations_a_cpu_second(search: Callable[[], int]) -> float:
    search()
    started, count = time.process_time(), 0
    while time.process_time() - started < 2:
        count += search()
    return count / (time.process_time() - started)


def speed(storage: str, goals: Goals) -> None:
    with contextlib.ExitStack() as stack:
        searches = {
            "Rollyard, 128 games": our_search(128, stack),
            "Rollyard, one game": our_search(1, stack),
            "OpenSpiel, a network": open_spiel_search(has_network=True),
            "OpenSpiel, one random rollout": open_spiel_search(has_network=False),
        }
        timers = {
            name: functools.partial(simulations_a_cpu_second, search)
            for name, search in searches.items()
        }
        rates = in_turns(timers, 3)
    batched = rates["Rollyard, 128 games"]
    for name, each in rates.items():
        print(f"| {name} | {np.median(each):,.0f} | {ratio_with_spread(batched, each)} |")
        if name.startswith("OpenSpiel"):
            goals.at_least(f"the ratio to {name},", median_ratio(batched, each), SPEED_GOAL)


def main() -> None:
    parts = {"scores": scores, "match": match, "speed": speed}
    with checked_goals() as goals, tempfile.TemporaryDirectory() as storage, threadpool_limits(1):
        for name in chosen_names(parts, __doc__):
            parts[name](storage, goals)


if __name__ == "__main__":
    main()
