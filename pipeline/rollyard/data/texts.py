"""The examples that a language model learns from, in the columns that TRL reads."""

import functools
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from rollyard.core.errors import InputError
from rollyard.core.texts import Text, as_plain_text, checked_text, of_one_kind, shared_length
from rollyard.data.records import Record, read_records

Form = Literal["prompts", "demonstrations", "pairs", "rewarded"]

_KNOWN = "prompt", "completion", "text", "messages", "chosen", "rejected", "reward", "answer"
_NEEDED: dict[Form, str] = {
    "prompts": "prompt",
    "demonstrations": "text, or messages, or prompt and completion",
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
    learns_prompt: bool = False  # whether the loss is on every token
    is_prompt_inferred: bool = False  # from what two plain texts begin with
    columns: dict[str, Any] = field(default_factory=dict)  # the row's, apart from the prompt

    @functools.cached_property
    def key(self) -> str:
        """Equal for the examples of one prompt, which a split keeps together."""
        text = self.prompt or self.completions[0]
        return " ".join(as_plain_text(text).casefold().split())


def read_examples(file: Path, form: Form, can_label: bool = False) -> list[Example]:
    """With `can_label`, a reward makes the pairs of a file that has only prompts."""
    records = read_records(file, _KNOWN)
    has_pairs = any(record.columns.keys() & {"chosen", "rejected"} for record in records)
    if form == "pairs" and can_label and not has_pairs:
        form = "prompts"
    return [_example(record, form) for record in records]


def _example(record: Record, form: Form) -> Example:
    place, columns = record
    given = {name for name, value in columns.items() if value not in (None, "")}

    def text(name: str, may_be_empty: bool = False) -> Text:
        if columns.get(name) is None:
            has = ", ".join(name for name, value in columns.items() if value is not None)
            raise InputError(
                f"{place}: there is no {name}. A row needs {_NEEDED[form]}, and this one has: "
                f"{has or 'nothing':.200}."
            )
        found = checked_text(columns[name], f"{place}: {name}")
        if not (may_be_empty or as_plain_text(found).strip()):
            raise InputError(f"{place}: {name} is empty. Fill it in, or remove the row.")
        return found

    example = Example(place, "", columns={k: v for k, v in columns.items() if k != "prompt"})
    if form == "prompts":
        return replace(example, prompt=text("prompt"))
    if form == "pairs":
        prompt = text("prompt") if "prompt" in given else ""
        return _pair(replace(example, prompt=prompt), text("chosen", True), text("rejected", True))
    if form == "demonstrations" and "completion" not in given and given & {"text", "messages"}:
        whole = text("messages" if "messages" in given else "text")
        prompt, completion = ("", whole) if isinstance(whole, str) else (whole[:-1], whole[-1:])
        return replace(example, prompt=prompt, completions=(completion,), learns_prompt=True)
    prompt, completion = of_one_kind(text("prompt"), text("completion", form == "rewarded"))
    reward = _reward(record) if form == "rewarded" else None
    return replace(example, prompt=prompt, completions=(completion,), reward=reward)


def _pair(example: Example, chosen: Text, rejected: Text) -> Example:
    """Without a prompt of their kind, the prompt is what both begin with."""
    prompt = example.prompt
    if isinstance(prompt, list):
        chosen, rejected = of_one_kind(prompt, chosen)[1], of_one_kind(prompt, rejected)[1]
    if type(chosen) is not type(rejected):
        raise InputError(f"{example.place}: chosen and rejected must both be text, or both lists.")
    if chosen == rejected:
        raise InputError(f"{example.place}: chosen and rejected are the same. Remove the row.")
    if isinstance(chosen, str) and isinstance(rejected, str):
        if not prompt:
            shared = max(chosen.rfind(" ", 0, shared_length(chosen, rejected)), 0)  # whole words
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
            example = replace(example, is_prompt_inferred=True)
    elif isinstance(prompt, str):
        shared = shared_length(chosen[:-1], rejected[:-1])
        if not (shared or prompt):
            raise InputError(f"{example.place}: these conversations share no prompt. Add one.")
        prompt = chosen[:shared] or [{"role": "user", "content": prompt}]
        chosen, rejected = chosen[shared:], rejected[shared:]
    return replace(example, prompt=prompt, completions=(chosen, rejected))


def _reward(record: Record) -> float:
    """TRL's unpaired preferences have a `label` of true or false in its place."""
    given = value = record.columns.get("reward", record.columns.get("label"))
    if isinstance(value, str):
        text = value.strip().lower().replace("\N{MINUS SIGN}", "-")
        value = {"true": 1.0, "false": 0.0}.get(text)
        if _EVERYDAY_NUMBER.fullmatch(re.sub(r"e[-+]?\d+$", "", text)):
            value = float(text.replace(",", "."))
    if not (isinstance(value, int | float) and math.isfinite(value)):
        raise InputError(
            f"{record.place}: reward must be a number with no separator of thousands, and is "
            f"{'missing' if given in (None, '') else repr(given):.80}."
        )
    return float(value)
