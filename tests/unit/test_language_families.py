"""Tiny random models of many families compute here what they do in Transformers."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from rollyard import InputError, load_policy
from rollyard.algorithms.language.learner import UpdateStep
from rollyard.algorithms.language.objectives import Sample
from rollyard.api.language_export import export_language_model
from rollyard.nn.language.loading import Source
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.sampling import Request, Sampling, sample
from rollyard.nn.language.tokenizer import Tokenizer
from tests.language import (
    END,
    IDS,
    LLAMA_LIKE,
    SIZES,
    experiment_of,
    logits_of,
    merged,
    tokenizer,
    trainer_of,
)
from tests.trials import checked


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
        imitating = learner._model.module(torch.tensor(IDS), output_hidden_states=True)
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
    (passed,) = learner.measure([[Sample(row, 1)]], UpdateStep(computes_reference=True))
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


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "gemma", "phi", "phi3", "olmo2", "cohere")},
    **{name: {} for name in ("granite", "stablelm", "gpt_neox", "gpt2", "smollm3", "glm4")},
    **{name: {"sliding_window": 6} for name in ("mistral", "gemma2", "gemma3_text", "cohere2")},
    "starcoder2": {"sliding_window": 6},
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS,
    "gpt_oss": EXPERTS | {"sliding_window": 6},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_probabilities_and_greedy_text_are_those_of_transformers(name, tmp_path):
    """The short rows share a tree, and the long one, which has a loss mask, gets a line alone."""
    plain = merged(folder := family(tmp_path, name, **FAMILIES[name]))
    model = open_model(Tokenizer(Source(folder)), "generator", micro_batch_tokens=12)
    long = Tokens.masked(tuple(range(9, 29)), [at % 5 > 2 for at in range(20)])
    rows = [Tokens((9, 10), (11, 12)), Tokens((9, 10), (13,)), Tokens((14,), (9, 9)), long]
    for row, found in zip(rows, model.log_probs(rows), strict=True):
        ids = torch.tensor([row.prompt + row.completion])
        of_all = plain(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        np.testing.assert_allclose(found, of_all[row.flags[1:]].detach(), atol=2e-3)
    prompts = [(9, 10, 11, 12, 13), (14,)]
    sampled = sample(
        model, [Request(each, np.zeros(4)) for each in prompts], Sampling(is_greedy=True)
    )
    for prompt, completion in zip(prompts, sampled, strict=True):
        expected = plain.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=4)
        assert list(prompt + completion.ids) == expected[0].tolist()
