"""A conversation as text, by a model's chat template, with the check that nothing is lost.

Few templates mark the assistant's text, and many write a turn otherwise once later ones follow. So
each learned turn is rendered on its own: its context as the model will get it when it is deployed,
and its reply as the template writes a last turn.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jinja2

from rollyard.core.conversation import Conversation, Message, shared_length
from rollyard.core.errors import InputError

OPEN_THINKING, CLOSE_THINKING = "<think>", "</think>"

_MARK = "RollyardMark"
_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|.", re.DOTALL)
_READS_REASONING = re.compile(r"""reasoning_content|[.'"](thinking|reasoning)\b""")
# Where the prompt has opened the thinking, a reply has only the closing tag, at the end of a line.
_INLINE_REASONING = re.compile(r"\s*<think>.*?</think>|.*?</think>(?=\n)", re.DOTALL)
_TOOL_RESPONSE = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)
_WORD = re.compile(r"\w+")
_FIX = "Set chat_template to one that keeps it, or change the data."

_TOOLS_AS_TEXT = Path(__file__).with_name("tools_as_text.jinja").read_text()
_PARAMETERS = {
    "port": {"type": "string", "description": "Its name."},
    "day": {"type": "integer", "description": "From today."},
}
_TOOL = {
    "name": "next_tide",
    "description": "Looks it up.",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["port", "day"]},
}
_CALL = {"name": "next_tide", "arguments": {"port": "Old Hull", "day": 3}}
# A question, a call and its result, by which a template shows what it does with tools.
TOOL_PROBE = Conversation(
    [
        {"role": "user", "content": "When is high water?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call00000", "type": "function", "function": _CALL}],
        },
        {"role": "tool", "content": "At noon.", "name": "next_tide", "tool_call_id": "call00000"},
    ],
    [False, True, False],
    [{"type": "function", "function": _TOOL}],
)

Rendered = TypeVar("Rendered")


