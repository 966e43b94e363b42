"""Trains on a GPU through the whole loop, stops, resumes, and times it beside one CPU core.

python -m benchmarks.gpu_training    # `cpu` tries the benchmark itself; other words choose cases

It starts neither Ray nor MLflow. A resumed run must end with the very weights of one that was never
stopped, and its exported policy must act.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.goals import checked_goals
from rollyard.api.arguments import settings_layer
from rollyard.config.loading import resolve
from rollyard.nn.devices import facts_of, training_device

_IMAGES = "tests.known_envs:Sprites"
_WIDE = {"policy.hidden": [1024, 1024], "params": {"num_envs": 256, "minibatch_size": 2048}}
_HEATERS = "benchmarks.torch_heaters:Heaters"
_MANY_HEATERS = {
    "params": {"num_envs": 4096, "rollout_steps": 24, "minibatch_size": 24_576, "epochs": 4},
    "policy": {"hidden": [256, 256], "critic_only": ["critic"]},
    "objective": {"subject_to": {"info.cost": "<= 10"}},
}
_CALLS, _PICKS = "envs.dispatch:Dispatch", {"policy.picks": "observation"}
# The env, the steps in each half of the run, and the settings.
CASES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "ppo, small MLP": ("CartPole-v1", 8192, {}),
    "ppo, 1024x1024 MLP": ("CartPole-v1", 16384, _WIDE),
    "ppo, LSTM": ("CartPole-v1", 4096, {"policy.memory": "lstm"}),
    "ppo, transformer": ("CartPole-v1", 4096, {"policy.memory": "transformer"}),
    "ppo, CNN": (_IMAGES, 4096, {}),
    "ppo, CNN and GRU": (_IMAGES, 4096, {"policy.memory": "gru"}),
    "ppo, RND": ("CartPole-v1", 4096, {"params.exploration": "rnd"}),
    "ppo, 4,096 heaters in torch": (_HEATERS, 491_520, _MANY_HEATERS),
    "ppo, pooled sets": (_CALLS, 4096, _PICKS),
    "ppo, attention over sets": (_CALLS, 2048, _PICKS | {"policy.set_encoder": "attention"}),
    "ppo, graphs": ("envs.transmitters:Transmitters", 4096, _PICKS),
    "a2c": ("CartPole-v1", 4096, {"algorithm": "a2c"}),
    "trpo": ("CartPole-v1", 8192, {"algorithm": "trpo"}),
    "dqn": ("CartPole-v1", 2048, {"algorithm": "dqn", "params.learning_starts": 256}),
    "dqn, sets": (_CALLS, 768, _PICKS | {"algorithm": "dqn", "params.learning_starts": 256}),
    "rainbow, CNN": (_IMAGES, 768, {"algorithm": "rainbow", "params.learning_starts": 256}),
    "td3": ("Pendulum-v1", 768, {"algorithm": "td3", "params.learning_starts": 256}),
    "sac": ("Pendulum-v1", 768, {"algorithm": "sac", "params.learning_starts": 256}),
}


def measure(name: str, device: torch.device) -> tuple[float, bool]:
    """The env steps a second in the second half, and whether a resumed run ends the same."""
    env, steps, settings = CASES[name]
    if env == _HEATERS:
        settings = settings | {"env_config": {"device": str(device)}}
    experiment = resolve(env, settings_layer(settings | {"steps": 10 * steps})).experiment

    def new_loop() -> Any:
        return contextlib.closing(experiment.spec.build_loop(experiment, device))

    with tempfile.TemporaryDirectory() as folder:
        with new_loop() as whole:
            half = whole.train_until(steps).env_steps
            whole.save(Path(folder))
            started = time.perf_counter()
            end = whole.train_until(2 * half).env_steps
            seconds = time.perf_counter() - started
            expected = whole.learner.network.arrays()
        with new_loop() as resumed:
            resumed.load(Path(folder))
            resumed.train_until(2 * half)
            weights, policy = resumed.learner.network.arrays(), resumed.export_policy()
    policy.act(policy.observation_space.sample())
    return (end - half) / seconds, all(np.array_equal(weights[k], expected[k]) for k in expected)


def main(arguments: list[str]) -> None:
    device = training_device(is_gpu_asked="cpu" not in arguments)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__} on {', '.join(facts_of(device).values())}\n")
    print("| case | resumes exactly | env steps/s | on one CPU core |\n|---|---|---|---|")
    parts = [word for word in arguments if word != "cpu"]
    with checked_goals() as goals:
        for name in CASES:
            if parts and not any(part in name for part in parts):
                continue
            speed, is_same = measure(name, device)
            on_cpu, _ = measure(name, torch.device("cpu"))
            print(f"| {name} | {'yes' if is_same else 'NO'} | {speed:,.0f} | {on_cpu:,.0f} |")
            goals.require(is_same, f"{name} ends with other weights after a resume")


if __name__ == "__main__":
    main(sys.argv[1:])
