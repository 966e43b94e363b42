"""SmolLM2-135M-Instruct in three text games and with a tool, and its speed beside TRL's GRPO.

python -m benchmarks.agents [boxes calculator higher_lower product speed sleep]

Each run has one core. The last three share a model that has had a short SFT on calls, which is
kept in build/.
"""

import functools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import (
    chosen_names,
    in_turns,
    last_line_of,
    median_ratio,
    ratio_with_spread,
    rollyard_train,
)
from benchmarks.goals import Goals, checked_goals
from benchmarks.language_speed import MODEL, download, trl_clock

_ROOT, _MODULE = Path(__file__).parents[1], "benchmarks.agents"
_SEED, _BATCH, _UPDATES, _TURN_TOKENS, _LOW_LR = 200, 32, 2, 48, 1e-6
_FOR_SFT = 192  # questions. The others are for GRPO and its score.


class Game(NamedTuple):
    goal: float
    most_episodes: int | None = None


GAMES = {"boxes": Game(0.9, 1000), "calculator": Game(0.9, 1000), "higher_lower": Game(0.6)}


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


@functools.wraps(multiply)
def slow_multiply(a: int, b: int) -> int:
    time.sleep(1)
    return a * b


def by_place(completions: list[Any], **columns: Any) -> list[float]:
    """No group ties, so that each contender learns from every episode."""
    return [float(place % 2) for place in range(len(completions))]


def questions() -> list[dict[str, Any]]:
    pairs = random.Random(0).sample([(a, b) for a in range(23, 98) for b in range(23, 98)], 1200)
    return [
        {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "answer": a * b}
        | {"factors": {"a": a, "b": b}}
        for a, b in pairs
    ]


def demonstration(question: dict[str, Any]) -> dict[str, Any]:
    call = {"name": "multiply", "arguments": question["factors"]}
    replies = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(question["answer"])},
        {"role": "assistant", "content": f"It is {question['answer']}."},
    ]
    return {"messages": question["prompt"] + replies}


