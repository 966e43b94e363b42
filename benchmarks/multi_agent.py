"""What the algorithms for several agents score on seeds that chose no setting.

python -m benchmarks.multi_agent [WORD ...]

Each WORD is part of an algorithm's or an env's name, and a row must have them all. Every run is the
whole command, on one core. Every seed must reach its row's goal.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import last_line, last_line_of, rollyard, started
from benchmarks.goals import checked_goals

GAMES = Path(__file__).with_name("games.py")
_LEAGUE = {"agents.self_play": "league"}
# It explores fully, as in the paper. Only the last policy counts, since an early one may play the
# best plan by chance.
_TWO_STEPS = {"steps": 20_000, "params.epsilon": 1, "evaluation.every": 20_000}
_FORAGING = {
    "steps": 1_000_000,
    "params": "{num_envs: 32, rollout_steps: 64, minibatch_size: 512, epochs: 4, lr: 3e-3, "
    "gamma: 0.95, gae_lambda: 0.9}",
    "evaluation.periodic_episodes": 30,
}


class Row(NamedTuple):
    """Every seed must reach the `goal`. With an `opponent`, the measure is of 200 games."""

    algorithm: str
    env: str
    measure: str
    goal: float | None
    settings: dict[str, Any] = {}  # noqa: RUF012
    opponent: str | None = None
    seeds: int = 3
    first_seed: int = 400

    @property
    def name(self) -> str:
        return f"{self.algorithm} on {self.env.replace(':', '.').rpartition('.')[2]}"


ROWS = [
    Row("mappo", "mpe2.simple_spread_v4", "return", -12),
    Row("maddpg", "mpe2.simple_spread_v4", "return", -16),
    Row("qmix", f"{GAMES}:TwoStepGame", "return", 8, _TWO_STEPS, seeds=5),
    # Seeds 400 to 402 chose its budget.
    Row("mappo", f"{GAMES}:Foraging", "return", 0.9, _FORAGING, first_seed=500),
    Row(
        "ppo",
        "pettingzoo.classic.tictactoe_v3",
        "not lost",
        200,
        _LEAGUE,
        f"{GAMES}:perfect_tic_tac_toe",
    ),
    Row("ppo", "pettingzoo.classic.connect_four_v3", "won", 190, _LEAGUE, "random"),
    *(
        Row(name, "mpe2.simple_spread_v4", "return", None, seeds=1)
        for name in ("ppo", "dqn", "vdn", "qmix")
    ),
    *(Row(name, f"{GAMES}:TwoStepGame", "return", None, _TWO_STEPS) for name in ("dqn", "vdn")),
]


def measure(row: Row, seed: int) -> tuple[float, float, int]:
    """The measure, the seconds of training and the env steps."""
    began, settings = time.perf_counter(), row.settings | {"algorithm": row.algorithm, "seed": seed}
    with started(rollyard("train", row.env, settings), core=0) as running:
        result, seconds = json.loads(last_line(*running)), time.perf_counter() - began
        if row.opponent is None:
            return result["eval_return_mean"], seconds, result["env_steps"]
        command = [*rollyard("evaluate", result["run_dir"], {}), "--episodes", "200"]
        games = json.loads(last_line_of([*command, "--opponent", row.opponent], one_core=True))
    count = games["wins"] if row.measure == "won" else games["wins"] + games["draws"]
    return count, seconds, result["env_steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words
    if not (rows := [row for row in ROWS if all(word in row.name for word in words)]):
        parser.error("no row has all of those words")
    print(f"| run | steps | measure | goal | each seed | seconds |\n{'|---' * 6}|")
    with checked_goals() as goals:
        for row in rows:
            seeds = range(row.first_seed, row.first_seed + row.seeds)
            scores, seconds, steps = zip(*(measure(row, seed) for seed in seeds), strict=True)
            goal, each = "" if row.goal is None else row.goal, ", ".join(f"{s:.3g}" for s in scores)
            cells = f"{steps[0]:,} | {row.measure} | {goal} | {each}"
            print(f"| {row.name} | {cells} | {statistics.median(seconds):.0f} |", flush=True)
            if row.goal is not None:
                goals.at_least(f"{row.name}: the worst seed", min(scores), row.goal)


if __name__ == "__main__":
    main()
