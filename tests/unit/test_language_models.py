"""Running a model: packing, sampling, tokenising and loading, with their known traps."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rollyard import InputError
from rollyard.core.conversation import Conversation
from rollyard.nn.language import packing
from rollyard.nn.language.loading import CPU, Source, load_module
from rollyard.nn.language.model import open_model
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.sampling import Request, Sampling, sample
from rollyard.nn.language.tokenizer import Tokenizer
from tests.language import END, tiny, tokenizer

GENERATORS = "gpt2", "llama", "gemma2", "opt", "bloom", "t5"


def opened(folder, purpose="generator", micro_batch_tokens=1024):
    return open_model(Tokenizer(Source(folder)), purpose, CPU, False, micro_batch_tokens)


def alone(module, row, temperature=1.0):
    """The log-probabilities of one row, with no padding, mask or cache."""
    if module.config.is_encoder_decoder:
        ids, targets = torch.tensor([row.prompt]), torch.tensor([row.completion])
        logits = module(input_ids=ids, labels=targets).logits[0]
    else:
        logits = module(torch.tensor([row.inputs])).logits[0, len(row.prompt) - 1 :]
    return (logits / temperature).log_softmax(-1)[range(len(logits)), row.completion].numpy()


def random_rows(rng, longest):
    """Of so few distinct tokens that they share beginnings. The end token is among them."""
    sizes = rng.integers(1, longest + 1, (12, 2))
    return [Tokens(*(tuple(rng.choice([END, 9, 20], n).tolist()) for n in size)) for size in sizes]


@pytest.mark.parametrize("architecture", GENERATORS)
@pytest.mark.parametrize(("longest", "micro_batch_tokens"), [(4, 1024), (12, 1024), (4, 10)])
def test_a_packed_row_has_the_probabilities_that_it_has_alone(
    architecture, longest, micro_batch_tokens
):
    model = opened(tiny(architecture), micro_batch_tokens=micro_batch_tokens)
    rows = random_rows(np.random.default_rng(0), longest)
    for row, found in zip(rows, model.log_probs(rows, 0.5), strict=True):
        np.testing.assert_allclose(found, alone(model.module, row, 0.5), atol=2e-4)
    assert model.longest_in_a_tree == {"gemma2": 8, "bloom": 0, "t5": 0}.get(architecture, 2**62)


def test_a_prompt_is_computed_once_and_has_logits_only_at_its_end():
    prompt = tuple(range(5, 35))
    rows = [[Tokens(prompt, (first, 7, 8))] for first in range(10, 18)]
    (batch,) = opened(tiny()).batches(rows)
    assert batch.inputs["input_ids"].numel() == 30 + 8 * 2
    assert batch.inputs["logits_to_keep"].sum() == 1 + 8 * 2


ROW = st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple)


@given(st.lists(st.lists(ROW, min_size=1, max_size=2), min_size=1, max_size=20), st.integers(1, 80))
def test_a_plan_holds_each_unit_once_and_keeps_to_the_size_where_it_can(units, most_tokens):
    batches = packing.plan_trees(units, most_tokens)
    planned = [index for lines in batches for line in lines for index in line]
    assert sorted(planned) == list(range(len(units)))
    for lines in batches:
        layout = packing.as_trees([[row for i in line for row in units[i]] for line in lines])
        assert layout.ids.size <= most_tokens or sum(map(len, lines)) == 1


@pytest.mark.parametrize("architecture", GENERATORS)
def test_a_completion_depends_only_on_its_own_prompt_and_noise(architecture):
    """Prompts of other lengths pad it on the left, and others finish before it or branch off."""
    model, rng = opened(tiny(architecture)), np.random.default_rng(1)
    prompts = [(9,), (9,), (9,), tuple(range(10, 22)), (20, END, 9)]
    requests = [Request(prompt, rng.random(rng.integers(1, 9))) for prompt in prompts * 2]
    requests.append(Request((9,), np.concatenate([requests[0].noise[:2], [0.3, 0.6]])))
    sampling = Sampling(temperature=0.8)
    for request, found in zip(requests, sample(model, requests, sampling), strict=True):
        assert found.ids == sample(model, [request], sampling)[0].ids
        expected = alone(model.module, Tokens(request.prompt, found.ids), 0.8)
        np.testing.assert_allclose(found.log_probs, expected, atol=2e-4)


def test_finished_rows_leave_the_batch_and_a_group_shares_its_prompt():
    model, shapes = opened(tiny(seed=1)), []
    hook = model.module.register_forward_pre_hook(
        lambda _, args, inputs: shapes.append(tuple(inputs["input_ids"].shape)), with_kwargs=True
    )
    noises = [[0.2], [0.4, 0.5], [0.7, 0.5, 0.5], [0.9, 0.5, 0.5]]
    sample(model, [Request((9, 10, 11), np.array(noise)) for noise in noises], Sampling())
    hook.remove()
    assert shapes == [(1, 3), (3, 1), (2, 1)]


def test_it_samples_the_whole_distribution_whatever_the_model_s_own_settings(tmp_path):
    folder = shutil.copytree(tiny(initializer_range=0.02), tmp_path / "model")
    own = {"do_sample": True, "top_k": 2, "repetition_penalty": 5.0, "eos_token_id": [7, 8]}
    (folder / "generation_config.json").write_text(json.dumps(own))
    model, count = opened(str(folder)), 4000
    evenly = [Request((9,), np.array([(index + 0.5) / count])) for index in range(count)]
    found = sample(model, evenly, Sampling(temperature=2.0))
    probabilities = (model.module(torch.tensor([[9]])).logits[0, 0] / 2).softmax(-1).numpy()
    shares = np.bincount([each.ids[0] for each in found]) / count
    assert len(shares) > 50
    np.testing.assert_allclose(shares, probabilities, atol=1.1 / count)
    assert {each.ids for each in found if each.is_finished} == {(END,), (7,), (8,)}


def test_dropout_is_off():
    model, rows = opened(tiny()), random_rows(np.random.default_rng(0), 4)
    assert model.module.config.resid_pdrop == 0.1
    np.testing.assert_array_equal(*(np.concatenate(model.log_probs(rows)) for _ in range(2)))


def test_a_completion_ends_in_the_end_token_and_starts_where_the_tokens_differ():
    own, ids = Tokenizer(Source(tiny())), lambda text: tuple(tokenizer()(text)["input_ids"])
    expected = [Tokens(ids("the film was"), (*ids(" good"), END))]
    assert own.with_completion("the film was", " good") == expected
    assert ids("the film was ") != ids("the film was")
    assert own.with_completion("the film was ", "good") == expected
    assert own.with_completion("", "the film") == [Tokens((END,), (*ids("the film"), END))]
    assert own.every_token("", "the film was") == Tokens(ids("the"), (*ids(" film was"), END))


def test_only_a_conversation_gets_the_chat_template():
    own = Tokenizer(Source(tiny()))
    user, assistant = (
        Conversation.of_turn("user", "the film"),
        Conversation.of_turn("assistant", "one"),
    )

    def shown(ids):
        return own.text_of(ids, with_frame=True)

    assert shown(own.prompt("the film")) == "the film"
    assert shown(own.prompt(user + assistant)) == "<user>the film<end><assistant>one"
    parts = own.with_completion(user, assistant)[0][:2]
    assert list(map(shown, parts)) == ["<user>the film<end><assistant>", "one<end>"]
    assert shown(own.prompt("the film<end>")) == "the film<end>"
    own.inner.chat_template = own.inner.chat_template.replace("<end>", "<system>")
    assert shown(own.with_completion(user, assistant)[0].completion) == "one<system><end>"


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_a_scorer_reads_the_same_last_token_however_its_batch_is_padded(architecture):
    folder = tiny(architecture, ("score",))
    rows = [Tokens((9, 10)), Tokens((11, END, 12, 13, 14)), Tokens((9, 10, 11, END))]
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = [plain(torch.tensor([row.prompt])).logits[0].numpy(force=True) for row in rows]
    np.testing.assert_allclose(opened(folder, "trained scorer").scores(rows), expected, atol=1e-5)


def test_a_model_s_own_code_runs_only_if_the_user_asks(tmp_path):
    folder, mark = shutil.copytree(tiny(), tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"comes with code of its own.*trust_remote_code"):
        load_module(Source(str(folder)), "generator")
    assert not mark.exists()
    assert type(load_module(Source(str(folder), None, True), "generator")).__name__ == "Model"


def test_a_model_of_the_wrong_kind_or_without_its_parts_is_refused(tmp_path):
    with pytest.raises(InputError, match="generates no text"):
        opened(tiny("gpt2", ("score",)))
    with pytest.raises(InputError, match="neither a classifier nor a reward model"):
        opened(tiny(), "trained scorer")
    with pytest.raises(InputError, match=r"cannot load nobody/nothing\. It is no folder here"):
        opened("nobody/nothing")
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot load"):
        opened(str(folder))
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        opened(str(folder))
