"""What users wait for with a trained policy, beside Stable-Baselines3 with the very same network.

python -m benchmarks.waiting [ENV ...]

Each env's contenders take turns on one core, and are timed in CPU seconds.
"""

import contextlib
import http.client
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import psutil

from benchmarks.commands import (
    chosen_names,
    in_turns,
    last_line_of,
    median_ratio,
    ratio_with_spread,
)
from benchmarks.goals import checked_goals

EPISODES = {"CartPole-v1": 100, "Pendulum-v1": 100, "HalfCheetah-v5": 16}
FEW_ROWS, MANY_ROWS = 10, 100_000
_LEAST_RATIOS = {"evaluate": 1.3, "record": 1.3}  # and 1 for the others
_TURNS, _LEAST_SECONDS, _REQUESTS, _CHILD = 3, 0.2, 1000, "--in-this-process"
_JSON = {"Content-Type": "application/json"}


def rate(work: Callable[[], int]) -> Callable[[], float]:
    """`work` returns how many rows or env steps it has dealt with."""

    def measure() -> float:
        started, done = time.process_time(), 0
        while (seconds := time.process_time() - started) < _LEAST_SECONDS:
            done += work()
        return done / seconds

    return measure


@contextlib.contextmanager
def served(arguments: list[str], observation: np.ndarray) -> Iterator[Callable[[], float]]:
    """Start a server that prints its address. The measure is requests a CPU second of its own."""
    body = json.dumps({"observation": observation.tolist()}).encode()
    with psutil.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as server:
        address = urlsplit(server.stdout.readline().strip())

        def measure() -> float:
            before = sum(server.cpu_times()[:2])
            with contextlib.closing(http.client.HTTPConnection(address.netloc)) as connection:
                for _ in range(_REQUESTS):
                    connection.request("POST", address.path, body, _JSON)
                    if b"action" not in (reply := connection.getresponse().read())[:8]:
                        sys.exit(f"the server answered {reply!r}")
            return _REQUESTS / (sum(server.cpu_times()[:2]) - before)

        try:
            measure()  # it may still be starting
            yield measure
        finally:
            server.terminate()


def rates_on(env: str) -> dict[str, dict[str, list[float]]]:
    """For each feature, each turn's rate. It writes to the working folder."""
    import gymnasium
    import mlflow.pyfunc
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    import rollyard
    from rollyard.tracking.mlflow_model import save_model

    theirs = PPO("MlpPolicy", env, seed=0, device="cpu").learn(2048)
    theirs.save("model.zip")
    command = ["-m", "rollyard", "import", "model.zip", "--env", env, "--output", "policy"]
    subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
    save_model(Path("policy"), Path("model"))
    policy, model = rollyard.load_policy("policy"), mlflow.pyfunc.load_model("model")
    episodes, folders = EPISODES[env], map(str, itertools.count())

    def their_episodes() -> int:
        made = Monitor(gymnasium.make(env))
        return sum(evaluate_policy(theirs, made, episodes, return_episode_rewards=True)[1])

    def our_score() -> int:
        """The random policy's episodes take time too, and are not counted."""
        return int(rollyard.evaluate("policy", episodes=episodes).table["length"].sum())

    def our_recording() -> int:
        return rollyard.record("policy", episodes=episodes, output=next(folders)).steps

    def on(rows: np.ndarray, predict: Callable[[np.ndarray], Any]) -> Callable[[], int]:
        return lambda: len(predict(rows))

    pairs = {"evaluate": (our_score, their_episodes), "record": (our_recording, their_episodes)}
    for count in (FEW_ROWS, MANY_ROWS):
        shape = count, *theirs.observation_space.shape
        rows = np.random.default_rng(0).standard_normal(shape, np.float32)
        peer = on(rows, lambda rows: theirs.predict(rows, deterministic=True)[0])
        pairs[f"act_batch, {count:,} rows"] = on(rows, policy.act_batch), peer
        pairs[f"the MLflow model, {count:,} rows"] = on(rows, model.predict), peer
    rates = {
        feature: in_turns({"ours": rate(ours), "theirs": rate(peer)}, _TURNS)
        for feature, (ours, peer) in pairs.items()
    }
    with (
        served(["-m", "rollyard", "serve", "policy", "--port", "0"], rows[0]) as our_server,
        served(["-m", "benchmarks.peer_server", "model.zip"], rows[0]) as their_server,
    ):
        return rates | {"serve": in_turns({"ours": our_server, "theirs": their_server}, _TURNS)}


def main() -> None:
    envs = chosen_names(EPISODES, __doc__)
    print(f"| env | feature | how many a second | over Stable-Baselines3 |\n{'|---' * 4}|")
    with checked_goals() as goals:
        for env in envs:
            found = json.loads(last_line_of(["-m", "benchmarks.waiting", _CHILD, env], True))
            for feature, rates in found.items():
                ours, theirs = rates["ours"], rates["theirs"]
                cells = f"{statistics.median(ours):,.0f} | {ratio_with_spread(ours, theirs)}"
                print(f"| {env} | {feature} | {cells} |", flush=True)
                least = _LEAST_RATIOS.get(feature, 1)
                goals.at_least(f"{env}, {feature}: the ratio", median_ratio(ours, theirs), least)


if __name__ == "__main__":
    if sys.argv[1:2] == [_CHILD]:
        print(f"\n{json.dumps(rates_on(sys.argv[2]))}")
    else:
        main()