def trained(subject: object, rows: list[dict[str, Any]], **settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "rows.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        given = {"tools": [f"{_MODULE}:multiply"], "seed": _SEED, "dataset": str(file)} | settings
        return rollyard_train(str(subject), {k: json.dumps(v) for k, v in given.items()}, True)


def model_that_calls() -> Path:
    storage = _ROOT / "build/agents"
    if not [*storage.glob("sft/*/policy/config.json")]:
        evaluation = {"every": 128, "episodes": 2, "periodic_episodes": 2}
        rows, params = list(map(demonstration, questions()[:_FOR_SFT])), {"batch_size": 8}
        settings = {"algorithm": "sft", "steps": 128, "storage": str(storage)}
        trained(MODEL, rows, params=params | {"lr": 1e-3}, evaluation=evaluation, **settings)
    return max(storage.glob("sft/*/policy"))


def with_the_tool(params: dict[str, Any], **settings: Any) -> dict[str, Any]:
    params = {"max_new_tokens": _TURN_TOKENS} | params
    settings |= {"algorithm": "grpo", "max_episode_steps": 2, "params": params}
    return trained(model_that_calls(), questions()[_FOR_SFT:], **settings)


def show_score(name: str, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    started, result = time.perf_counter(), run()
    low, high = result["eval_return_ci95"]
    print(
        f"{name}: from {result['baseline_return_mean']:.3f} to {result['eval_return_mean']:.3f} "
        f"({low:.3f} to {high:.3f}) in {result['env_steps']:,} episodes, and "
        f"{(time.perf_counter() - started) / 60:.1f} minutes with the score",
        flush=True,
    )
    return result


def play_game(name: str, goals: Goals) -> None:
    file, (goal, most_episodes) = _ROOT / f"tuning/language/{name}.yaml", GAMES[name]
    settings = {"seed": _SEED, "resources.cpus": 1}
    result = show_score(name, lambda: rollyard_train(str(file), settings, one_core=True))
    goals.at_least(f"{name}: the score", result["eval_return_mean"], goal)
    if most_episodes is not None:
        goals.at_most(f"{name}: the episodes", result["env_steps"], most_episodes)


def product(goals: Goals) -> None:
    model_that_calls()
    settings = {"reward": "number", "steps": 256, "evaluation": {"every": 128, "episodes": 100}}
    result = show_score("product", lambda: with_the_tool({"lr": 1e-4}, **settings))
    goals.at_least("product: the score", result["eval_return_mean"], 0.9)


def our_speed(group_size: int, tool: str = "multiply") -> float:
    """TRL neither evaluates nor saves here, so this does both only after the timed span."""
    steps, params = _BATCH * _UPDATES, {"lr": _LOW_LR, "group_size": group_size}
    settings = {"evaluation": {"every": steps, "episodes": 2, "periodic_episodes": 1}}
    settings |= {"reward": f"{_MODULE}:by_place", "tools": [f"{_MODULE}:{tool}"], "steps": steps}
    return with_the_tool(params, **settings)["steps_per_second"]


def trl_speed_here(group_size: int) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    folder, clock = model_that_calls(), trl_clock()
    config = trl.GRPOConfig(
        per_device_train_batch_size=_BATCH // 4,  # a whole batch does not fit in 24 GiB
        gradient_accumulation_steps=4,
        num_generations=group_size,
        max_steps=_UPDATES,
        learning_rate=_LOW_LR,
        max_completion_length=2 * _TURN_TOKENS,
        max_tool_calling_iterations=1,
        save_strategy="no",
        report_to="none",
        **dict.fromkeys(("bf16", "gradient_checkpointing"), False),
        **dict.fromkeys(("use_cpu", "disable_dropout", "disable_tqdm"), True),
    )
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        by_place,
        config,
        datasets.Dataset.from_list(questions()[_FOR_SFT:]),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[clock],
        tools=[multiply],
    )
    trainer.train()
    if (calls := trainer.state.log_history[-1]["tools/call_frequency"]) < 0.9:
        sys.exit(f"TRL called the tool only {calls} times an episode, so it had less to do.")
    return _BATCH * _UPDATES / clock.seconds


def trl_speed(group_size: int) -> float:
    code = f"from {_MODULE} import trl_speed_here; print(trl_speed_here({group_size}))"
    return float(last_line_of(["-c", code], one_core=True))


def speed(goals: Goals) -> None:
    """In groups of two, far less is shared than in the usual groups of eight."""
    model_that_calls()
    for size in (8, 2):
        contenders = {"Rollyard": our_speed, "TRL": trl_speed}
        turns = {name: functools.partial(each, size) for name, each in contenders.items()}
        ours, theirs = in_turns(turns, repeats=1).values()
        print(
            f"speed in groups of {size}: {statistics.median(ours):.2f} episodes a second, and "
            f"TRL {statistics.median(theirs):.2f}: {ratio_with_spread(ours, theirs)}",
            flush=True,
        )
        goals.at_least(f"groups of {size}: the ratio to TRL", median_ratio(ours, theirs), 2)


def sleep(goals: Goals) -> None:
    """One of an episode's two turns calls the tool."""
    turns = {tool: functools.partial(our_speed, 8, tool) for tool in ("multiply", "slow_multiply")}
    fast, slow = (_BATCH / statistics.median(each) for each in in_turns(turns, 3).values())
    print(f"sleep: a batch takes {slow:.1f} s, and {fast:.1f} s without the sleep", flush=True)
    goals.at_most("the seconds that the sleep adds", slow - fast, 2)


def main() -> None:
    parts = {name: functools.partial(play_game, name) for name in GAMES}
    parts |= {part.__name__: functools.partial(part) for part in (product, speed, sleep)}
    names = chosen_names(parts, __doc__)
    download(MODEL)
    with checked_goals() as goals:
        for name in names:
            parts[name](goals)


if __name__ == "__main__":
    main()
