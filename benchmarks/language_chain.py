"""SFT, DPO and GRPO in a chain on SmolLM2-135M: its score against its base, and its way out.

python -m benchmarks.language_chain [--storage DIR]

It fails unless the chain beats its base, its adapter gives the merged model's logits in plain PEFT,
and OpenAI's client gets the right answer from `rollyard serve`.
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.commands import rollyard_json, rollyard_train, started
from benchmarks.goals import checked_goals
from benchmarks.language_speed import MODEL, download
from rollyard.reports.wording import number, range_text

_STAGES = {
    "sft": {"steps": 352, "params": {"lr": 1e-3, "warmup": 0.1, "lr_schedule": "cosine"}},
    "dpo": {"steps": 48, "params": {"lr": 5e-5}},
    "grpo": {"steps": 96, "params": {"lr": 1e-4}, "reward": "number"},
}
_HELD_OUT = 100


def rows() -> list[dict[str, Any]]:
    """One file serves all three runs, as the columns that each reads differ."""
    pairs = {tuple(random.Random(seed).sample(range(10, 100), 2)) for seed in range(600)}
    return [
        {
            "question": f"Which is larger, {first} or {second}?",
            "answer": max(first, second),
            "chosen": str(max(first, second)),
            "rejected": str(min(first, second)),
        }
        for first, second in sorted(pairs)
    ]


def train_chain(folder: Path) -> dict[str, Any]:
    """The result of its last run, which is scored against the base."""
    (file := folder / "larger.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows()))
    model = MODEL
    for algorithm, own in _STAGES.items():
        evaluation = {"episodes": _HELD_OUT, "periodic_episodes": 16, "every": own["steps"]}
        settings = own | {"algorithm": algorithm, "dataset": file, "storage": folder / "runs"}
        settings["params"] = json.dumps(own["params"] | {"max_new_tokens": 12})
        settings |= {
            "evaluation": json.dumps(evaluation | {"baseline": MODEL}),
            "resources.cpus": len(os.sched_getaffinity(0)),
        }
        result = rollyard_train(model, settings)
        score, base = number(result["eval_return_mean"]), number(result["baseline_return_mean"])
        lead, measure = range_text(result["lead_over_baseline_ci95"]), result["language"]["measure"]
        print(f"{algorithm}: {measure} {score}, the base's {base}, the lead {lead}", flush=True)
        model = result["run_dir"]
    return result


def difference_of_adapter(run: str, folder: Path) -> float:
    """The largest one between its logits on the base and the merged model's."""
    import peft
    import transformers

    assert rollyard_json("export", run, "--adapter", folder / "adapter")["base"] == MODEL
    load = transformers.AutoModelForCausalLM.from_pretrained
    adapted = peft.PeftModel.from_pretrained(load(MODEL, dtype="float32"), folder / "adapter")
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)("Is 7 larger?", return_tensors="pt")
    return (adapted(**ids).logits - load(f"{run}/policy")(**ids).logits).abs().max().item()


def answer_of_server(run: str) -> str | None:
    import openai

    with started(["-m", "rollyard", "serve", run, "--port", "0"]) as (server, folder):
        try:
            while not (url := (folder / "out").read_text().strip()) and server.poll() is None:
                time.sleep(0.2)
            asked = [{"role": "user", "content": "Which is larger, 23 or 81?"}]
            chats = openai.OpenAI(base_url=url, api_key="none").chat.completions
            return (
                chats.create(model="chain", messages=asked, temperature=0)
                .choices[0]
                .message.content
            )
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", type=Path, help="a new folder to keep the runs in")
    arguments = parser.parse_args()
    download(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.storage or Path(scratch)).resolve()).mkdir(exist_ok=True)
        result = train_chain(folder)
        difference = difference_of_adapter(result["run_dir"], folder)
        print(f"The adapter's logits differ from the merged model's by {difference:.1g}.")
        answer = answer_of_server(result["run_dir"])
        print(f"OpenAI's client asked for the larger of 23 and 81, and got {answer!r}.")
    with checked_goals() as goals:
        goals.above("the lower bound of the chain's lead", result["lead_over_baseline_ci95"][0], 0)
        goals.at_most("the difference of the adapter's logits", difference, 0.01)
        goals.require(answer == "81", f"the server answered {answer!r}, and must answer '81'")


if __name__ == "__main__":
    main()
