"""Reading the ways in which people write a message into the one form of a `Conversation`."""

import ast
import contextlib
import json
import re
from typing import Any

from rollyard.core.conversation import Conversation, Message, Text
from rollyard.core.errors import InputError

# The keys of a message that mean something here. Any other goes to the chat template as it is.
OWN_KEYS = frozenset({"role", "content", "reasoning_content", "tool_calls", "tool_call_id"})

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"
    ),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_WEIGHT_KEYS = "weight", "train", "training", "loss"  # of OpenAI, axolotl and ms-swift
_TEXT_PARTS = "text", "input_text", "output_text"
_PRINTED_CHAT = re.compile(
    rf"""\s*\[\s*\{{(?=.*?["'](?:role|from)["']\s*:\s*["'](?:{"|".join(_ROLES)})["'])"""
    r"""(?=.*?["'](?:content|value)["']\s*:)""",
    re.DOTALL | re.IGNORECASE,
)
# A string, or the gap between two items, where numpy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\}\s+\{""")


def read_text(value: Any, name: str) -> Text:
    """Text, a message, or a list of messages. `name` begins any error."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        _require_unicode(value, name)
        return value
    messages = [value] if isinstance(value, dict) else value
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise InputError(
            f'{name} must be text, or a list of {{"role": ..., "content": ...}} with text in '
            f"both, and is {value!r:.80}."
        )
    read = [_message(message, name) for message in messages]
    conversation = Conversation([message for message, _ in read], [flag for _, flag in read])
    _require_unicode(json.dumps(conversation.messages, ensure_ascii=False, default=str), name)
    return conversation


def is_printed_chat(value: Any) -> bool:
    """Whether it is text that holds a list of messages, as a table's cell does."""
    return isinstance(value, str) and bool(_PRINTED_CHAT.match(value))


def parsed(value: Any, name: str) -> Any:
    """A list or an object that was stored as text: as JSON, or as Python or numpy print it."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or "}, {", value.strip()))
    raise InputError(
        f"{name} is a list or an object that was saved as text, and cannot be read back: "
        f"{value!r:.80}. Save the data as JSON Lines or Parquet."
    )


def read_tools(value: Any, name: str) -> list[dict[str, Any]] | None:
    """In the form of OpenAI's API, which chat templates expect."""
    tools = parsed(value, name)
    if isinstance(tools, list):
        tools = [parsed(tool, name) for tool in tools]
        functions = [each.get("function", each) if isinstance(each, dict) else 0 for each in tools]
        if all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
            return [{"type": "function", "function": each} for each in functions] or None
    raise InputError(
        f"{name} must be a list of the tools' JSON schemas, each with a name, and is {value!r:.80}."
    )


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    said = ("content", "value", "tool_calls", "function_call", "refusal", *_REASONING_KEYS)
    has_role = isinstance(message.get("role", message.get("from")), str)
    return has_role and any(message.get(key) is not None for key in said)


def _message(given: dict[str, Any], name: str) -> tuple[Message, bool]:
    """Also returns whether it is learned."""
    rest = {key: value for key, value in given.items() if value is not None}
    written_role = rest.pop("role") if "role" in rest else rest.pop("from")
    role = _ROLES.get(written_role.strip().lower(), written_role)
    content = next((rest.pop(key) for key in ("content", "value", "refusal") if key in rest), "")
    calls = parsed(rest.pop("tool_calls", None) or rest.pop("function_call", None) or [], name)
    if written_role == "function_call":  # ShareGPT has the call where the text would be
        role, calls, content = "assistant", parsed(content, name), ""
    reasoning = "".join({str(rest.pop(key)): None for key in _REASONING_KEYS if key in rest})
    if isinstance(content, list) and all(map(_is_part, content)):
        content, thought = _read_parts(content, name)
        reasoning += thought
    elif role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise InputError(f"{name} has a message whose content is no text: {content!r:.80}.")
    weights = [rest.pop(key) for key in _WEIGHT_KEYS if key in rest]
    if any(weight not in (0, 1) for weight in weights):
        raise InputError(f"{name} has a message with the weight {weights[0]!r:.20}. Use 0 or 1.")
    message = {"role": role, "content": content} | rest
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        each = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, name) for call in each]
    return message, role == "assistant" and all(weights)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def _read_parts(parts: list[dict[str, Any]], name: str) -> tuple[str, str]:
    """The text and the reasoning."""
    texts, thoughts = [], []
    for part in parts:
        if part["type"] in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif part["type"] == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        else:
            raise InputError(
                f"{name} has a part of the type {part['type']!r:.40}, and only text can be "
                "learned from. Remove such rows."
            )
    return "".join(texts), "".join(thoughts)


def _call(given: Any, name: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        written = function.get("arguments") or function.get("parameters") or {}
        if isinstance(arguments := parsed(written, f"{name}: a tool call's arguments"), dict):
            identity = {"id": given["id"]} if given.get("id") else {}
            called = {"name": function["name"], "arguments": arguments}
            return identity | {"type": "function", "function": called}
    raise InputError(
        f'{name} has a tool call that is not {{"name": ..., "arguments": {{...}}}}: {given!r:.120}.'
    )


def _require_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} holds half of a Unicode character. Remove that.") from None
