"""Comparing, exporting and budgeting language models, and the families that need care."""

import json
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

import rollyard
from rollyard import InputError, load_policy
from rollyard.algorithms.language.learner import Step
from rollyard.algorithms.language.objectives import Sample
from rollyard.api.language_export import export_language_model, require_fitting_options
from rollyard.cli import summary
from rollyard.cli.app import app
from rollyard.nn.language.loading import Source
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.storage.journal import series
from rollyard.tasks.language.survey import survey
from tests.language import (
    END,
    LLAMA_LIKE,
    OPENINGS,
    ROWS,
    SAYS_GOOD,
    SIZES,
    experiment_of,
    of_bytes,
    said,
    scripted,
    settings_of,
    tiny,
    tokenizer,
    train,
    trainer_of,
    written,
)
from tests.trials import checked

IDS = torch.tensor([[9, 10, 11, 12, 13]])


def logits_of(model):
    return model(IDS).logits.numpy(force=True)


def merged(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def chain():
    """Each run adapts other layers at another rank."""
    base, mixed = tiny("llama"), [row | {"completion": " good"} for row in ROWS["grpo"]]
    first, _ = train("sft", {"lora_modules": ["q_proj", "down_proj"]}, base, rows=mixed)
    second, _ = train("dpo", {"lora_rank": 2, "lora_alpha": 7}, str(first.run_dir))
    against_base = {"baseline": base}
    third, _ = train("grpo", {"top_layers": 1}, str(second.run_dir), evaluation=against_base)
    return base, first, third


def test_a_chain_is_scored_against_its_base(chain):
    base, _, last = chain
    assert last.score.lead_over_baseline_ci95[0] > 0
    assert f"that of {base}; the lead is" in summary.of_score(last.score, [])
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
    kind, given = transformers.AutoModelForSeq2SeqLM, {"decoder_input_ids": IDS}
    start = {}
    if algorithm == "reward_model":
        kind, given, start = transformers.AutoModelForSequenceClassification, {}, {"num_labels": 1}
    base = kind.from_pretrained(tiny(architecture), **start)
    models = (
        peft.PeftModel.from_pretrained(base, tmp_path / "a"),
        kind.from_pretrained(tmp_path / "m"),
    )
    found, expected = (model(input_ids=IDS, **given).logits.detach() for model in models)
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


def family(tmp_path, name, kind=transformers.AutoModelForCausalLM, vision=None, **changes):
    settings = SIZES | LLAMA_LIKE | {"vocab_size": len(tokenizer()), "max_position_embeddings": 64}
    settings |= {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END} | changes
    if vision is not None:
        settings = {"text_config": settings, "vision_config": vision}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(name, **settings))
    model.save_pretrained(folder := tmp_path / name)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("name", "scale"), [("cohere2", {"logit_scale": 0.0625}), ("granite", {"logits_scaling": 8.0})]
)
def test_ilql_tilts_by_beta_whatever_the_scale_of_the_logits(name, scale, tmp_path):
    trainer = trainer_of("ilql", model=family(tmp_path, name, **scale))
    trainer.train_until(64)
    learner, policy = trainer.learners._learner, trainer.export_policy()
    policy.save(tmp_path / "out")
    with torch.no_grad():
        imitating = learner._model.module(IDS, output_hidden_states=True)
        hidden, tokens = imitating.hidden_states[-1][:, -1:], torch.arange(len(tokenizer()))[None]
        values = learner._heads.action_values(hidden.expand(1, tokens.shape[1], -1), tokens, True)
    tilt = logits_of(merged(tmp_path / "out"))[0, -1] - imitating.logits[0, -1].numpy()
    expected = 4 * values[0].mean(-1).numpy()
    np.testing.assert_allclose(tilt - tilt.mean(), expected - expected.mean(), atol=1e-5, rtol=0.01)
    assert expected.std() > 1e-4


