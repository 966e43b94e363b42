"""The examples in tuning/language, each as a whole command, with its held-out score and its goal.

python -m benchmarks.language [--seed 200] [--storage DIR] [EXAMPLE ...]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.commands import refuse_unknown, rollyard_train
from benchmarks.goals import Goals, checked_goals
from benchmarks.language_speed import MODEL, download
from rollyard.reports.wording import number, range_text
from rollyard.storage.run_folder import RunFolder

FOLDER = Path(__file__).parents[1] / "tuning/language"
MODELS = (
    *(MODEL, "distilbert/distilgpt2", "google/flan-t5-base"),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
# The recipe goes on from the runs of sft and reward_model.
EXAMPLES = "sft", "reward_model", "recipe", "ppo", "grpo", "rloo", "dpo", "ipo", "ilql", "judge"
_MOST_MINUTES = 15


def positive_shares(result: dict[str, Any]) -> list[float] | None:
    """Of the completions that the sentiment classifier has read, before and after."""
    table = RunFolder(Path(result["run_dir"])).score().table
    if "reward/classifier" not in table:
        return None
    return [np.mean(table[f"{side}reward/classifier"] > 0.5) for side in ("baseline_", "")]


def check_score(name: str, result: dict[str, Any], goals: Goals) -> None:
    score, start = result["eval_return_mean"], result["baseline_return_mean"]
    if name == "ppo":
        goals.at_least("ppo: the share of positive completions", positive_shares(result)[1], 0.85)
    elif name == "grpo":
        goals.at_least("grpo: the score", score, max(0.6, 2 * start))
    elif name in ("reward_model", "dpo"):
        goals.at_least(f"{name}: the score", score, 0.8)
    else:
        goals.above(f"{name}: the lower bound of the lead", result["lead_over_baseline_ci95"][0], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", default=EXAMPLES)
    parser.add_argument("--seed", type=int, default=200)
    parser.add_argument("--storage", type=Path, help="where to keep the runs")
    arguments = parser.parse_args()
    refuse_unknown(parser, arguments.examples, EXAMPLES)
    download(*MODELS)
    print("| example | score | 95% interval | start | lead | KL | positive | minutes |")
    print(f"{'|---' * 8}|")
    with checked_goals() as goals, tempfile.TemporaryDirectory() as scratch:
        storage = (arguments.storage or Path(scratch)).resolve()
        for name in arguments.examples:
            settings = {"seed": arguments.seed, "storage": storage}
            if name == "recipe":  # the classifier only watches
                watching = {"classifier": MODELS[-1], "label": "POSITIVE", "weight": 0}
                rewards = json.dumps([str(storage / "reward_model"), watching])
                settings |= {"name": name, "model": storage / "sft", "reward": rewards}
            started = time.perf_counter()
            file = FOLDER / f"{'ppo' if name == 'recipe' else name}.yaml"
            result = rollyard_train(str(file), settings)
            minutes = (time.perf_counter() - started) / 60
            check_score(name, result, goals)
            goals.at_most(f"{name}: the time in minutes", minutes, _MOST_MINUTES)
            kl, shares = result["language"]["policy"].get("kl"), positive_shares(result)
            cells = [
                *(name, number(result["eval_return_mean"]), range_text(result["eval_return_ci95"])),
                number(result["baseline_return_mean"]),
                range_text(result["lead_over_baseline_ci95"]),
                "" if kl is None else f"{kl:.1f}",
                "" if shares is None else "{:.0%} to {:.0%}".format(*shares),
                f"{minutes:.1f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
            for text in result["warnings"]:
                print(f"{name}: {text}", file=sys.stderr)


if __name__ == "__main__":
    main()
