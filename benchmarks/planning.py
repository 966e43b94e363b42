"""AlphaZero and MuZero: `python -m benchmarks.planning [scores] [match] [speed]`."""

import functools
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import rollyard
from benchmarks.commands import in_turns, ratio_with_spread, rollyard_json
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.storage.run_folder import RunFolder

TIC_TAC_TOE = "pettingzoo.classic.tictactoe_v3"
CONNECT_FOUR = "pettingzoo.classic.connect_four_v3"
PERFECT = f"{Path(__file__).with_name('games.py')}:perfect_tic_tac_toe"
SEEDS = 200, 201, 202
SIMULATIONS = 64


def seconds_of(run: dict[str, Any]) -> float:
    return run["env_steps"] / run["steps_per_second"]


def scores(storage: str) -> None:
    """The perfect player has no part in training, or in choosing the checkpoint."""
    for algorithm in ("alphazero", "muzero"):
        for seed in SEEDS:
            run = rollyard_json(
                "train", TIC_TAC_TOE, algorithm=algorithm, seed=seed, storage=storage
            )
            found = rollyard_json(
                "evaluate", run["run_dir"], "--opponent", PERFECT, "--episodes", 200
            )
            print(f"{algorithm}, seed {seed}: lost {found['losses']}, {seconds_of(run):.0f} s")
    for seed in SEEDS:
        run = rollyard_json("train", "CartPole-v1", algorithm="muzero", seed=seed)
        score = run["eval_return_mean"]
        print(f"muzero, CartPole, seed {seed}: {score:.0f}, {seconds_of(run):.0f} s")


def match(storage: str) -> None:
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


def speed(storage: str) -> None:
    """Simulations a second in Connect Four, from positions after six random moves."""
    import pyspiel
    from open_spiel.python.algorithms import mcts

    game, rng = pyspiel.load_game("connect_four"), np.random.default_rng(0)
    openings = rng.integers(7, size=(6, 128))

    def ours(games: int) -> Any:
        settings = {"algorithm": "alphazero", "params.num_envs": games}
        experiment = resolve(CONNECT_FOUR, keyword_layer(settings)).experiment
        trainer: Any = experiment.spec.build_trainer(experiment, None)
        arena, network = trainer._arena, replace(trainer.network(), simulations=SIMULATIONS)
        arena.reset(range(games))
        for moves in openings[:, :games]:
            arena.step(moves.copy())

        def search() -> int:
            network.search(arena.inputs, rng.gumbel(size=(games, 7)), arena.rules())
            return games * SIMULATIONS

        return search, network

    class WithNetwork(mcts.Evaluator):
        """The same network, and one pass of it for each new position."""

        def evaluate(self, state: Any) -> list[float]:
            features = np.array([state.observation_tensor()[:91]], np.float32)
            value = float(network._predict(network.normalized(features), None)[1][0])
            return [value, -value]

        def prior(self, state: Any) -> list[tuple[int, float]]:
            return [(action, 1 / 7) for action in state.legal_actions()]

    def theirs(evaluator: Any) -> Any:
        bot, states = mcts.MCTSBot(game, 2, SIMULATIONS, evaluator, solve=False), []
        for moves in openings.T[:16].tolist():
            states.append(game.new_initial_state())
            for move in moves:
                states[-1].apply_action(move)
        return lambda: sum(bot.mcts_search(state).explore_count for state in states)

    def rate(search: Any) -> float:
        search()
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < 2:
            count += search()
        return count / (time.perf_counter() - started)

    batched, network = ours(128)
    searches = {
        "Rollyard, 128 games": batched,
        "Rollyard, one game": ours(1)[0],
        "OpenSpiel, the same network": theirs(WithNetwork()),
        "OpenSpiel, one random rollout": theirs(mcts.RandomRolloutEvaluator(1)),
    }
    rates = in_turns({name: functools.partial(rate, each) for name, each in searches.items()}, 3)
    for name, each in rates.items():
        ratio = ratio_with_spread(rates["Rollyard, 128 games"], each)
        print(f"| {name} | {np.median(each):,.0f} | {ratio} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        for part in (scores, match, speed):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(scratch)
