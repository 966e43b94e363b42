"""Comparing, exporting and budgeting language models."""

import json
import shutil
import stat

import numpy as np
import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

import rollyard
from rollyard import InputError, load_policy
from rollyard.api.language_export import export_language_model, require_fitting_options
from rollyard.cli import summary
from rollyard.cli.app import app
from rollyard.launch.debugging import for_debugging
from rollyard.nn.language.loading import Source
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.reports.wording import rate
from rollyard.storage.journal import series
from rollyard.tasks.language.survey import survey
from tests.language import (
    END,
    IDS,
    OPENINGS,
    ROWS,
    SAYS_GOOD,
    experiment_of,
    logits_of,
    merged,
    of_bytes,
    said,
    scripted,
    tiny,
    train,
    trainer_of,
    written,
)
from tests.trials import checked


@pytest.fixture(scope="module")
def chain():
    """Each run adapts other layers at another rank."""
    base, mixed = tiny("llama"), [row | {"completion": " good"} for row in ROWS["grpo"]]
    first, _ = train("sft", {"lora_modules": ["q_proj", "down_proj"]}, base, rows=mixed)
    second, _ = train("dpo", {"lora_rank": 2, "lora_alpha": 7}, str(first.run_dir))
    against_base = {"baseline": base}
    third, _ = train(
        "grpo", {"top_layers": 1}, str(second.run_dir), steps=128, evaluation=against_base
    )
    return base, first, third


def test_a_chain_is_scored_against_its_base(chain):
    base, _, last = chain
    assert last.score.lead_over_baseline_ci95[0] > 0
    assert f"that of {base}; the lead is" in summary.score_text(last.score, [])
    scored = {"dataset": written({"prompt": prompt} for prompt in set(last.score.table["prompt"]))}
    settings = {"reward": SAYS_GOOD, "params": {"max_new_tokens": 4}, "episodes": 48}
    alone = rollyard.evaluate(base, evaluation=scored, **settings)
    assert alone.return_mean == pytest.approx(last.score.baseline_return_mean)
    assert (alone.baseline_return_mean, alone.warnings) == (None, [])


def test_any_model_is_scored_against_any_other_at_any_temperature_and_length(chain):
    _, _, last = chain
    other = scripted({character: {"!": 1} for character in "s!"})  # it has another tokenizer
    params = {"temperature": 0.01, "max_new_tokens": 7}
    score = rollyard.evaluate(last, evaluation={"baseline": other}, params=params)
    assert set(score.table["baseline_completion"]) == {"!" * 7}
    assert score.table.groupby("prompt")["completion"].nunique().median() == 1
    assert "kl" not in score.language.policy
    with pytest.raises(InputError, match="has another tokenizer, so its probabilities"):
        rollyard.evaluate(chain[1], evaluation={"baseline": other})
    with pytest.raises(InputError, match=r"params\.lr has no part in playing"):
        rollyard.evaluate(last, params={"lr": 1})


def test_a_model_is_scored_on_an_experiment_beside_that_experiments_model(chain, tmp_path):
    base, first, _ = chain
    load_policy(first).save(exported := tmp_path / "exported")
    alone = rollyard.evaluate(exported, evaluation={"dataset": written(ROWS["sft"])})
    assert alone.return_mean == pytest.approx(first.score.return_mean, abs=1e-4)
    score = rollyard.evaluate(exported, env=first.run_dir / "experiment.yaml", episodes=48)
    assert score.language.baseline == base
    assert score.lead_over_baseline_ci95[0] > 0


def test_a_chains_adapter_on_its_base_gives_the_merged_models_logits(chain, tmp_path):
    base, _, last = chain
    folders = ["--adapter", str(tmp_path / "a"), "--model", str(tmp_path / "m")]
    arguments = ["export", str(last.run_dir), *folders, "--dtype", "bfloat16", "--json"]
    assert json.loads(CliRunner().invoke(app, arguments).stdout)["base"] == base
    expected = logits_of(merged(last.policy_dir))
    adapted = peft.PeftModel.from_pretrained(merged(base), tmp_path / "a")
    np.testing.assert_allclose(logits_of(adapted), expected, atol=1e-4)
    assert np.abs(logits_of(merged(base)) - expected).max() > 0.5
    small = merged(tmp_path / "m")
    assert small.dtype == torch.bfloat16
    np.testing.assert_allclose(logits_of(small.float()), expected, atol=0.3)
    assert len(load_policy(tmp_path / "m").seen.trained_on) == 46


