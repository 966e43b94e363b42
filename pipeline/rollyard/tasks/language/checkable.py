"""Rewards that a rule can check. A completion is only ever read, and never run."""

import json
import re
from typing import Any, NoReturn

_NUMBER = re.compile(
    r"(?<![\w.])-?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?",
    re.ASCII,  # in Chinese, a number follows a word with no space
)
_DECIMAL_COMMA = re.compile(r"\s*-?(0,\d+|\d+,(\d\d?|\d{4,}))\s*")


def is_exact_answer(completion: str, answer: Any) -> bool:
    """Case, spacing and a final full stop do not count. A list holds all the right answers."""

    def plain(text: Any) -> str:
        return " ".join(str(text).casefold().split()).rstrip(".! ")

    return plain(completion) in map(plain, answer if isinstance(answer, list) else [answer])


def is_number(completion: str, answer: Any, tolerance: float = 0.0) -> bool:
    """Whether the last number of the completion is the answer's."""
    given, right = last_number(completion), number_in_answer(answer)
    return given is not None and right is not None and abs(given - right) <= tolerance


def is_json(completion: str) -> bool:
    """An object or an array, since any bare number would be valid too."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    try:
        return isinstance(json.loads(completion, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False


def last_number(text: str) -> float | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return float(found[-1].replace(",", "")) if found else None


def number_in_answer(answer: Any) -> float | None:
    """A worked solution ends in its answer. None where there is no number, or a doubtful one."""
    if isinstance(answer, list) or _DECIMAL_COMMA.fullmatch(str(answer)):
        return None
    return last_number(str(answer))
