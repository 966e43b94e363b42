"""Reading tool calls out of what a model has written. The text is only parsed, and never run."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollyard.config import yaml_text
from rollyard.core.conversation import Message
from rollyard.core.errors import InputError
from rollyard.nn.language.packing import Ids
from rollyard.nn.language.template import OPEN_THINKING, TOOL_PROBE
from rollyard.nn.language.tokenizer import Tokenizer

_FORMATS = Path(__file__).with_name("call_formats.yaml")
_THINKING = {"open": OPEN_THINKING, "close_pattern": r"</think>\s*"}
_NAME_AND_ARGUMENTS = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# Of the prompt, only an opening of the thinking belongs to the reply.
_START_OF_REPLY = rf"^.*?(?=(?:{OPEN_THINKING}\s*)?\Z)"
_END_OF_PROMPT = 16  # tokens


class BadCallError(Exception):
    """Its text is for the model."""


class CallReader:
    """`response_template` is what Transformers' server reads the same calls with."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        context, reply = tokenizer.template.turn(TOOL_PROBE[:2])
        expected = TOOL_PROBE.messages[1]["tool_calls"][0]["function"]
        for candidate in self._candidates():
            self.response_template = candidate
            try:
                calls = self._parsed(context, reply, TOOL_PROBE.tools).get("tool_calls", [])
            except BadCallError:
                continue
            if [call["function"] for call in calls] == [expected]:
                return
        raise InputError(
            f"tools: {tokenizer.source.name} writes a call as {reply!r:.300}, which is no format "
            "known here. Give its tokenizer a `response_template`, or set another chat_template."
        )

    def message(
        self, prompt: Ids, ids: Ids, tools: list[dict[str, Any]] | None, earlier_calls: int = 0
    ) -> Message:
        """The assistant's message. Raises a `BadCallError` for a call that cannot be read."""
        tokenizer = self._tokenizer
        context = tokenizer.text_of(prompt[-_END_OF_PROMPT:], with_frame=True)
        message = self._parsed(context, tokenizer.text_of(ids, prompt, with_frame=True), tools)
        for number, call in enumerate(message.get("tool_calls", ()), earlier_calls):
            call["id"] = f"call{number:05d}"  # Mistral's templates want nine letters or digits
        return message

    def _parsed(self, context: str, reply: str, tools: list[dict[str, Any]] | None) -> Message:
        try:
            parsed = self._tokenizer.inner.parse_response(
                reply, self.response_template, prefix=context, tools=tools
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise BadCallError("The tool call cannot be read. Write it as described.") from None
        content = self._tokenizer.without_frame(parsed.get("content", "")).strip()
        message: Message = {"role": "assistant", "content": content}
        if reasoning := parsed.get("reasoning_content") or parsed.get("thinking"):
            message["reasoning_content"] = reasoning
        if calls := parsed.get("tool_calls"):
            message["tool_calls"] = list(map(_well_formed, calls))
        return message

    def _candidates(self) -> Iterator[dict[str, Any]]:
        if own := getattr(self._tokenizer.inner, "response_template", None):
            yield own
        ends = "|".join(map(re.escape, sorted(self._tokenizer.template.ends))) or "(?!)"
        for fields in _formats().values():
            calls = {"repeats": True, "transform": _NAME_AND_ARGUMENTS} | fields["tool_calls"]
            if "close" not in calls:
                calls["close_pattern"] = "|".join(filter(None, [calls.get("close_pattern"), ends]))
            content = fields.get("content", {}) | {"close_pattern": rf"\s*(?:{ends})"}
            own = {"reasoning_content": _THINKING} | fields
            yield {
                "defaults": {"role": "assistant"},
                "start_anchor_pattern": _START_OF_REPLY,
                "fields": own | {"tool_calls": calls, "content": content},
            }


@functools.cache
def _formats() -> dict[str, dict[str, Any]]:
    formats: dict[str, dict[str, Any]] = yaml_text.parse(_FORMATS.read_bytes(), _FORMATS.name).value
    return formats


def _well_formed(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(name := function.get("name"), str):
        arguments = function.get("arguments", {})
        if isinstance(arguments, dict):
            return {"type": "function", "function": {"name": name, "arguments": arguments}}
    raise BadCallError("A tool call needs a name, and arguments by their names.")
