"""What an agent is trained on, on the real chat templates of many families. TRL ships them."""

import functools
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollyard import InputError
from rollyard.algorithms.language.learner import ModelLearner, Recipe, UpdateStep
from rollyard.algorithms.language.objectives import Sample
from rollyard.algorithms.language.params import GRPOParams
from rollyard.core.conversation import Conversation
from rollyard.nn.language import sampling
from rollyard.nn.language.calls import CallReader
from rollyard.nn.language.loading import CPU, Source
from rollyard.nn.language.model import LanguageModel, open_model
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.prefix_cache import PrefixCache
from rollyard.nn.language.sampling import Request, Sampling, sample, sample_turn
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.nn.language.tuning import Tuning
from rollyard.tasks.language.agents.episode import Start
from rollyard.tasks.language.agents.play import play
from rollyard.tasks.language.agents.tools import Toolbox
from tests.agents import Echo, multiply, named, rules
from tests.language import byte_tokenizer, of_bytes, said, tiny
from tests.unit.test_chat_templates import ENDS, TEMPLATES

OWN_FORMATS = (
    *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "glm4moe", "lfm2_2_5"),
    *("mistral_large_4", "mistral_nemo", "gemma4", "gptoss", "deepseekv4_1_flash", "minicpm5"),
)
WITHOUT_TOOLS = "smollm2", "gemma3", "phi4", "deepseek_r1_distill"
REWRITING = "qwen3", "qwen3_5_think", "deepseek_r1_distill", "gptoss"
TOOLS = Toolbox([multiply]).schemas
FUNCTION = {"name": "multiply", "arguments": {"a": 6, "b": 7}}
CALLING = said("assistant", "", tool_calls=[{"id": "call00000", "function": FUNCTION}])
CALLING["tool_calls"][0]["type"] = "function"


@functools.cache
def folder():
    return of_bytes(byte_tokenizer(special=ENDS), ENDS)


def source_of(name):
    return Source(folder(), chat_template=(TEMPLATES / f"{name}.jinja").read_text())


@pytest.mark.parametrize("name", [*OWN_FORMATS, *WITHOUT_TOOLS])
def test_the_trained_probabilities_are_the_sampled_ones_and_only_they_have_a_gradient(
    name, monkeypatch
):
    """The model is made to call the tool and to answer, and it then samples two turns freely."""
    recipe = Recipe("grpo", source_of(name), Tuning(2, 4.0), GRPOParams(), 0)
    learner, draw = ModelLearner(recipe, CPU), sampling._draw
    tokenizer = learner._model.tokenizer
    tokenizer.limit = 4096
    thought = {"reasoning_content": "Hm."} if name in REWRITING else {}
    replies = [CALLING | thought, said("assistant", "B") | thought]
    chats = (Conversation([said("user", "B"), each], [False, True], TOOLS) for each in replies)
    script = [tokenizer.encode_rendered(tokenizer.template.turn(chat)[1]) for chat in chats]
    script = [ids if ids[-1] in tokenizer.ends else (*ids, 0) for ids in script]
    forced, free = itertools.chain(*script), itertools.cycle([None, None, None, 0])

    def steered(logits, lines, noise, settings):
        token = next(forced, -1)
        if (token := next(free) if token == -1 else token) is None:
            return draw(logits, lines, noise, settings)
        return [token], [logits[0].log_softmax(-1)[token].item()]

    monkeypatch.setattr(sampling, "_draw", steered)
    limits = rules(named(Echo), [multiply], env_config={"turns": 3})
    (episode,) = learner.on_policy([Start(0, 0)], play, None, limits)
    assert episode.conversation.messages[1:3] == [
        replies[0],
        said("tool", "42", name="multiply", tool_call_id="call00000"),
    ]
    assert (len(episode.turns), episode.limit, episode.turns[1].reward) == (4, None, 1)
    assert (len(episode.rows) > 1) or name not in REWRITING
    assert (tokenizer.template.with_tools is None) == (name in OWN_FORMATS)

    # Each context is the one that the deployed model would get, in the ids that were sampled.
    turns = [at for at, is_own in enumerate(episode.conversation.learned) if is_own]
    for at, turn in zip(turns, episode.turns, strict=True):
        deployed = tokenizer.template.context_of_turn(episode.conversation[:at])
        assert tokenizer.text_of(turn.context, with_frame=True) == deployed

    # With all logits kept, those that have a gradient are the ones that a token was drawn from.
    learner._model.longest_in_a_tree, gradients = 0, []

    def watch(module, inputs, logits):
        logits.register_hook(lambda gradient: gradients.append(gradient[0].abs().sum(-1) > 0))

    learner._model.module.lm_head.register_forward_hook(watch)
    learner._optimizer.step, trained, with_gradient = lambda: None, [], set()
    for row in episode.rows:
        (result,) = learner.update([[Sample(row, 1.0, 1.0)]], UpdateStep())
        trained += result.log_probs
        ids = row.prompt + row.completion
        with_gradient |= {ids[: at + 2] for at in gradients.pop().nonzero()[:, 0].tolist()}
    np.testing.assert_allclose(np.concatenate(trained), episode.completion.log_probs, atol=1e-4)
    assert with_gradient == {
        context + completion.ids[: at + 1]
        for context, completion, _ in episode.turns
        for at in range(len(completion.ids))
    }


