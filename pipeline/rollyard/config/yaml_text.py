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
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from rollyard.core.errors import InputError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_EXPANDED_CHARACTERS = 4 * MAX_BYTES

_TABS, _SPACES = re.compile(r"(?m)^\t+"), re.compile(r"(?m)^\t* +\S")  # as indentation
# Text that is copied from a web page may have these for its indentation, and after its colons.
_NO_BREAK_LAYOUT = re.compile(r"(?m)(^|[: ])\xa0")
_NO_BREAK_SPACES = "The file has no-break spaces, as web pages do. Replace them with plain ones."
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

    A file that a person wrote (`is_typed`) may be in a Markdown fence, or indented with tabs alone.
    """
    if len(text) > MAX_BYTES:
        raise too_large(source)
    if isinstance(text, bytes):
        try:
            text = text.decode(json.detect_encoding(text))
        except UnicodeDecodeError:
            raise InputError(f"{source}: not readable as text. Save it as UTF-8.") from None
    if is_typed and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1] + fenced[2]  # the lines keep their numbers
    if not (is_typed and _TABS.search(text)) or _SPACES.search(text):
        return _parse(text, source, is_typed)
    narrow = _parse(_TABS.sub(lambda tabs: tabs[0].expandtabs(4), text), source, is_typed)
    wide = _parse(_TABS.sub(lambda tabs: tabs[0].expandtabs(8), text), source, is_typed)
    if repr(narrow.value) != repr(wide.value):
        raise InputError(
            f"{source}: a tab may be indentation or part of a value here. Indent with spaces."
        )
    return narrow


def _parse(text: str, source: str, is_typed: bool) -> Document:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    reader.max_depth = MAX_DEPTH
    try:
        root = reader.compose(text)
        if root is None:
            return Document(None, {})
        lines = _key_lines(root, source, is_typed)
        return Document(reader.constructor.construct_document(root), lines)
    except MaxDepthExceededError:
        raise _too_deep(source) from None
    except YAMLError as error:
        raise InputError(_syntax_message(error, text, source)) from None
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


def _key_lines(root: Node, source: str, is_typed: bool) -> dict[KeyPath, int]:
    """The line of each key. Follows aliases, so it also measures what they expand to."""
    lines: dict[KeyPath, int] = {}
    pending: list[tuple[KeyPath, Node]] = [((), root)]
    characters = 0
    for count, (path, node) in enumerate(pending):
        if len(path) > MAX_DEPTH:
            raise _too_deep(source)
        if isinstance(node, ScalarNode):
            characters += len(node.value)
            if is_typed and characters <= MAX_EXPANDED_CHARACTERS:  # or it is refused below
                _refuse_no_break_layout(node, source)
        elif isinstance(node, SequenceNode):
            items = [((*path, str(index)), item) for index, item in enumerate(node.value)]
            lines |= {child: item.start_mark.line + 1 for child, item in items}
            pending += items
        elif isinstance(node, MappingNode):
            for key, item in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, ScalarNode):
                    raise InputError(f"{source}:{line}: a key must be a plain name.")
                if is_typed and characters <= MAX_EXPANDED_CHARACTERS:
                    _refuse_no_break_layout(key, source)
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


def _refuse_no_break_layout(node: ScalarNode, source: str) -> None:
    """YAML takes a no-break space for part of a word, which an unquoted one is unlikely to mean."""
    if node.style is None and _NO_BREAK_LAYOUT.search(node.value):
        raise InputError(f"{source}:{node.start_mark.line + 1}: {_NO_BREAK_SPACES}")


def too_large(source: str) -> InputError:
    return InputError(
        f"{source}: too large for the limit of {MAX_BYTES // 1024} KiB. "
        "Keep bulk data in a file of its own, and give the env its path."
    )


def _too_deep(source: str) -> InputError:
    return InputError(f"{source}: nested past the limit of {MAX_DEPTH} levels.")


def _syntax_message(error: YAMLError, text: str, source: str) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{source}: not readable as text. Save it as UTF-8."
    problem = ", ".join(filter(None, (getattr(error, part) for part in ("context", "problem"))))
    message = f"{source}:{mark.line + 1}: not valid YAML: {problem}."
    if text[mark.index : mark.index + 1] == "\t":
        return f"{message} Indent with spaces, not tabs."
    if _NO_BREAK_LAYOUT.search(text):
        return f"{message} {_NO_BREAK_SPACES}"
    return message
