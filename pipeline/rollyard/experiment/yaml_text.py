"""YAML 1.2 to plain values and back, within limits that keep a bad file from hanging."""

import io
import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from rollyard.errors import InputError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_EXPANDED_CHARACTERS = 4 * MAX_BYTES

_LAYOUT = re.compile(r"^[ \xa0]*(?:[\w.]+:[ \xa0]+)?", re.MULTILINE)
_FENCED = re.compile(r"(\s*)```\w*[ \r]*(\n.*?)(?:\n```\s*)?", re.DOTALL)

KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Document:
    value: Any
    lines: dict[KeyPath, int]


class _Constructor(SafeConstructor):
    def number(self, node: ScalarNode) -> float | int:
        """`1e6` is how people write a large count, so a whole number in that form is an int."""
        value: float = self.construct_yaml_float(node)
        if "e" in node.value.lower() and 1 <= abs(value) < 2**53:
            exact = Decimal(node.value.replace("_", ""))
            if exact == int(exact):
                return int(exact)
        return value


_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.number)
# YAML 1.2 has no dates, and an env that takes one expects the text.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def parse(text: str | bytes, source: str, is_typed: bool = False) -> Document:
    """Read one YAML document. `source` names it in errors.

    `is_typed` is for a file that a person wrote, whose layout may need tidying first.
    """
    if len(text) > MAX_BYTES:
        raise too_large(source)
    if isinstance(text, bytes):
        try:
            text = text.decode(json.detect_encoding(text))
        except UnicodeDecodeError:
            raise InputError(f"{source}: not readable as text. Save it as UTF-8.") from None
    if is_typed:
        text = _tidied(text)
    reader = _reader()
    try:
        root = reader.compose(text)
        if root is None:
            return Document(None, {})
        lines = _key_lines(root, source)
        return Document(reader.constructor.construct_document(root), lines)
    except MaxDepthExceededError:
        raise _too_deep(source) from None
    except YAMLError as error:
        raise InputError(_syntax_message(error, source)) from None
    except InputError:
        raise
    except (ValueError, KeyError) as error:  # a tag that does not fit its value: !!int abc
        raise InputError(f"{source}: not valid YAML: cannot read {error}.") from None


def dump(value: Any) -> str:
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style = False
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.width = MAX_BYTES
    stream = io.StringIO()
    writer.dump(value, stream)
    return stream.getvalue()


def _reader() -> YAML:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    reader.max_depth = MAX_DEPTH
    return reader


def _tidied(text: str) -> str:
    """Without a Markdown fence, and indented with spaces. Lines keep their numbers."""
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1] + fenced[2]
    scalars = _scalars_in(text) if re.search("[\t\xa0]", text) else []
    if scalars is not None and not any(map(_holds_layout, scalars)):
        return text
    # Text copied from a web page indents with no-break spaces, and has them after its colons.
    tidied = _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), text)
    # Mixed with spaces, the depth of a tab would be a guess.
    if not re.search(r"(?m)^\t* +\S", tidied):
        tidied = re.sub(r"(?m)^\t+", lambda tabs: "    " * len(tabs[0]), tidied)
    # The later lines of a value get back all but the indentation that they share.
    typed, lines = text.split("\n"), tidied.split("\n")
    for scalar in _scalars_in(tidied) or []:
        last = scalar.end_mark.line - (scalar.style in ("|", ">") and not scalar.end_mark.column)
        inside = [n for n in range(scalar.start_mark.line + 1, last + 1) if typed[n].strip()]
        if inside:
            shared = min(len(typed[n]) - len(typed[n].lstrip()) for n in inside)
            for n in inside:
                lines[n] = typed[n][:shared].replace("\xa0", " ").expandtabs(4) + typed[n][shared:]
    return "\n".join(lines)


def _scalars_in(text: str) -> list[ScalarEvent] | None:
    """None if it is not valid YAML."""
    scalars, depth = [], 0
    try:
        for event in _reader().parse(text):
            if isinstance(event, ScalarEvent):
                scalars.append(event)
            elif isinstance(event, CollectionStartEvent):
                depth += 1
            elif isinstance(event, CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:  # the parser slows down with depth
                return None
    except YAMLError:
        return None
    return scalars


def _holds_layout(scalar: ScalarEvent) -> bool:
    """Whether YAML took an indentation, or the space after a colon, for part of a bare word."""
    return scalar.style is None and bool(re.search("^\xa0|[: ]\xa0", scalar.value))


def _key_lines(root: Node, source: str) -> dict[KeyPath, int]:
    """The line of each key. Follows aliases, so it also measures what they expand to."""
    lines: dict[KeyPath, int] = {}
    pending: list[tuple[KeyPath, Node]] = [((), root)]
    characters = 0
    for count, (path, node) in enumerate(pending):
        if len(path) > MAX_DEPTH:
            raise _too_deep(source)
        if isinstance(node, ScalarNode):
            characters += len(node.value)
        elif isinstance(node, SequenceNode):
            items = [((*path, str(index)), item) for index, item in enumerate(node.value)]
            lines |= {child: item.start_mark.line + 1 for child, item in items}
            pending += items
        elif isinstance(node, MappingNode):
            for key, item in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, ScalarNode):
                    raise InputError(f"{source}:{line}: a key must be a plain name.")
                child = (*path, key.value)
                if child in lines:
                    raise InputError(
                        f"{source}:{line}: {'.'.join(child)} is already set on line "
                        f"{lines[child]}. Keep one of the two."
                    )
                lines[child] = line
                characters += len(key.value)
                pending.append((child, item))
        if max(count, len(pending)) > MAX_VALUES:
            raise InputError(
                f"{source}: its aliases expand past the limit of {MAX_VALUES:,} values."
            )
    if characters > MAX_EXPANDED_CHARACTERS:
        raise too_large(f"{source}, whose aliases expand to {characters:,} characters")
    return lines


def too_large(source: str) -> InputError:
    return InputError(
        f"{source}: too large for the limit of {MAX_BYTES // 1024} KiB. "
        "Keep bulk data in a file of its own, and give the env its path."
    )


def _too_deep(source: str) -> InputError:
    return InputError(f"{source}: nested past the limit of {MAX_DEPTH} levels.")


def _syntax_message(error: YAMLError, source: str) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{source}: not readable as text. Save it as UTF-8."
    problem = ", ".join(filter(None, (getattr(error, part) for part in ("context", "problem"))))
    mend = " Indent with spaces, not tabs." if r"'\t'" in problem else ""
    return f"{source}:{mark.line + 1}: not valid YAML: {problem}.{mend}"
