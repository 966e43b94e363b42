"""Language agents through the real commands, on tiny models."""

import json
import re
import shlex
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest

import rollyard
from tests import agents
from tests.e2e.command import ROOT, Command, curve, newest_run, wait_for
from tests.e2e.relay import free_port
from tests.language import flat, merged, scripted

pytestmark = pytest.mark.slow

GUIDE = (ROOT / "docs/agents.md").read_text()


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", GUIDE)


def test_the_guide_goes_from_a_function_to_a_served_agent(tmp_path):
    """Its model answers any question with one call, and any result with that call's product."""
    calling, port = agents.call("multiply", '{"a": 47, "b": 83}'), str(free_port())
    chain = {"?": {calling: 1}, "</tool_response>": {"3901": 1}}
    chain |= {text: {agents.END: 1} for text in (calling, "3901")}
    model = scripted(chain, [calling, "3901", "</tool_response>"], agents.BARE_CHAT)

    def python(block):
        script = block.replace("8000", port)
        return Command("-c", script, cwd=tmp_path, program=[sys.executable]).finish().stdout

    tool, data, client = blocks("python")
    (tmp_path / "tools.py").write_text(tool)
    python(data)
    for name, text in zip(("calls", "agent"), blocks("yaml"), strict=True):
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model)
        (tmp_path / f"{name}.yaml").write_text(text)
    lines = "".join(blocks("sh")).replace("8000", port).splitlines()
    sft, check, train, serve = (shlex.split(line, comments=True)[1:] for line in lines)
    Command(*sft, cwd=tmp_path).finish()
    shown = Command(*check, cwd=tmp_path).finish().stdout
    assert f"«{calling}<end>»<tool_response>3901</tool_response>«3901<end>»" in shown
    result = Command(*train, "--json", cwd=tmp_path).finish().json()
    figures = result["language"]["policy"]
    assert (figures["turns"], figures["calls"], figures["bad_calls"]) == (2, 1, 0)
    assert "tool: 3901\nassistant: 3901" in Path(result["report"]).read_text()

    server = Command(*serve, cwd=tmp_path)
    try:
        wait_for(lambda: server.stdout.endswith("/v1\n"), "the address")
        assert python(client) == "['What is 47 times 83?', '', '3901', '3901']\n"
    finally:
        server.process.terminate()
        server.process.wait()

    store = mlflow.MlflowClient(result["tracking_uri"])
    where = {"locations": [store.get_run(result["mlflow_run_id"]).info.experiment_id]}
    traces = store.search_traces(**where, run_id=result["mlflow_run_id"])
    assert len(traces) == 4 * len(curve(result["run_dir"], "train/turns"))
    spans = traces[0].data.spans
    assert [span.name for span in spans] == ["episode", "model", "multiply", "model"]
    assert (spans[2].inputs, spans[2].outputs) == ({"a": 47, "b": 83}, "3901")
    Command("delete", result["run_dir"], "--yes", cwd=tmp_path).finish()
    assert not store.search_traces(**where)


def test_a_run_that_is_killed_between_two_turns_resumes_to_the_same_weights(tmp_path):
    fuse = tmp_path / "fuse"
    given = {"steps": 256, "env_config": {"file": str(fuse)}, "resources": {"restarts": 0}}
    whole, _ = agents.train(env=agents.Fatal, **given)
    settings = agents.settings_of(env=agents.named(agents.Fatal), **given)
    (tmp_path / "a.json").write_text(json.dumps(settings))
    fuse.write_text("205")
    assert Command("train", "a.json", cwd=tmp_path).process.wait() != 0
    run = newest_run(tmp_path)
    assert (fuse.read_text(), run.checkpoints.next_number > 1) == ("0", True)

    Command("resume", cwd=tmp_path).finish()
    for name in ("train/return_mean", "update/gradient_norm", "final/return_mean"):
        assert curve(run.path, name) == curve(whole.run_dir, name)
    rollyard.load_policy(whole.run_dir).save(tmp_path / "whole")
    both = (flat(merged(each).state_dict()) for each in (run.policy_dir, tmp_path / "whole"))
    np.testing.assert_array_equal(*both)