class ChatTemplate:
    """`ends` are the texts of the tokens at which the model stops."""

    def __init__(self, tokenizer: Any, ends: Sequence[str], name: str) -> None:
        self._tokenizer, self.ends, self._name = tokenizer, ends, name

    def context(self, conversation: Conversation) -> str:
        """A text that ends with the assistant about to speak, or still speaking."""
        return self._in_any_form(self._context, conversation)

    def context_of_turn(self, conversation: Conversation) -> str:
        """Without the check, since a template may rightly drop any part of a generated text."""
        render = functools.partial(self._render, add_generation_prompt=True)
        return self._in_any_form(render, conversation)

    @functools.cached_property
    def with_tools(self) -> str | None:
        """The text of a template that loses tools or calls, with our own format put before it."""
        if not self._tokenizer.chat_template:
            return None
        vars(self)["with_tools"] = None  # so that the probe meets the template as it is
        try:
            self.turn(TOOL_PROBE[:2])
            self.context(TOOL_PROBE)
        except InputError:
            return _TOOLS_AS_TEXT + str(self._tokenizer.get_chat_template())
        return None

    def whole(self, conversation: Conversation) -> str:
        """What a reward model reads, or a model that learns every token."""

        def checked(conversation: Conversation) -> str:
            text = self._render(conversation)
            _require_all_of(conversation, text, with_last_reasoning=True)
            return text

        return self._in_any_form(checked, conversation)

    def turn(self, conversation: Conversation) -> tuple[str, str]:
        """The context of the last message, and that reply up to and with any token that ends it."""
        return self._in_any_form(self._turn, conversation)

    def frame(self) -> str:
        """What the template writes around a short chat."""
        turns = [Conversation.of_turn(role, _MARK) for role in ("system", "user", "assistant")]
        for chat in (turns[0] + turns[1] + turns[2], turns[1] + turns[2]):
            try:
                return self._in_any_form(self._render, chat)
            except InputError:
                continue
        return ""

    def _in_any_form(
        self, render: Callable[[Conversation], Rendered], chat: Conversation
    ) -> Rendered:
        """Templates differ in how they want a message. The usual form's error is reported."""
        errors, messages = [], chat.messages
        source = str(self._tokenizer.chat_template).replace(_TOOLS_AS_TEXT, "")
        if _READS_REASONING.search(source):
            messages = list(map(_with_reasoning_apart, messages))
        if "<tool_response>" in source:
            messages = list(map(_without_response_tags, messages))
        for form in (_usual, _with_arguments_as_text, _in_parts):
            try:
                return render(replace(chat, messages=list(map(form, messages))))
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _context(self, conversation: Conversation) -> str:
        is_speaking = conversation.roles[-1] == "assistant"
        text = self._render(
            conversation, add_generation_prompt=not is_speaking, continue_final_message=is_speaking
        )
        _require_all_of(conversation, text)
        return text

    def _turn(self, conversation: Conversation) -> tuple[str, str]:
        before, message = conversation[:-1], conversation.messages[-1]
        context = self._render(before, add_generation_prompt=True)
        _require_all_of(before, context)
        whole, reasoning = self._render(conversation), _reasoning_of(message)
        opening, reply = "", whole[len(context) :]
        if not whole.startswith(context):
            opening, reply = self._where_they_part(conversation)
        is_thinking = context.rstrip().endswith(OPEN_THINKING)
        if reasoning and not is_thinking and (opening or context.rstrip().endswith(CLOSE_THINKING)):
            raise InputError(
                "a reply has reasoning, and the chat template opens the turn with thinking turned "
                "off. Turn it on, as with chat_template_kwargs: {enable_thinking: true}."
            )
        answer = _answer_of(message).strip()
        has_reasoning = _holds(reply.rsplit(answer, 1)[0] if answer else reply, reasoning)
        if not has_reasoning or (is_thinking and CLOSE_THINKING not in reply):
            reply = _with_reasoning(reply, reasoning, is_thinking)
        elif is_thinking and reply.lstrip().startswith(OPEN_THINKING):
            reply = reply.lstrip().removeprefix(OPEN_THINKING).lstrip("\n")
        if CLOSE_THINKING in answer and answer not in reply:
            raise InputError(
                f"a reply mentions {CLOSE_THINKING}, and the chat template takes all before that "
                "for reasoning. Reword it, or remove the row."
            )
        reply = self._until_its_end(reply, answer)
        _require_message(message, reply, with_reasoning=True)
        return context, reply

    def _where_they_part(self, conversation: Conversation) -> tuple[str, str]:
        """What the template adds only to a prompt, and what it adds only to the finished turn.

        Both are taken from after the last message of the context, since a template may write the
        earlier text in two ways.
        """
        last = conversation.messages[-2]
        content = _MARK if isinstance(last["content"], str) else [{"type": "text", "text": _MARK}]
        messages = [*conversation.messages[:-2], last | {"content": content}]
        marked = replace(conversation, messages=[*messages, conversation.messages[-1]])
        texts = self._render(marked[:-1], add_generation_prompt=True), self._render(marked)
        if not all(_MARK in text for text in texts):
            raise InputError(f"the chat template drops a message of the {last['role']}. {_FIX}")
        asked, said = (_TAG_OR_CHARACTER.findall(text.rpartition(_MARK)[2]) for text in texts)
        shared = shared_length(asked, said)
        return "".join(asked[shared:]), "".join(said[shared:])

    def _until_its_end(self, reply: str, answer: str) -> str:
        ends = [(reply.index(end), end) for end in self.ends if end in reply]
        if not ends:
            return reply.rstrip()
        at, end = min(ends)
        if end in answer.removesuffix(end):
            raise InputError(f"a reply holds {end}, at which the model would stop. Remove that.")
        return reply[: at + len(end)]

    def _render(self, conversation: Conversation, **settings: bool) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(
                f"this is a conversation, and {self._name} has no chat template. Use plain text "
                "or a chat model, or set chat_template."
            )
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation.messages,
                conversation.tools,
                chat_template=self.with_tools if conversation.tools else None,
                tokenize=False,
                **conversation.template_kwargs | settings,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(f"the model's chat template refuses this: {error}") from None
        return text


def with_defaults(template: str, variables: dict[str, Any]) -> str:
    """The template with values for its variables, so that whoever loads the model gets them."""
    lines = (
        f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}"
        for name, value in variables.items()
    )
    # Transformers has Jinja drop the first line break after a block, which here is ours.
    return "".join(f"{line}\n" for line in lines) + template


def _with_reasoning_apart(message: Message) -> Message:
    """A template that has a place for the reasoning may not look for it in the content."""
    if not _split_content(message)[0]:
        return message
    answer, reasoning = _answer_of(message).lstrip("\n"), _reasoning_of(message)
    return message | {"content": answer} | ({"reasoning_content": reasoning} if reasoning else {})