def test_ids_whose_text_would_be_encoded_otherwise_stay_in_the_context():
    model = open_model(Tokenizer(Source(tiny("llama"))), "generator")
    starts = [Start(0, seed) for seed in range(64)]
    episodes = play(model, starts, rules(named(Echo), max_new_tokens=20))
    encode, decode = model.tokenizer.encode_rendered, model.tokenizer.text_of
    firsts = [each.turns[0].completion.ids for each in episodes if len(each.rows) == 1]
    assert sum(encode(decode(ids, with_frame=True)) != ids for ids in firsts) >= 3
    for episode in episodes:
        found = np.concatenate(model.log_probs(episode.rows))
        np.testing.assert_allclose(found, episode.completion.log_probs, atol=1e-4)


def test_our_format_offers_the_tools_first_and_joins_their_answers():
    tokenizer, answer = Tokenizer(source_of("gemma3")), said("tool", "42")
    chat = Conversation([said("user", "Go."), CALLING, answer, answer], [False] * 4, TOOLS)
    text = tokenizer.template.context(chat)
    assert json.dumps(TOOLS[0]["function"]) in text.partition("Go.")[0]
    assert f"model\n<tool_call>{json.dumps(FUNCTION)}</tool_call><end_of_turn>" in text
    assert "user\n<tool_response>42</tool_response>\n<tool_response>42</tool_response><" in text
    exported = Tokenizer(replace(tokenizer.source, chat_template=tokenizer.template.with_tools))
    plain = Conversation.of_turn("user", "Go.")
    assert exported.template.with_tools is None
    assert exported.template.context(chat) == text
    assert exported.template.context(plain) == tokenizer.template.context(plain)


def test_a_format_that_is_not_known_here_is_refused_with_an_example():
    with pytest.raises(InputError, match=r"next_tide\(port=.*`response_template`"):
        CallReader(Tokenizer(source_of("olmo3_instruct")))


@pytest.mark.parametrize(
    ("architecture", "is_cached"),
    [("llama", True), ("gpt2", True), ("opt", True), ("gemma2", False), ("bloom", False)],
)
def test_the_cache_samples_the_same_and_reads_each_token_once(architecture, is_cached, monkeypatch):
    model = open_model(Tokenizer(Source(tiny(architecture))), "generator", micro_batch_tokens=7)
    cache, rng, read = PrefixCache(model), np.random.default_rng(0), []
    call, settings = LanguageModel.call, Sampling(draws_by_race=True)

    def counted(self, **inputs):
        read.append(inputs["input_ids"].numel() * ("prefix_pass" in inputs))
        return call(self, **inputs)

    monkeypatch.setattr(LanguageModel, "call", counted)
    prompts = [(*range(5, 17), 20 + at % 3) for at in range(6)]
    for _ in range(2):
        requests = [Request(prompt, rng.random(4)) for prompt in prompts]
        found = sample_turn(model, requests, settings, cache)
        for one, other in zip(found, sample(model, requests, settings), strict=True):
            assert one.ids == other.ids
            np.testing.assert_allclose(one.log_probs, other.log_probs, atol=1e-4)
        rows = [Tokens(prompt, each.ids) for prompt, each in zip(prompts, found, strict=True)]
        prompts = [(*row.prompt, *row.completion, 9, 8, 7) for row in rows]
    distinct = {row.inputs[: at + 1] for row in rows for at in range(len(row.inputs))}
    assert sum(read) == (len(distinct) if is_cached else 0)


def test_a_race_draws_each_token_with_its_probability_and_is_not_moved_by_rounding():
    rng = np.random.default_rng(0)
    few = torch.tensor([[0.5, 0.0, 0.25, 0.05, 0.2]])
    drawn = sampling._winners(few, torch.zeros(8000, dtype=int), rng.random(8000))
    np.testing.assert_allclose(np.bincount(drawn) / 8000, few[0], atol=0.015)
    logits, noise = torch.tensor(rng.normal(0, 2, (1, 20_000))), rng.random(500).tolist()
    both = logits, logits + torch.tensor(rng.normal(0, 1e-4, 20_000))
    one, other = (
        sampling._draw(each, [0] * 500, noise, Sampling(1, False, (), True)) for each in both
    )
    assert one[0] == other[0]
