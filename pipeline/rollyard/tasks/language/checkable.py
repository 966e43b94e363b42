"""Rewards that a rule can check. A completion is only ever read, and never run."""

import json
import re
import threading
from fractions import Fraction
from typing import Any, NoReturn

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_QUANTITY = re.compile(
    rf"""(?<![\w.])(?:
        (?P<parts>\d+(?::\d+)+ | \d+(?:/\d+){{2,}} | \d+(?:\.\d+){{2,}} | \d{{4}}-\d\d-\d\d)
        | (?P<sign>-\$?)? (?:(?P<whole>\d+)\ (?=\d+/\d))? (?P<number>{_DECIMAL})
          (?:\ ?/\ ?(?P<divisor>{_DECIMAL}))?
    )""",
    re.ASCII | re.VERBOSE,  # in Chinese, a number follows a word with no space
)
_DECIMAL_COMMA = re.compile(r"\s*-?(0,\d+|\d+,(\d\d?|\d{4,}))\s*")
_FORMULA = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_DECORATIONS = (
    (r"\N{MINUS SIGN}|(?<!\d)\N{EN DASH}(?=\d)", "-"),
    (r"\{,}|,\\!|(?<=\d)\\,(?=\d{3})", ","),
    (r"(?<=\d) ?(?:(?:[kcm]?m|ft|in|yd|mi)\^\{?[23]}?(?!\d)|\\%)", ""),
    (r"\.{2,}|_{2,}", " "),
)
# What makes an answer a text that ends in its value, and no formula as a whole.
_PROSE = re.compile(r"(?<![\\{\w])[A-Za-z]{3}|[^\W\da-zA-Z_π]|\$.*\$|\\boxed|\\[\[(]|####")
_ENDS_IN_A_QUANTITY = re.compile(
    rf"""(?:[^A-Za-z\\]*=)? \s* (?:\\?[$€£])? (?:{_QUANTITY.pattern})
    (?:\s*[%°€]|\s+[A-Za-z]+|\s*[ap]m)? \.?""",
    re.VERBOSE,
)
_LATEX = re.compile(r"\\[A-Za-z]|\^")
_LONGEST_READ, _SECONDS = 400, 5  # characters from the end of a text or a box; for a formula

# A number, the parts of a time or a date, or the SymPy expressions that a formula may stand for.
Value = Fraction | tuple[int, ...] | list[Any]


def is_exact_answer(completion: str, answer: Any) -> bool:
    """Case, spacing and a final full stop do not count. A list holds all the right answers."""

    def plain(text: Any) -> str:
        return " ".join(str(text).casefold().split()).rstrip(".! ")

    return plain(completion) in map(plain, answer if isinstance(answer, list) else [answer])


def is_number(completion: str, answer: Any, tolerance: float = 0.0) -> bool:
    """Whether the completion's final value is the answer's."""
    right = value_of_answer(answer)
    given = value_of_answer(completion) if isinstance(right, list) else final_value(completion)
    if given is None or right is None:
        return False
    if isinstance(given, tuple) or isinstance(right, tuple):
        return given == right
    if isinstance(given, Fraction) and isinstance(right, Fraction):
        return abs(given - right) <= Fraction(str(tolerance))
    import math_verify  # slow to import
    import sympy

    if tolerance and isinstance(given, Fraction) and _is_real(right[0]):  # type: ignore[index]
        return bool(abs(right[0].evalf() - given) <= tolerance)  # type: ignore[index]
    both = (each if isinstance(each, list) else [sympy.Rational(each)] for each in (right, given))
    return bool(math_verify.verify(*both, timeout_seconds=_timeout()))


def is_json(completion: str) -> bool:
    """An object or an array, since any bare number would be valid too."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    try:
        return isinstance(json.loads(completion, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False


def final_value(text: str) -> Value | None:
    """That in the last `\\boxed{}`, or else the last one in the text.

    math-verify reads LaTeX. Plain numbers are read here, since it takes 9 from "9:30" and 1 from
    "1e3", and finds none in Chinese.
    """
    if boxed := _last_box(text := _cleaned(text)):
        plain = _QUANTITY.fullmatch(boxed := boxed.strip())
        return _quantity(plain) if plain else _formula(boxed)
    if not (digits := list(re.finditer(r"\d|\\pi\b", text, re.ASCII))):
        return None
    last = digits[-1].start()
    spans = [*_FORMULA.finditer(text), *re.finditer(r"\S+", text)]
    around = next(span for span in spans if span.start() <= last < span.end())
    if _LATEX.search(formula := around[around.lastindex or 0]):
        return _formula(formula.rstrip(".,;"))
    matches = list(_QUANTITY.finditer(text))
    return _quantity(matches[-1]) if matches else None


def value_of_answer(answer: Any) -> Value | None:
    """A worked solution ends in its answer. None where there is no value, or a doubtful one."""
    text = _cleaned(str(answer)).strip()
    if isinstance(answer, list | dict) or _DECIMAL_COMMA.fullmatch(text):
        return None
    if _PROSE.search(text) or _ENDS_IN_A_QUANTITY.fullmatch(text):
        return final_value(text)
    return _formula(text.rstrip(".")) if re.search(r"\d|\\", text) else None


def _cleaned(text: str) -> str:
    for pattern, replacement in _DECORATIONS:
        text = re.sub(pattern, replacement, text)
    return text


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for at, character in enumerate(rest if box else ""):
        if (depth := depth + (character == "{") - (character == "}")) == 0:
            return rest[:at]
    return None


def _quantity(match: re.Match[str]) -> Value | None:
    if len(match[0]) > _LONGEST_READ:
        return None
    if match["parts"]:
        return tuple(map(int, re.findall(r"\d+", match["parts"])))
    number, divisor = (Fraction((match[n] or "1").replace(",", "")) for n in ("number", "divisor"))
    if not divisor:
        return None
    value = int(match["whole"] or 0) + number / divisor
    return -value if match["sign"] else value


def _formula(latex: str) -> Value | None:
    import math_verify  # slow to import

    if len(latex) > _LONGEST_READ:
        return None
    as_latex = [math_verify.LatexExtractionConfig()]
    parsed = math_verify.parse(f"${latex}$", as_latex, "no_fallback", parsing_timeout=_timeout())
    if parsed and _is_small_arithmetic(parsed[0]) and (value := parsed[0].doit()).is_Number:
        return Fraction(str(value)) if value.is_finite else None
    return parsed or None


def _is_small_arithmetic(expression: Any) -> bool:
    """Whether it can be worked out at once, which a tower of powers cannot."""
    if getattr(expression, "is_Number", False):
        return True
    if getattr(expression, "is_Pow", False):
        base, exponent = expression.args
        return bool(
            base.is_Number and exponent.is_Integer and abs(exponent) <= 100 and abs(base) < 1e9
        )
    is_sum_or_product = getattr(expression, "is_Add", False) or getattr(expression, "is_Mul", False)
    return is_sum_or_product and all(map(_is_small_arithmetic, expression.args))


def _is_real(expression: Any) -> bool:
    return bool(getattr(expression, "is_number", False) and expression.is_real)


def _timeout() -> Any:
    """math-verify limits its time by a signal, which only the main thread can get."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
