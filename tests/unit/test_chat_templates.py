"""Which tokens carry loss, on the real chat templates of many families. TRL ships them."""

import functools
import itertools
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from rollyard import InputError
from rollyard.core.messages import read_text, read_tools
from rollyard.nn.language.loading import Source
from rollyard.nn.language.model import open_model
from rollyard.nn.language.tokenizer import Tokenizer
from rollyard.tasks.language.survey import survey
from tests.language import byte_tokenizer, experiment_of, of_bytes, said, trainer_of

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<turn|>", "<|tool_response>", "<end_of_turn>", "<|return|>"),
    *("<|call|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
CALL = {"id": "abcde1234", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
CHAT = [
    said("system", "Be a pilot."),
    said("user", "Ahoy."),
    said("assistant", "Hello."),
    said("user", "High water?"),
    said("assistant", None, tool_calls=[CALL]),
    said("tool", "noon", name="tide", tool_call_id="abcde1234"),
    said("assistant", "At twelve."),
]
PORT = {"port": {"type": "string", "description": "Its name."}}
PARAMETERS = {"type": "object", "properties": PORT, "required": ["port"]}
TOOLS = [{"name": "tide", "description": "Looks it up.", "parameters": PARAMETERS}]

AS_JSON = '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call>'
AS_XML = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nHull\n</parameter>\n</function>\n</tool_call>"
)
OF_GLM = "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Hull</arg_value>\n</tool_call>"
FINAL = "<|channel|>final<|message|>"


def three(before, call, end):
    return [f"{before}{text}{end}" for text in ("Hello.", call, "At twelve.")]


LEARNED = {
    "qwen2_5": three("", AS_JSON, "<|im_end|>"),
    "qwen3": three("<think>\n\n</think>\n\n", AS_JSON, "<|im_end|>"),
    "qwen3_coder": three("", AS_XML, "<|im_end|>"),
    "qwen3_5_think": three("\n</think>\n\n", AS_XML, "<|im_end|>"),
    "qwen3_5_nothink": three("", AS_XML, "<|im_end|>"),
    "llama3_1": three("", '{"name": "tide", "parameters": {"port": "Hull"}}', "<|eot_id|>"),
    "glm4moe": three("\n<think></think>\n", OF_GLM, "<end>"),
    "lfm2_2_5": three("", "<|tool_call_start|>[tide(port='Hull')]<|tool_call_end|>", "<|im_end|>"),
    "mistral_large_4": three("", '[TOOL_CALLS]tide[ARGS]{"port": "Hull"}', "<end>"),
    "gemma4": [
        "Hello.<turn|>",
        '<|tool_call>call:tide{port:<|"|>Hull<|"|>}<tool_call|><|tool_response>',
        "At twelve.<turn|>",
    ],
    "gptoss": [
        f"{FINAL}Hello.<|return|>",
        ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Hull"}<|call|>',
        f"{FINAL}At twelve.<|return|>",
    ],
}
REFUSED = {
    "smollm2": "drops the call of tide",
    "phi4": "drops the call of tide",
    "lfm2": "drops the call of tide",
    "mistral_7b_v0_3": "drops text of the system message 'Be a pilot.'",
    "gemma": "refuses this: System role not supported",
}


@functools.cache
def model_folder():
    return of_bytes(byte_tokenizer(special=ENDS), ENDS)


def with_template(name):
    return Tokenizer(
        Source(model_folder(), chat_template=(TEMPLATES / f"{name}.jinja").read_text())
    )


def rows_of(tokenizer, messages, tools=None):
    chat = replace(read_text(messages, "chat"), tools=tools and read_tools(tools, "tools"))
    return chat, tokenizer.with_completion(chat[:1], chat[1:])


def turns_in(rows):
    """The tokens before each run of those that carry loss, and that run."""
    for row in rows:
        ids, at = row.prompt + row.completion, 0
        for has_loss, run in itertools.groupby(row.flags):
            start, at = at, at + len(list(run))
            if has_loss:
                yield ids[:start], ids[start:at]


@pytest.mark.parametrize("name", LEARNED)
def test_only_the_assistants_tokens_carry_loss_each_in_the_context_of_deployment(name):
    tokenizer = with_template(name)
    chat, rows = rows_of(tokenizer, CHAT, TOOLS)
    contexts, replies = zip(*turns_in(rows), strict=True)
    assert list(map(tokenizer.inner.decode, replies)) == LEARNED[name]
    for context, at in zip(contexts, (2, 4, 6), strict=True):
        deployed = tokenizer.inner.apply_chat_template(
            chat.messages[:at], chat.tools, add_generation_prompt=True
        )
        assert list(context) == deployed["input_ids"]
    assert (len(rows) == 1) == (
        name in ("qwen2_5", "qwen3_coder", "llama3_1", "lfm2_2_5", "mistral_large_4", "gemma4")
    )


@pytest.mark.parametrize("name", REFUSED)
def test_a_template_that_would_lose_something_is_refused_for_that(name):
    """A conversation that lists its tools would get Rollyard's own format for the call."""
    with pytest.raises(InputError, match=f"chat template {REFUSED[name]}"):
        rows_of(with_template(name), CHAT)


def test_mistrals_system_message_stays_and_its_question_carries_no_loss():
    tokenizer = with_template("mistral_7b_v0_3")
    turns = [
        list(map(tokenizer.inner.decode, t)) for t in turns_in(rows_of(tokenizer, CHAT[:3])[1])
    ]
    assert turns == [["<start>[INST] Be a pilot.\n\nAhoy.[/INST]", " Hello.<end>"]]


@pytest.mark.parametrize(
    "reply",
    [
        said("assistant", "<think>\nA tide.\n</think>\n\nNoon."),
        said("assistant", "Noon.", reasoning_content="A tide."),
        said(
            "assistant",
            [{"type": "thinking", "thinking": "A tide."}, {"type": "text", "text": "Noon."}],
        ),
    ],
    ids=["inline", "field", "part"],
)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", f"A tide.\n</think>\n\nNoon.{ENDS[-1]}"),
        ("qwen3", "<think>\nA tide.\n</think>\n\nNoon.<|im_end|>"),
        ("qwen3_8", "A tide.\n</think>\n\nNoon.<|im_end|>"),
        ("llama3", "<think>\nA tide.\n</think>\n\nNoon.<|eot_id|>"),
        (
            "gptoss",
            f"<|channel|>analysis<|message|>A tide.<|end|><|start|>assistant{FINAL}Noon.<|return|>",
        ),
    ],
    ids=lambda value: f"{value:.19}",
)
def test_the_reasoning_of_every_turn_is_learned(name, expected, reply):
    tokenizer = with_template(name)
    _, rows = rows_of(tokenizer, [CHAT[1], reply, CHAT[3], reply])
    assert [tokenizer.inner.decode(ids) for _, ids in turns_in(rows)] == [expected] * 2