def test_a_long_row_moves_no_other_row_of_phi_3(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    rope["original_max_position_embeddings"] = 8
    folder = family(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=8)
    rows, plain = [Tokens((9, 10), (11, 12, 13)), Tokens((9,) * 12, (10, 11))], merged(folder)
    found = open_model(Tokenizer(Source(folder)), "generator").log_probs(rows)
    for row, log_probs in zip(rows, found, strict=True):
        ids, count = torch.tensor([row.prompt + row.completion]), len(row.completion)
        expected = plain(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-count:, 0]
        np.testing.assert_allclose(log_probs, expected.detach(), atol=1e-4)
    with pytest.raises(InputError, match="the limit is 8, past which the model rescales positions"):
        checked(experiment_of("grpo", {"max_new_tokens": 12}, folder))


def test_the_reference_of_gemma_4_with_top_layers_is_its_starting_model(tmp_path):
    sizes = {"vocab_size_per_layer_input": len(tokenizer()), "hidden_size_per_layer_input": 8}
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    folder = family(
        tmp_path, "gemma4_text", num_kv_shared_layers=2, global_head_dim=8, **sizes | kinds
    )
    trainer = trainer_of("dpo", {"top_layers": 1}, folder)
    trainer.train_until(32)
    learner, row = trainer.learners._learner, Tokens((9, 10), (11, 12))
    learner._heads = lambda hidden: torch.zeros(1, 2, 1)
    (passed,) = learner.measure([[Sample(row, 1)]], Step(computes_reference=True))
    np.testing.assert_allclose(passed.reference[0], learner._start.log_probs([row])[0], atol=1e-5)


def test_lora_adapts_the_experts_too(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    folder = family(tmp_path, "qwen3_moe", **experts)
    trainer = trainer_of("sft", model=folder)
    trainer.train_until(32)
    policy = trainer.export_policy()
    assert all(w.any() for name, w in policy.weights.items() if "experts" in name)
    assert sum("experts" in name for name in policy.weights) == 3 * 2 * 2
    export_language_model(policy, tmp_path / "a", tmp_path / "m", "float32")
    expected = logits_of(trainer.learners._learner._model.module)
    for model in (
        merged(tmp_path / "m"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a"),
    ):
        np.testing.assert_allclose(logits_of(model), expected, atol=1e-4)
    np.testing.assert_array_equal(
        *map(logits_of, (merged(folder), trainer.learners._learner._start.module))
    )


@pytest.mark.parametrize(
    ("name", "vision", "text"),
    [
        ("mistral3", {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}, {}),
        (
            "qwen3_5",
            {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
            {"layer_types": ["full_attention"] * 3, "head_dim": 256},
        ),
    ],
)
def test_a_multimodal_model_learns_text_and_keeps_its_other_parts(name, vision, text, tmp_path):
    kind, vision = transformers.AutoModelForImageTextToText, vision | {"hidden_size": 32}
    folder = Path(family(tmp_path, name, kind, vision | {"intermediate_size": 4096}, **text))
    (folder / "processor_config.json").write_text('{"patch_size": 14}')
    trainer = trainer_of("sft", model=str(folder))
    trainer.train_until(32)
    trainer.export_policy().save(tmp_path / "out")
    before, after = (kind.from_pretrained(each) for each in (folder, tmp_path / "out"))
    expected = logits_of(trainer.learners._learner._model.module)
    np.testing.assert_allclose(logits_of(after), expected, atol=1e-4)
    moved = {n for n, w in after.state_dict().items() if not w.equal(before.state_dict()[n])}
    assert moved
    assert all("language_model" in each for each in moved)
    assert (tmp_path / "out/processor_config.json").read_text() == '{"patch_size": 14}'
    assert len(load_policy(tmp_path / "out").generate(["my"])) == 1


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


@pytest.mark.slow
def test_debug_trains_it_here_and_a_slow_rate_can_be_read(tmp_path):
    settings = settings_of("sft", steps=32, storage=tmp_path)
    result = rollyard.train(tiny(), debug=True, progress=False, **settings)
    assert "at 0.04 steps/s" in summary.of_run(replace(result, steps_per_second=0.04))