@pytest.mark.parametrize(("algorithm", "architecture"), [("reward_model", "gpt2"), ("sft", "t5")])
def test_the_adapter_of_a_reward_model_and_of_an_encoder_decoder(algorithm, architecture, tmp_path):
    trainer = trainer_of(algorithm, model=tiny(architecture))
    trainer.train_until(32)
    export_language_model(trainer.export_policy(), tmp_path / "a", tmp_path / "m", "float32")
    kind, given = transformers.AutoModelForSeq2SeqLM, {"decoder_input_ids": torch.tensor(IDS)}
    start = {}
    if algorithm == "reward_model":
        kind, given, start = transformers.AutoModelForSequenceClassification, {}, {"num_labels": 1}
    base = kind.from_pretrained(tiny(architecture), **start)
    models = (
        peft.PeftModel.from_pretrained(base, tmp_path / "a"),
        kind.from_pretrained(tmp_path / "m"),
    )
    found, expected = (
        model(input_ids=torch.tensor(IDS), **given).logits.detach() for model in models
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_export_that_cannot_be_made_says_why_and_overwrites_nothing(chain, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is in the way"):
        export_language_model(load_policy(chain[1]), None, tmp_path, "float32")
    with pytest.raises(InputError, match="dtype: expected one of float32, bfloat16, float16"):
        export_language_model(load_policy(chain[1]), None, tmp_path / "m", "int4")
    for algorithm, rank, reason in (("sft", 0, "params.lora_rank 0"), ("ilql", 4, "critics")):
        policy = trainer_of(algorithm, {"lora_rank": rank}).export_policy()
        with pytest.raises(InputError, match=f"has no adapter: .*{reason}"):
            export_language_model(policy, tmp_path / "a", None, "float32")
    with pytest.raises(InputError, match="with --adapter DIR or --model DIR"):
        require_fitting_options("language", tmp_path / "a.onnx", None, None, None, None)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_model_of_sft_serves_as_its_base_did(tmp_path):
    base = shutil.copytree(scripted({character: {"!": 1} for character in "s!"}), tmp_path / "base")
    settings = {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.1, "eos_token_id": END}
    transformers.GenerationConfig(**settings).save_pretrained(base)
    policy = trainer_of("sft", {"max_new_tokens": 32}, str(base)).export_policy()
    policy.save(tmp_path / "out")
    found = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (found.max_new_tokens, found.top_p, found.repetition_penalty) == (None, 0.8, 1.1)
    assert load_policy(tmp_path / "out").generate("is") == "!" * 1024
    modes = {stat.S_IMODE(f.stat().st_mode) for f in (tmp_path / "out").rglob("*") if f.is_file()}
    assert modes == {stat.S_IMODE((base / "config.json").stat().st_mode)}


def test_the_exported_model_has_the_template_and_the_variables_that_it_learned_with(tmp_path):
    template = "{{ tone }}{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    settings = {"chat_template": template, "chat_template_kwargs": {"tone": "dry: "}}
    policy = trainer_of("sft", model=of_bytes(), **settings).export_policy()
    policy.save(tmp_path / "whole")
    policy.save_compact(tmp_path / "compact")
    plain = transformers.AutoTokenizer.from_pretrained(tmp_path / "whole")
    for own in (plain, load_policy(tmp_path / "compact").tokenizer.inner):
        assert own.apply_chat_template([said("user", "Hi")], tokenize=False) == "dry: Hi<end>"


def test_a_stop_string_finishes_a_completion_and_a_special_tag_reaches_the_reward():
    tags = ("<|assistant|>", "<answer>", "</answer>")
    steps = dict(
        zip([*tags[:2], "7", tags[2], ".", "!"], [tags[1], "7", tags[2], *".!!"], strict=True)
    )
    model = scripted({token: {after: 1} for token, after in steps.items()}, special=tags)
    rows = [{"question": prompt, "answer": 7} for prompt in OPENINGS]
    rewards = ["number", {"regex": "<answer>7</answer>"}]

    def trainer(**params):
        return trainer_of("grpo", {"max_new_tokens": 9} | params, model, rows=rows, reward=rewards)

    assert trainer().train_until(16).metrics["train/return_mean"] == 1  # the check fails it
    stopping = trainer(stop_strings="</answer>.")
    progress = stopping.train_until(16)
    assert [progress.metrics[f"train/{n}"] for n in ("return_mean", "length", "unfinished")] == [
        2,
        4,
        0,
    ]
    message = stopping.export_policy().chat([said("user", "So?")])
    assert message == said("assistant", "<answer>7</answer>.")
    assert progress.samples[0] | {"prompt": ""} == {
        **{"prompt": "", "completion": "<answer>7</answer>.", "finished": True},
        **{"reward": 2, "reward/number": 1, "reward/regex": 1},
    }


def test_the_budget_in_epochs_and_the_warm_up():
    params = {"epochs": 2, "batch_size": 23, "warmup": 0.5, "lr_schedule": "linear"}
    result, notices = train("sft", params, steps=5000, evaluation={"every": 46})
    events = result._folder.events()
    assert (result.env_steps, series(events, "train/epochs")[-1][1]) == (92, 2)
    assert "steps: params.epochs=2 sets it to 92." in notices
    assert [lr for _, lr in series(events, "update/lr")] == pytest.approx(
        [0.005, 0.01, 0.01, 0.005]
    )


def test_lora_adapts_the_modules_that_are_named():
    weights = trainer_of("sft", {"lora_modules": "v_proj"}, tiny("llama")).export_policy().weights
    assert {name.split(".")[4] for name in weights} == {"v_proj"}
    with pytest.raises(InputError, match=r"have no query\. They have down_proj, gate_proj"):
        checked(experiment_of("sft", {"lora_modules": ["query"]}, tiny("llama")))


def test_a_long_row_that_shares_nothing_gets_no_mask_and_only_the_logits_that_it_needs():
    model = open_model(Tokenizer(Source(tiny("llama"))), "generator", micro_batch_tokens=16)
    alone, pair = [Tokens((9,) * 40, (10, 11))], [Tokens((9,) * 40, (at,)) for at in (10, 11)]
    (plain,), (tree,) = model.batches([alone]), model.batches([pair])
    assert (set(plain.inputs), plain.kept.sum()) == ({"input_ids", "logits_to_keep"}, 2)
    assert tree.inputs["attention_mask"].shape == (1, 1, 40, 40)


def test_with_mixed_precision_a_stored_model_and_a_judge_take_half_the_memory(chain):
    model = load_policy(chain[1]).on(torch.device("cpu"), is_mixed_precision=True)
    assert {weights.dtype for weights in model.module.parameters()} == {torch.bfloat16}
    assert {buffer.dtype for buffer in model.module.buffers()} == {torch.float32}
    judge = {"judge": tiny("llama", max_position_embeddings=256), "principles": "be good"}
    needs = [
        survey(experiment_of("grpo", {"mixed_precision": True}, reward=reward)).details["language"]
        for reward in (judge, SAYS_GOOD)
    ]
    trainer = trainer_of("grpo", {"mixed_precision": True}, reward=judge)
    of_judge = trainer.sampler.rewards._parts["judge"]
    assert of_judge._model.module.dtype == torch.bfloat16
    assert needs[0]["memory_bytes"] - needs[1]["memory_bytes"] == 2 * of_judge.weights


def test_debug_asks_nothing_of_an_env_and_a_slow_rate_can_be_read():
    assert for_debugging(experiment := experiment_of("sft")) == experiment
    assert [rate(each) for each in (0.042, 2.85, 1500.2)] == [
        "0.042 steps/s",
        "2.9 steps/s",
        "1,500 steps/s",
    ]