@pytest.mark.parametrize(
    ("name", "reply", "message"),
    [
        ("qwen3_5_nothink", said("assistant", "Noon.", thinking="A tide."), "thinking turned off"),
        ("qwen3", said("assistant", "Cut at </think> there."), "takes all before that"),
        ("qwen2_5", said("assistant", "A<|im_end|>B"), r"holds <\|im_end\|>, at which"),
    ],
)
def test_a_reply_that_the_model_could_not_write_is_refused(name, reply, message):
    with pytest.raises(InputError, match=message):
        rows_of(with_template(name), [CHAT[1], reply])


def chats():
    turns = [("user", "Q{}"), ("assistant", "a"), ("user", "No"), ("assistant", "wrong")]
    turns += [("user", "So?"), ("assistant", "b"), ("user", "Bye")]
    return [
        {"messages": [said(r, text.format(n), weight=int(text != "wrong")) for r, text in turns]}
        for n in range(12)
    ]


@pytest.mark.parametrize(
    ("loss_on", "expected"),
    [
        ("assistant", ["a<end>", "b<end>"]),
        ("last", ["b<end>"]),
        ("all", None),
        ("completion", None),
    ],
)
def test_loss_on_chooses_the_turns(loss_on, expected):
    experiment = experiment_of("sft", {"loss_on": loss_on}, of_bytes(), rows=chats())
    text = survey(experiment).details["language"]["example"]["with_loss"]
    marked = [part.partition("»")[0] for part in text.split("«")[1:]]
    assert marked == (expected or [text[2:-1]])


def test_the_loss_of_a_chat_is_that_of_transformers_with_the_same_labels():
    trainer = trainer_of("sft", {"batch_size": 3}, folder := of_bytes(), rows=chats())
    rows = [case.rows[0] for _, case in itertools.islice(trainer.dataset.training_cases(), 3)]
    plain, losses = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for row in rows:
        ids = torch.tensor([row.prompt + row.completion])
        losses.append(plain(ids, labels=ids.where(torch.tensor(row.flags), -100)).loss.item())
    assert trainer.train_until(3).metrics["update/loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    alone = open_model(trainer.dataset.tokenizer, "generator", micro_batch_tokens=8)
    assert [-each.mean() for each in alone.log_probs(rows)] == pytest.approx(losses, abs=1e-5)


def test_a_cut_chat_keeps_its_last_turn_and_the_mask_of_what_is_left():
    params = {"max_length": 40, "too_long": "cut"}
    dataset = trainer_of("sft", params, of_bytes(), rows=chats()).dataset
    (row,) = next(dataset.training_cases())[1].rows
    assert len(row.prompt + row.completion) == 40 > len(row.targets)
    assert dataset.tokenizer.inner.decode(row.targets).endswith("b<end>")
    assert "wrong" not in dataset.tokenizer.inner.decode(row.targets)
