"""Whole commands on one GPU, which Ray hands out, with MLflow.

python -m benchmarks.gpu_runs    # `cpu` tries the benchmark itself; other words choose cases

Each must end with a score, and every trial's journal must say that it trained on the card.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.commands import rollyard, rollyard_json, started
from benchmarks.goals import checked_goals
from benchmarks.gpu_check_language import model_folder
from tests.agents import guesser

_AT_ONCE = 3
_SHORT = {"steps": 20_000, "evaluation.episodes": 20}
_SWEEP = {"search.trials": 8, "search.finalist_seeds": 2, "resources.gpus": 0.25}
_HEATERS = {"params.num_envs": 1024, "env_config.device": "cuda", "steps": 1_000_000}


def cases(scratch: Path) -> dict[str, tuple[str, str, dict[str, Any]]]:
    """The command, the env or the model, and the settings."""
    logs, prompts = scratch / "logs.parquet", scratch / "prompts.jsonl"
    teacher = rollyard_json("train", "CartPole-v1", steps=20_000, storage=scratch / "teacher")
    rollyard_json("record", teacher["run_dir"], "--output", logs, "--episodes", 50)
    prompts.write_text("".join(f'{{"prompt": "{word}"}}\n' for word in range(3, 300)))
    language = {"algorithm": "grpo", "dataset": prompts, "reward": "{regex: '7'}", "steps": 128}
    episodes = {"algorithm": "grpo", "env": "tests.agents:Echo", "steps": 128}
    language["params.max_new_tokens"] = episodes["params.max_new_tokens"] = 8
    return {
        "ppo": ("train", "CartPole-v1", _SHORT),
        "ppo, env runners": ("train", "CartPole-v1", _SHORT | {"resources.env_runners": 2}),
        "ppo, a simulator on the card": ("train", "benchmarks.torch_heaters:Heaters", _HEATERS),
        "a sweep, four trials to the card": ("tune", "CartPole-v1", _SHORT | _SWEEP),
        "mappo": ("train", "tests.games:Repeat", {"algorithm": "mappo", "steps": 8192}),
        "iql": ("train", "CartPole-v1", _SHORT | {"algorithm": "iql", "dataset": logs}),
        "rllib_ppo": ("train", "CartPole-v1", _SHORT | {"algorithm": "rllib_ppo", "steps": 8000}),
        "impala": ("train", "CartPole-v1", _SHORT | {"algorithm": "impala"}),
        "appo": ("train", "CartPole-v1", _SHORT | {"algorithm": "appo"}),
        "grpo, a text env": ("train", guesser(), episodes),
        "grpo": ("train", model_folder().name, language),
    }


def devices_in(folder: Path) -> set[str]:
    """Those that any trial under it has trained on."""
    lines = (line for file in folder.rglob("*.jsonl") for line in file.read_text().splitlines())
    return {json.loads(line).get("facts", {}).get("device") for line in lines} - {None}


def measure(command: str, subject: str, settings: dict[str, Any]) -> tuple[set[str], float, str]:
    """The devices, the seconds, and the error if there is one."""
    start = time.perf_counter()
    with started(rollyard(command, subject, settings)) as (process, folder):
        error = (folder / "err").read_text()[-3000:] if process.wait() else ""
        return devices_in(folder / "runs"), time.perf_counter() - start, error


def main(arguments: list[str]) -> None:
    parts, is_on_cpu = [word for word in arguments if word != "cpu"], "cpu" in arguments
    with tempfile.TemporaryDirectory() as scratch, checked_goals() as goals:
        pool, pending = ThreadPoolExecutor(_AT_ONCE), {}
        for name, (command, subject, settings) in cases(Path(scratch)).items():
            if parts and not any(part in name for part in parts):
                continue
            settings = {"resources.gpus": 1} | settings
            if is_on_cpu:
                settings = {k: v for k, v in settings.items() if not k.endswith(("gpus", "device"))}
            pending[name] = pool.submit(measure, command, subject, settings)
        print("| case | trained on | seconds |\n|---|---|---|")
        for name, future in pending.items():
            devices, seconds, error = future.result()
            print(f"| {name} | {', '.join(devices)} | {seconds:.0f} |", flush=True)
            goals.require(not error, f"{name} failed:\n{error}")
            goals.require(devices == {"cpu" if is_on_cpu else "cuda:0"}, f"{name} used {devices}")


if __name__ == "__main__":
    main(sys.argv[1:])
