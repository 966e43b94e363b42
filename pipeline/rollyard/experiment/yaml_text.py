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

from rollyard.errors import InputError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000

_LAYOUT = re.compile(r"^[ \xa0]*(?:[\w.]+:[ \xa0]+)?", re.MULTILINE)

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


def parse(text: str | bytes, source: str) -> Document:
    """Read one YAML document. `source` names it in errors."""
    if len(text) > MAX_BYTES:
        raise too_large(source)
    if isinstance(text, bytes):
        try:
            text = text.decode(json.detect_encoding(text))
        except UnicodeDecodeError:
            raise InputError(f"{source}: not readable as text. Save it as UTF-8.") from None
    text = _tidied(text)
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    reader.max_depth = MAX_DEPTH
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


def _tidied(text: str) -> str:
    """Without what pasting and typing add. Every line keeps its number."""
    # Text copied from a web page indents with no-break spaces, and has them after its colons.
    text = _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), text)
    if text.lstrip().startswith("```"):
        text = re.sub(r"(?m)^```\w*[ \r]*$", "", text)
    # Mixed with spaces, the depth of a tab would be a guess.
    if not re.search(r"(?m)^\t* +\S", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: "    " * len(tabs[0]), text)
    return text


def _key_lines(root: Node, source: str) -> dict[KeyPath, int]:
    """The line of each key. Follows aliases, so it also measures what they expand to."""
    lines: dict[KeyPath, int] = {}
    pending: list[tuple[KeyPath, Node]] = [((), root)]
    for count, (path, node) in enumerate(pending):
        if len(path) > MAX_DEPTH:
            raise _too_deep(source)
        if isinstance(node, SequenceNode):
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
                pending.append((child, item))
        if max(count, len(pending)) > MAX_VALUES:
            raise InputError(
                f"{source}: its aliases expand past the limit of {MAX_VALUES:,} values."
            )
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
