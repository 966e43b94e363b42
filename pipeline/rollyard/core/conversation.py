"""What a language model reads: plain text, or a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

# A message has `role` and `content`, both text. An assistant's may have `reasoning_content` and
# `tool_calls`, whose arguments are a dict, and a tool's may have `name` and `tool_call_id`.
Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """The one form that every layout of chats is read into.

    Attributes:
        learned: for each message, whether its tokens carry loss. Only an assistant's can.
        tools: the JSON schemas of the tools that the assistant may call.
        template_kwargs: further variables for the chat template.
    """

    messages: list[Message]
    learned: list[bool]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_turn(cls, role: str, content: str) -> "Conversation":
        return cls([{"role": role, "content": content}], [role == "assistant"])

    def __len__(self) -> int:
        return len(self.messages)

    def __getitem__(self, part: slice) -> "Conversation":
        return replace(self, messages=self.messages[part], learned=self.learned[part])

    def __add__(self, later: "Conversation") -> "Conversation":
        """The sum keeps the tools and the variables of the first."""
        messages, learned = self.messages + later.messages, self.learned + later.learned
        return replace(self, messages=messages, learned=learned)

    @property
    def roles(self) -> list[str]:
        return [message["role"] for message in self.messages]

    def as_context(self) -> "Conversation":
        """The same messages, none of which is learned."""
        return replace(self, learned=[False] * len(self))


Text = str | Conversation


def as_plain_text(text: Text) -> str:
    """For people to read, and for models that take no conversation."""
    if isinstance(text, str):
        return text
    return "\n".join(map(_plain_message, text.messages))


def as_given(text: Text) -> str | list[Message]:
    """As a user's function gets it."""
    return text if isinstance(text, str) else text.messages


def as_one_kind(prompt: Text, completion: Text) -> tuple[Text, Text]:
    """If either is a conversation, both are: the user's turn, and the assistant's."""
    if isinstance(prompt, Conversation) and isinstance(completion, str):
        return prompt, Conversation.of_turn("assistant", completion)
    if isinstance(prompt, str) and isinstance(completion, Conversation):
        return Conversation.of_turn("user", prompt), completion
    return prompt, completion


def joined(prompt: Text, completion: Text) -> Text:
    prompt, completion = as_one_kind(prompt, completion)
    return prompt + completion  # type: ignore[operator]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the beginning that both have, in characters, messages or tokens."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _plain_message(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [f"{function['name']}({function['arguments']})" for function in functions]
    return " ".join([message["content"], *calls]).lstrip() if calls else message["content"]
