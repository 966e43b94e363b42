"""Completions, pairs or chats a second: `rollyard train` beside TRL on one core, taking turns.

python -m benchmarks.language_speed [--repeats 3] [--model NAME] [WORKLOAD ...]
"""

import argparse
import functools
import json
import math
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import (
    in_turns,
    last_line_of,
    median_ratio,
    ratio_with_spread,
    refuse_unknown,
    rollyard_train,
)
from benchmarks.goals import checked_goals
from rollyard.core.variables import HUB_NO_TELEMETRY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The rate is so low that both go on sampling from the same distribution.
_LR, _RANK, _GROUP, _NEW_TOKENS, _KL, _BETA = 1e-6, 16, 8, 16, 0.04, 0.1
_EXCHANGE = [("user", 12), ("assistant", 24)]  # with the median number of words
_WORDS = (
    "the a one old new small large red green town river house road hill boat tree child teacher "
    "doctor farmer saw found made took left kept built near over under before after with and then "
    "slowly often never today water bread stone light music letter window garden market winter"
)


class Workload(NamedTuple):
    algorithm: str
    batch_size: int
    updates: int
    prompt_words: int  # each is one token. For a chat, those of its system prompt.
    goal: float = 1.5  # the least ratio


WORKLOADS = {
    "grpo": Workload("grpo", 32, 4, 6),
    "dpo": Workload("dpo", 16, 6, 6),
    "grpo-long": Workload("grpo", 32, 2, 64, goal=3.0),
    "sft": Workload("sft", 8, 4, 48),
    "sft-short-system": Workload("sft", 8, 4, 4),
}


def share_of_vowels(completions: list[str], **columns: Any) -> list[float]:
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in completions]


def rows_of(workload: Workload) -> list[dict[str, Any]]:
    """Random words: no two texts share more than chance gives, and no pair is seen twice."""
    rng = random.Random(0)

    def words(count: int) -> str:
        return "".join(f" {word}" for word in rng.choices(_WORDS.split(), k=count))

    def turn(role: str, usual_words: int) -> dict[str, str]:
        count = math.ceil(rng.lognormvariate(math.log(usual_words), 0.6))
        return {"role": role, "content": words(count).lstrip()}

    if workload.algorithm == "sft":  # one epoch, and the three rows that Rollyard holds out
        system = {"role": "system", "content": words(workload.prompt_words).lstrip()}
        return [
            {"messages": [system, *(turn(*each) for each in _EXCHANGE * rng.randint(1, 3))]}
            for _ in range(workload.batch_size * workload.updates + 3)
        ]
    rows: list[dict[str, Any]] = [
        {"prompt": words(workload.prompt_words).lstrip()} for _ in range(200)
    ]
    if workload.algorithm == "dpo":
        for row in rows:
            row |= {side: words(_NEW_TOKENS - 1) for side in ("chosen", "rejected")}
    return rows


def our_speed(name: str, model: str) -> float:
    workload = WORKLOADS[name]
    steps = workload.batch_size * workload.updates
    params = {"batch_size": workload.batch_size, "lr": _LR, "lora_rank": _RANK}
    settings: dict[str, Any] = {"algorithm": workload.algorithm, "steps": steps}
    # TRL neither evaluates nor saves here, so this does both only after the timed span.
    settings["evaluation"] = json.dumps({"every": steps, "episodes": 2, "periodic_episodes": 1})
    if workload.algorithm == "grpo":
        settings["reward"] = f"{__spec__.name}:share_of_vowels"
        params |= {"group_size": _GROUP, "max_new_tokens": _NEW_TOKENS, "kl_coef": _KL}
        params["loss"] = "grpo"
    else:
        params |= {"max_new_tokens": 1} | ({"beta": _BETA} if workload.algorithm == "dpo" else {})
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "rows.jsonl")
        file.write_text("".join(f"{json.dumps(row)}\n" for row in rows_of(workload)))
        settings |= {"dataset": file, "params": json.dumps(params)}
        return rollyard_train(model, settings, one_core=True)["steps_per_second"]


