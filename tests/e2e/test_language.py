"""A tiny language model through the real commands."""

import json
import sys
from pathlib import Path

import mlflow
import openai
import pandas as pd
import pytest

import rollyard
from tests.e2e.command import Command, curve, newest_run, wait_for
from tests.e2e.test_resume import kill_everything
from tests.language import OPENINGS, said, settings_of, tiny, train

pytestmark = pytest.mark.slow

ALONE = """
import sys, transformers
sys.modules["rollyard"] = sys.modules["peft"] = None
generate = transformers.pipeline("text-generation", sys.argv[1])
print(generate("my film was", do_sample=False, return_full_text=False)[0]["generated_text"])
"""


def test_a_killed_run_resumes_to_the_same_curve_and_its_model_opens_anywhere(tmp_path):
    given = {"steps": 1280, "evaluation": {"every": 128}}
    whole, _ = train("grpo", **given)
    (tmp_path / "a.json").write_text(json.dumps(settings_of("grpo", **given) | {"model": tiny()}))
    command = Command("train", "a.json", cwd=tmp_path)
    run = newest_run(tmp_path)
    kill_everything(command, lambda: run.checkpoints.next_number > 3)
    assert run.end() is None
    assert len(rollyard.load_policy(run.path).generate(["my", "our"])) == 2

    resumed = Command("resume", "--json", cwd=tmp_path, sockets=True).finish()
    result = resumed.json()
    for name in ("train/return_mean", "train/kl", "eval/return_mean", "final/return_mean"):
        assert curve(run.path, name) == curve(whole.run_dir, name)
    assert result["lead_over_baseline_ci95"][0] > 0
    assert result["language"]["policy"]["kl"] > 0
    assert not resumed.peers
    assert "had equal rewards" in Path(result["report"]).read_text()

    plain = Command("-c", ALONE, result["policy_dir"], cwd=tmp_path, program=[sys.executable])
    (expected,) = rollyard.load_policy(run.path).generate(["my film was"], sample=False)
    assert plain.finish().stdout == f"{expected}\n"
    client = mlflow.MlflowClient(result["tracking_uri"])
    stored = Path(client.download_artifacts(result["mlflow_run_id"], "", str(tmp_path)))
    assert (stored / "completions.txt").read_text().count("\nAfter: ") == 20
    samples = pd.read_json(stored / "samples.json", orient="split")
    assert samples["step"].tolist() == [step for step in range(16, 1281, 16) for _ in range(4)]
    assert samples["reward/says_good"].tolist() == samples["reward"].tolist()
    model = mlflow.pyfunc.load_model(str(stored / "policy"))
    prompts = pd.DataFrame({"prompt": ["my film was"] * 100})  # so many samples would differ
    assert model.predict(prompts, {"sample": False}) == [expected] * 100


def test_a_sweep_on_ray_confirms_its_winner(tmp_path):
    search = {"method": "grid", "space": {"params.lr": {"choice": [1e-6, 0.01]}}}
    search |= {"finalist_seeds": 0, "confirm_seeds": 5, "parallel": 1}
    settings = settings_of("sft", {"lr": 1e-6}, storage=tmp_path, search=search)
    result = rollyard.tune(tiny(), progress=False, **settings)
    assert (result.best_settings, result.confirmation.verdict) == ({"params.lr": 0.01}, "better")
    assert result.model_uri == "models:/sft@winner"
    assert (result.policy_dir / "model.safetensors").is_file()


def test_openais_client_gets_the_models_answer_and_others_get_none(tmp_path):
    rows = [{"question": prompt, "response": " good"} for prompt in OPENINGS]
    result, _ = train("sft", rows=rows, steps=256, evaluation={"actions": "greedy"})
    served = Command("serve", result.run_dir, "--port", "0", cwd=tmp_path)
    try:
        wait_for(lambda: served.stdout.endswith("/v1\n"), "the address")
        client = openai.OpenAI(base_url=served.stdout.strip(), api_key="none", max_retries=0)
        asked = {"model": "any", "messages": [said("user", "my film was")], "max_tokens": 8}
        message = client.chat.completions.create(**asked).choices[0].message
        assert (
            message.content
            == " good"
            == rollyard.load_policy(result).chat(asked["messages"])["content"]
        )
        chunks = client.chat.completions.create(**asked, stream=True)
        assert (
            "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)
            == " good"
        )
        with pytest.raises(openai.BadRequestError, match="which is not this machine"):
            client.chat.completions.create(**asked, extra_headers={"Host": "shop.example"})
        with pytest.raises(openai.BadRequestError, match="gives one choice"):
            client.chat.completions.create(**asked, n=3)
        with pytest.raises(openai.NotFoundError, match="This server answers"):
            client.post(served.stdout.strip().replace("v1", "reset"), cast_to=object)
    finally:
        served.process.terminate()
        served.process.wait()
