"""docs/logs.md, run as it is written: from a CSV file to a served policy, and a second round."""

import json
import re
import shlex
import sys

import numpy as np
import pandas as pd
import pytest
import requests

import rollyard
from benchmarks.hidden_worlds import Dosing
from tests.e2e.command import ROOT, Command, wait_for
from tests.e2e.relay import free_port

pytestmark = pytest.mark.slow

GUIDE = (ROOT / "docs/logs.md").read_text().partition("## The algorithms")[0]


class Ward(Dosing):
    """Heavy patients clear the drug sooner, and some were never weighed."""

    def start(self, count, rng):
        state = super().start(count, rng)
        weight = (40 + 100 * state["clearance"]).round()
        weight[rng.random(count) < 0.05] = np.nan
        return state | {"weight": weight, "ward": rng.choice(["east", "west"], count)}


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", GUIDE)


def test_the_guide_goes_from_a_file_to_a_second_round_and_a_kill_loses_nothing(tmp_path):
    world, port, rng = Ward(), str(free_port()), np.random.default_rng(0)
    table = world.logs(1200, 0).rename(columns={"case": "patient"})
    table[blocks("csv")[0].splitlines()[0].split(",")].to_csv(tmp_path / "visits.csv", index=False)
    (tmp_path / "dosing.yaml").write_text(blocks("yaml")[0])
    lines = "".join(blocks("sh")).replace("8000", port).splitlines()
    check, train, serve, evaluate, second = (shlex.split(line)[1:] for line in lines)

    def run(arguments):
        return Command(*arguments, "--json", cwd=tmp_path).finish().json()

    def python(block):
        script = block.replace("8000", port)
        return Command("-c", script, cwd=tmp_path, program=[sys.executable]).finish().stdout

    assert run(check)["logs"]["explored"] == pytest.approx(0.3, abs=0.03)
    first = run(train)
    value = world.value(rollyard.load_policy(first["run_dir"]).act_batch)
    assert (value > 6.8, first["lead_over_baseline_ci95"][0] > 1) == (True, True)
    assert first["eval_return_mean"] == pytest.approx(value, abs=0.25)
    assert int(python(blocks("python")[0])) in (2, 3)

    server, answered = Command(*serve, cwd=tmp_path), 1
    try:
        wait_for(lambda: server.stdout, "the server")
        assert float(python(blocks("python")[1]).split()[1]) in (0.925, 0.025)
        with requests.Session() as http:
            http.trust_env, url, state = False, f"http://127.0.0.1:{port}", world.start(40, rng)
            for day in range(world.horizon):
                rows = enumerate(json.loads(pd.DataFrame(state).to_json(orient="records")))
                bodies = ({"observation": row, "session": patient} for patient, row in rows)
                answers = [http.post(f"{url}/act", json=body).json() for body in bodies]
                state, rewards = world.step(state, np.array([a["action"] for a in answers]), rng)
                for answer, reward in zip(answers, rewards, strict=True):
                    body = {"id": answer["id"], "reward": reward, "terminated": day == 7}
                    answered += http.post(f"{url}/reward", json=body).ok
    finally:
        server.process.kill()

    score = run(evaluate)
    assert (score["episodes"], round(41 * score["episode_length_mean"])) == (41, answered)
    again = run(second)
    assert world.value(rollyard.load_policy(again["run_dir"]).act_batch) > value - 0.1
    assert again["logs"]["probabilities"] == "logged"

    import mlflow

    model = mlflow.pyfunc.load_model(str(next((tmp_path / "runs").rglob("MLmodel")).parent))
    assert (
        model.predict(table.tail(50)).tolist()
        == model._model_impl.policy.act_batch(table.tail(50)).tolist()
    )
