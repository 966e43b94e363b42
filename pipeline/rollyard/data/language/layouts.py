"""The example in a row, whichever library's columns it has. docs/language-data.md lists them."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rollyard.core.conversation import (
    Conversation,
    Text,
    as_one_kind,
    as_plain_text,
    joined,
    shared_length,
)
from rollyard.core.errors import InputError, errors_about
from rollyard.core.messages import is_printed_chat, parsed, read_text, read_tools

Form = Literal["prompts", "demonstrations", "pairs", "rewarded"]

# A reward function gets these columns under these names, in whatever case the file has them.
TRL_COLUMNS = frozenset(
    {"prompt", "completion", "text", "messages", "chosen", "rejected", "reward", "answer"}
)
# Each of these is the names of one thing, in the order in which they are taken.
_CHAT = "messages", "conversations", "conversation", "context_messages"
_QUESTION = "question", "instruction", "query", "problem", "input"
_REPLY = "completion", "response", "output", "solution", "answer"
_CHOSEN, _REJECTED = ("chosen", "preferred_output"), ("rejected", "non_preferred_output")
_SYSTEM = "system", "system_prompt"
_MEDIA = "image", "images", "video", "videos", "audio", "audios"
COLUMNS = TRL_COLUMNS | {*_CHAT, *_QUESTION, *_REPLY, *_CHOSEN, *_REJECTED, *_SYSTEM}

_NEEDED: dict[Form, str] = {
    "prompts": "prompt, question or messages",
    "demonstrations": "messages, or prompt and completion, or text",
    "pairs": "chosen and rejected, or only prompt where a reward is set to make the pairs",
    "rewarded": "prompt, completion and reward",
}
_EVERYDAY_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|(0|\d{4,}),\d+|\d+,(\d\d?|\d{4,}))")


@dataclass(frozen=True)
class Example:
    """`completions` is empty, or one to learn from, or the chosen and the rejected one."""

    place: str
    prompt: Text
    completions: tuple[Text, ...] = ()
    reward: float | None = None
    is_whole: bool = False  # the row is one text or one conversation, and has no prompt column
    is_prompt_inferred: bool = False  # from what two plain texts begin with
    columns: dict[str, Any] = field(default_factory=dict)  # the row's, apart from the prompt
    # Its group, which a split keeps together, and how many common steps come before its own.
    key: int = 0
    depth: int = 0

    @property
    def plain_prompt(self) -> str:
        """The prompt as plain text, or the whole text where there is none."""
        return as_plain_text(self.prompt or self.completions[0])


@dataclass(frozen=True)
class RowOptions:
    """How rows are read.

    Attributes:
        has_template: whether the model can read a conversation. A question then becomes one.
        wraps_plain_text: whether a plain `prompt` becomes a conversation too.
        columns: the only ones to look at, or None for all.
        is_for_an_env: whether an env reads the whole row, which then needs no prompt.
    """

    form: Form
    has_template: bool = False
    wraps_plain_text: bool = False
    columns: frozenset[str] | None = None
    is_for_an_env: bool = False


class Row:
    """One record, which notes the columns that its example takes."""

    def __init__(self, place: str, columns: dict[str, Any], options: RowOptions) -> None:
        self.place, self._options, self._used = place, options, set[str]()
        self.columns = {_as_trl_has_it(name): value for name, value in columns.items()}
        if len(self.columns) < len(columns):
            raise InputError(f"{self.place}: two columns have the same name. Keep one.")
        self._given: dict[str, tuple[str, Any]] = {}  # by plain name: the column, and the value
        self.decimal_marks: set[str] = set()  # those of a reward that is written as text
        self._has_chat_columns = False  # also where this row leaves them empty
        for column, value in self.columns.items():
            name = column.strip().lower()
            if options.columns is not None and name not in options.columns:
                continue
            self._has_chat_columns |= name in (*_SYSTEM, "tools")
            if isinstance(value, dict) and "messages" in value and name != "messages":
                self._given |= {key: (column, item) for key, item in value.items()}  # a request
            elif isinstance(value, dict) and value.get("choices"):  # OpenAI's answer to one
                self._given[name] = column, value["choices"][0].get("message")
            elif name == "context" and _holds_messages(value):
                self._given["context_messages"] = column, value
            elif value is not None:
                self._given[name] = column, value

    @property
    def has_pair(self) -> bool:
        return any(name in self._given for name in (*_CHOSEN, *_REJECTED))

    @property
    def unused(self) -> set[str]:
        """The columns that hold something, and that `example` has not taken."""
        filled = {name for name, value in self.columns.items() if value not in (None, "", [], {})}
        return filled - self._used

    def example(self, form: Form) -> Example | None:
        """None for a tie between chosen and rejected."""
        with errors_about(self.place):
            if media := self._first(*_MEDIA):
                raise InputError(f"it has {media}, and only text can be learned from.")
            read = {"prompts": self._prompt_alone, "pairs": self._pair}.get(form, self._completed)
            example = self._for_an_env() if self._options.is_for_an_env else read(form)
        columns = {name: value for name, value in self.columns.items() if name != "prompt"}
        return example and replace(example, columns=columns)

    def _prompt_alone(self, form: Form) -> Example:
        prompt = self._prompt()
        if prompt is None and (chat := self._first(*_CHAT)):
            whole = self._conversation(chat)
            prompt = whole[:-1] if whole.roles[-1] == "assistant" else whole
        if not prompt:
            raise self._missing("prompt", form)
        return Example(self.place, self._with_context(prompt))

    def _for_an_env(self) -> Example:
        """Rows with the same prompt may differ for the env, so a last message holds the row."""
        prompt: Text = Conversation([], [])
        if self._first("prompt", *_QUESTION, *_CHAT):
            prompt = self._prompt_alone("prompts").prompt
        self._used.update(self.columns)
        row = json.dumps(self.columns, sort_keys=True, ensure_ascii=False, default=str)
        return Example(self.place, joined(prompt, Conversation.of_turn("user", row)))

    def _completed(self, form: Form) -> Example:
        reward = self._reward() if form == "rewarded" else None
        replies = (name for name in _REPLY if name in self._given)
        reply, chat = self._first(*_REPLY) or next(replies, None), self._first(*_CHAT)
        if not chat and is_printed_chat(self._given.get("text", ("", ""))[1]):
            chat = "text"
        is_split = self._first("prompt") and self._first("completion")
        if chat and not is_split:
            whole = self._conversation(chat)
            if not (reply and whole.roles[-1] != "assistant"):
                return replace(self._from_whole_chat(whole), reward=reward)
            prompt: Text | None = whole
        elif form == "demonstrations" and self._first("text") and not self._has_exchange():
            return Example(self.place, "", (self._text("text"),), is_whole=True)
        else:
            prompt = self._prompt()
        if prompt is None or reply is None:
            raise self._missing("prompt" if prompt is None else "completion", form)
        completion = self._text(reply, may_be_empty=form == "rewarded")
        prompt, completion = self._exchange(prompt, completion, is_plain=reply == "completion")
        if isinstance(prompt, Conversation) and isinstance(completion, Conversation):
            (completion,) = _without_repeat(prompt, completion)
            if "assistant" not in completion.roles:
                raise InputError(f"{reply} has no turn of the assistant's to learn from.")
        return Example(self.place, self._with_context(prompt), (completion,), reward)

    def _from_whole_chat(self, whole: Conversation) -> Example:
        """The prompt is all that comes before the last turn that is learned."""
        turns = [at for at, role in enumerate(whole.roles) if role == "assistant"]
        if not (turns and turns[-1]):
            raise InputError(
                f"no assistant answers in this conversation, whose roles are "
                f"{', '.join(dict.fromkeys(whole.roles))}. Remove the row, or rename a role."
            )
        last = next((at for at in reversed(turns) if at and whole.learned[at]), turns[-1])
        prompt = self._with_context(whole[:last], keeps_learned=True)
        return Example(self.place, prompt, (whole[last:],), is_whole=True)

    def _pair(self, form: Form) -> Example | None:
        names = [next((n for n in side if n in self._given), None) for side in (_CHOSEN, _REJECTED)]
        if None in names:
            raise self._missing("rejected" if names[0] else "chosen", form)
        chosen, rejected = (self._text(str(name), may_be_empty=True) for name in names)
        if type(chosen) is not type(rejected):
            raise InputError("chosen and rejected must both be text, or both lists.")
        prompt = self._prompt()
        is_reply = isinstance(chosen, str) or chosen.roles[0] == "assistant"
        if prompt is None and is_reply and (chat := self._first(*_CHAT)):
            prompt = self._conversation(chat)
        if isinstance(chosen, str) and isinstance(rejected, str):
            if chosen == rejected:
                return None
            if prompt is None:
                return self._with_inferred_prompt(chosen, rejected)
            if isinstance(prompt, str) and all(c.startswith(prompt) for c in (chosen, rejected)):
                chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        elif not is_reply and not isinstance(prompt, Conversation):
            prompt = chosen[:0]  # both are whole, and a prompt of text only repeats their question
        if prompt is None:
            raise InputError("these conversations share no prompt. Add one.")
        given = prompt
        (prompt, chosen), (_, rejected) = (self._exchange(given, c) for c in (chosen, rejected))
        if isinstance(prompt, Conversation):
            assert isinstance(chosen, Conversation)
            assert isinstance(rejected, Conversation)
            chosen, rejected = _without_repeat(prompt, chosen, rejected)
            if chosen.messages == rejected.messages:
                return None
            shared = shared_length(chosen.messages[:-1], rejected.messages[:-1])
            prompt, chosen, rejected = prompt + chosen[:shared], chosen[shared:], rejected[shared:]
            if not prompt:
                raise InputError("these conversations share no prompt. Add one.")
        return Example(self.place, self._with_context(prompt), (chosen, rejected))

    def _with_inferred_prompt(self, chosen: str, rejected: str) -> Example:
        """The prompt is the whole words that both begin with."""
        shared = max(chosen.rfind(" ", 0, shared_length(chosen, rejected)), 0)
        prompt = self._with_context(chosen[:shared])
        completions = chosen[shared:], rejected[shared:]
        return Example(self.place, prompt, completions, is_prompt_inferred=True)

    def _has_exchange(self) -> bool:
        return bool(self._first("prompt", *_QUESTION) and self._first(*_REPLY))

    def _prompt(self) -> Text | None:
        """A question becomes the user's turn where the model has a chat template."""
        if self._first("prompt"):
            prompt = self._text("prompt")
            is_chat = self._options.wraps_plain_text or self._has_chat_columns
        elif name := self._first(*_QUESTION):
            prompt, is_chat = self._text(name), True
            if isinstance(prompt, str):
                prompt = self._with_material(name, prompt)
        elif "prompt" in self._given and not self.has_pair:
            raise InputError("prompt is empty. Fill it in, or remove the row.")
        else:
            return None
        if isinstance(prompt, str) and is_chat and self._options.has_template:
            return self._history() + Conversation.of_turn("user", prompt)
        return prompt

    def _with_material(self, name: str, question: str) -> str:
        """Alpaca's `input` and Dolly's `context` hold what the question is about."""
        others = [each for each in ("context", "input") if each != name and self._first(each)]
        material: list[str] = []
        for value in map(self._take, others):
            for part in value if isinstance(value, list) else [value]:
                is_text = isinstance(part, str)
                material.append(
                    part if is_text else json.dumps(part, ensure_ascii=False, default=str)
                )
        return "\n\n".join([question, *material]) + ("" if self._options.has_template else "\n")

    def _history(self) -> Conversation:
        """Alpaca's earlier exchanges, each a question and its answer."""
        history = Conversation([], [])
        pairs = parsed(self._take("history"), "history") if self._first("history") else []
        if not (isinstance(pairs, list) and all(_is_exchange(pair) for pair in pairs)):
            raise InputError("history must be a list of [question, answer].")
        for question, answer in pairs:
            history += Conversation.of_turn("user", question)
            history += Conversation.of_turn("assistant", answer)
        return history

    def _exchange(self, prompt: Text, reply: Text, is_plain: bool = True) -> tuple[Text, Text]:
        """Only TRL's `completion` continues its prompt. A `response` answers it."""
        if isinstance(prompt, str) and isinstance(reply, str) and not is_plain:
            if self._options.has_template:
                prompt = Conversation.of_turn("user", prompt)
            elif not (prompt[-1:].isspace() or reply[:1].isspace()):
                reply = f" {reply}"
        return as_one_kind(prompt, reply)

    def _with_context(self, prompt: Text, keeps_learned: bool = False) -> Text:
        """With the row's system prompt, tools and variables for the template."""
        name = self._first(*_SYSTEM)
        system = as_plain_text(self._text(name)) if name else None
        if isinstance(prompt, str):
            return prompt if system is None else f"{system}\n\n{prompt}"
        if not keeps_learned:
            prompt = prompt.as_context()
        if system is not None and prompt.messages[0] != {"role": "system", "content": system}:
            if prompt.roles[0] == "system":
                system, prompt = f"{system}\n\n{prompt.messages[0]['content']}", prompt[1:]
            prompt = Conversation.of_turn("system", system) + prompt
        if name := self._first("tools", "functions"):
            prompt = replace(prompt, tools=read_tools(self._take(name), name))
        variables = {}
        if self._first("chat_template_kwargs"):
            variables = parsed(self._take("chat_template_kwargs"), "chat_template_kwargs")
            if not isinstance(variables, dict):
                raise InputError(f"chat_template_kwargs must be an object: {variables!r:.80}.")
        if isinstance(self._given.get("enable_thinking", ("", None))[1], bool):
            variables = {"enable_thinking": self._take("enable_thinking")} | variables
        return replace(prompt, template_kwargs=variables) if variables else prompt

    def _first(self, *names: str) -> str | None:
        """The first of these columns that the row has, and has not left empty."""
        for name in names:
            if name in self._given and self._given[name][1] not in ("", [], {}):
                return name
        return None

    def _take(self, name: str) -> Any:
        column, value = self._given[name]
        self._used.add(column)
        return value

    def _text(self, name: str, may_be_empty: bool = False) -> Text:
        value = self._take(name)
        if is_printed_chat(value):
            value = parsed(value, name)
        elif name in _REPLY[1:] and type(value) in (int, float):
            value = str(value)
        text = read_text(value, name)
        if not (may_be_empty or as_plain_text(text).strip()):
            raise InputError(f"{name} is empty. Fill it in, or remove the row.")
        return text

    def _conversation(self, name: str) -> Conversation:
        value = self._take(name)
        conversation = read_text(parsed(value, name), name)
        if isinstance(conversation, str):
            raise InputError(f"{name} must be a list of messages, and is {value!r:.80}.")
        return conversation

    def _reward(self) -> float:
        """TRL's unpaired preferences have a `label` of true or false in its place."""
        name = next((name for name in ("reward", "label") if name in self._given), None)
        given = value = name and self._take(name)
        if isinstance(value, str):
            text = value.strip().lower().replace("\N{MINUS SIGN}", "-")
            value = {"true": 1.0, "false": 0.0}.get(text)
            if _EVERYDAY_NUMBER.fullmatch(re.sub(r"e[-+]?\d+$", "", text)):
                value, self.decimal_marks = float(text.replace(",", ".")), set(text) & {",", "."}
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise InputError(
                "reward must be a number with no separator of thousands, and is "
                f"{'missing' if given in (None, '') else repr(given):.80}."
            )
        return float(value)

    def _missing(self, name: str, form: Form) -> InputError:
        has = ", ".join(column for column, value in self.columns.items() if value is not None)
        return InputError(
            f"there is no {name}. A row needs {_NEEDED[form]}, and this one has: "
            f"{has or 'nothing':.200}."
        )


def prompt_of_row(example: Example) -> Text:
    """Of a row that was read for an env. It is empty if the row has none."""
    assert isinstance(example.prompt, Conversation)
    return example.prompt[:-1]


def _as_trl_has_it(column: str) -> str:
    return name if (name := column.strip().lower()) in TRL_COLUMNS else column


def _holds_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first


def _is_exchange(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(t, str) for t in pair)


def _without_repeat(prompt: Conversation, *completions: Conversation) -> list[Conversation]:
    """A completion may be the whole conversation, which begins with its prompt."""
    repeated = prompt.messages
    if repeated and repeated[0]["role"] == "system" and completions[0].roles[0] != "system":
        repeated = repeated[1:]
    is_repeated = all(
        each.messages[: len(repeated)] == repeated and len(each) > len(repeated)
        for each in completions
    )
    return [each[len(repeated) :] if is_repeated else each for each in completions]
