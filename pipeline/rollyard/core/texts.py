"""What a language model reads: plain text, or a conversation."""

import json
from collections.abc import Sequence
from typing import Any

from rollyard.core.errors import InputError

# A conversation is a list of {"role": ..., "content": ...}.
Text = str | list[dict[str, Any]]


def checked_text(value: Any, name: str) -> Text:
    """`name` begins the error."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    is_chat = isinstance(value, list) and value and all(map(_is_message, value))
    if not (is_chat or isinstance(value, str)):
        raise InputError(
            f'{name} must be text, or a list of {{"role": ..., "content": ...}} with text in '
            f"both, and is {value!r:.80}."
        )
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} holds half of a Unicode character. Remove that.") from None
    text: Text = value
    return text


def as_plain_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    return "\n".join(message.get("content") or "" for message in text)


def of_one_kind(prompt: Text, completion: Text) -> tuple[Text, Text]:
    """If either is a conversation, both are: the user's turn, and the assistant's."""
    if isinstance(prompt, list) and isinstance(completion, str):
        return prompt, [{"role": "assistant", "content": completion}]
    if isinstance(prompt, str) and isinstance(completion, list):
        return [{"role": "user", "content": prompt}], completion
    return prompt, completion


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the beginning that both have: characters, messages or tokens."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))