def _without_response_tags(message: Message) -> Message:
    """Data in Hermes' format has the tags that such a template adds itself."""
    inner = _TOOL_RESPONSE.fullmatch(message["content"]) if message["role"] == "tool" else None
    return message | {"content": inner[1].strip()} if inner else message


def _usual(message: Message) -> Message:
    """Templates know the reasoning under three names."""
    if (reasoning := message.get("reasoning_content")) is None:
        return message
    return message | {"reasoning": reasoning, "thinking": reasoning}


def _with_arguments_as_text(message: Message) -> Message:
    """As OpenAI's API has a call, which the templates of DeepSeek expect."""
    if "tool_calls" not in message:
        return _usual(message)
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return _usual(message) | {"tool_calls": calls, "content": message["content"] or None}


def _in_parts(message: Message) -> Message:
    """As the templates of models for images expect."""
    return _usual(message) | {"content": [{"type": "text", "text": message["content"]}]}


def _split_content(message: Message) -> tuple[str, str]:
    """The reasoning that it begins with, in its tags, and the answer."""
    content = message["content"] or ""
    text = content if isinstance(content, str) else str(content[0]["text"])
    inline = _INLINE_REASONING.match(text) if message["role"] == "assistant" else None
    return (inline[0], text[inline.end() :]) if inline else ("", text)


def _answer_of(message: Message) -> str:
    return _split_content(message)[1]


def _reasoning_of(message: Message) -> str:
    """The reasoning is a field of the message, or the start of its content."""
    inline = _split_content(message)[0].strip().removeprefix(OPEN_THINKING)
    return f"{message.get('reasoning_content', '')}{inline.removesuffix(CLOSE_THINKING)}".strip()


def _with_reasoning(reply: str, reasoning: str, is_thinking: bool) -> str:
    """For a template that leaves it out, as those do that are written only for deployment."""
    answer = reply.split(CLOSE_THINKING, 1)[-1].lstrip("\n")
    opening = "" if is_thinking else f"{OPEN_THINKING}\n"
    if not reasoning and reply.startswith(CLOSE_THINKING):
        return reply
    return f"{opening}{reasoning}\n{CLOSE_THINKING}\n\n{answer}"


def _require_all_of(
    conversation: Conversation, text: str, with_last_reasoning: bool = False
) -> None:
    """The reasoning of earlier turns may go, as it does in deployment."""
    for message in conversation.messages:
        is_last = message is conversation.messages[-1]
        _require_message(message, text, with_last_reasoning and is_last)
    for tool in conversation.tools or ():
        function = tool["function"]
        if not all(_holds(text, str(function.get(key) or "")) for key in ("name", "description")):
            raise InputError(f"the chat template drops the tool {function['name']}. {_FIX}")


def _require_message(message: Message, text: str, with_reasoning: bool) -> None:
    for call in message.get("tool_calls", ()):
        function = call["function"]
        arguments = function["arguments"]
        parts = _texts_in(json.loads(arguments) if isinstance(arguments, str) else arguments)
        if not all(_holds(text, part) for part in (function["name"], *parts)):
            raise InputError(f"the chat template drops the call of {function['name']}. {_FIX}")
    parts_by_name = {"text": _answer_of(message)}
    if with_reasoning:
        parts_by_name["reasoning"] = _reasoning_of(message)
    for name, part in parts_by_name.items():
        # SmolLM3's template moves a switch such as /no_think out of the system message.
        pieces = re.split(r"(/\w+)", part) if message["role"] == "system" else [part]
        if not all(_holds(text, piece) for piece in pieces):
            raise InputError(
                f"the chat template drops {name} of the {message['role']} message "
                f"{part.strip()!r:.60}. {_FIX}"
            )


def _holds(text: str, part: str) -> bool:
    """A template may change the spacing of a text, or quote it as JSON or Python does."""
    if part.strip() in text:
        return True
    letters = "".join(_WORD.findall(text))
    forms = part, json.dumps(part), json.dumps(part, ensure_ascii=False), repr(part)
    return any("".join(_WORD.findall(form) or [form]) in letters for form in forms)


def _texts_in(value: Any) -> Iterator[str]:
    """The keys, the texts and the whole numbers, which every format of a call writes alike."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from _texts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif type(value) in (str, int):
        yield str(value)