def trl_clock() -> Any:
    """A callback whose `seconds` run from the first update's start to the last one's end."""
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *arguments: Any, **settings: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *arguments: Any, **settings: Any) -> None:
            self.seconds = time.perf_counter() - self.started

    return Clock()


def trl_speed_here(name: str, model: str, is_padding_free: bool) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    workload, clock = WORKLOADS[name], trl_clock()
    settings = {
        "per_device_train_batch_size": workload.batch_size,
        "max_steps": workload.updates,
        "learning_rate": _LR,
        **dict.fromkeys(("bf16", "gradient_checkpointing"), False),
        **dict.fromkeys(("use_cpu", "disable_dropout", "disable_tqdm"), True),
        "save_strategy": "no",
        "report_to": "none",
    }
    parts = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        "train_dataset": datasets.Dataset.from_list(rows_of(workload)),
        "peft_config": peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear"),
        "callbacks": [clock],
    }
    if workload.algorithm == "grpo":
        settings |= {"num_generations": _GROUP, "max_completion_length": _NEW_TOKENS}
        config = trl.GRPOConfig(beta=_KL, loss_type="grpo", **settings)
        trl.GRPOTrainer(args=config, reward_funcs=share_of_vowels, **parts).train()
    elif workload.algorithm == "sft":
        del settings["disable_dropout"]  # it has no such setting, and the model has no dropout
        settings |= {"padding_free": is_padding_free, "max_length": None}
        trl.SFTTrainer(args=trl.SFTConfig(assistant_only_loss=True, **settings), **parts).train()
    else:
        trl.DPOTrainer(args=trl.DPOConfig(beta=_BETA, **settings), **parts).train()
    return workload.batch_size * workload.updates / clock.seconds


def trl_speed(name: str, model: str) -> float:
    """For SFT, the faster of its two ways to batch."""
    command = ["-m", __spec__.name, "--as-trl", "--model", model, name]
    ways = [[], ["--padding-free"]] if WORKLOADS[name].algorithm == "sft" else [[]]
    return max(float(last_line_of(command + way, True)) for way in ways)


def download(*models: str) -> None:
    """Afterwards the contenders run offline. Each has a home of its own, but finds this cache."""
    os.environ.update(HUB_NO_TELEMETRY)
    from huggingface_hub import constants

    from rollyard.nn.language.loading import Source, load_config, load_module, load_tokenizer

    for source in map(Source, models):
        is_classifier = "Classification" in load_config(source).architectures[0]
        load_module(source, "trained scorer" if is_classifier else "generator")
        load_tokenizer(source)
    os.environ.update(HF_HOME=constants.HF_HOME, HF_HUB_OFFLINE="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--as-trl", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--padding-free", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    refuse_unknown(parser, arguments.workloads, WORKLOADS)
    if arguments.as_trl:
        print(trl_speed_here(arguments.workloads[0], arguments.model, arguments.padding_free))
        return
    download(arguments.model)
    print(f"| workload | Rollyard | TRL | ratio | goal |\n{'|---' * 5}|")
    with checked_goals() as goals:
        for name in arguments.workloads:
            contenders = {
                who: functools.partial(measure, name, arguments.model)
                for who, measure in (("Rollyard", our_speed), ("TRL", trl_speed))
            }
            ours, theirs = in_turns(contenders, arguments.repeats).values()
            speeds = " | ".join(f"{statistics.median(each):.2f}" for each in (ours, theirs))
            goal, ratio = WORKLOADS[name].goal, ratio_with_spread(ours, theirs)
            print(f"| {name} | {speeds} | {ratio} | {goal:g}x |", flush=True)
            goals.at_least(f"{name}: the ratio to TRL", median_ratio(ours, theirs), goal)


if __name__ == "__main__":
    main()
