"""The user's Python source as MLflow may show it: without the secrets that are written into it."""

import ast
import io
import re
import tokenize
from collections.abc import Iterable, Iterator

from rollyard.config.secrets import HIDDEN, hide, is_secret, scrub

# Letters and digits at length, with no space, as generated keys are.
_LOOKS_GENERATED = re.compile(r"(?=(?:\D*+\d){3})(?=.*[A-Za-z])[\w+=-]{20,200}")
_LOGS_IN = re.compile(r"(?i)login|auth|credential")
_TEXT_TOKENS = ("STRING", "COMMENT", "FSTRING_MIDDLE")


def without_secrets(source: str, secrets: Iterable[str]) -> str:
    try:
        tree = ast.parse(source)
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return "# Not shown: this is not valid Python, so its secrets cannot be found."
    secret_texts = {ast.get_source_segment(source, node) or "" for node in _secret_literals(tree)}
    for text in sorted(filter(None, secret_texts), key=len, reverse=True):
        source = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", f'"{HIDDEN}"', source)
    for token in tokens:
        is_text = tokenize.tok_name[token.type] in _TEXT_TOKENS
        if is_text and (shown := scrub(token.string)) != token.string:
            source = source.replace(token.string, shown)
    return hide(source, secrets)


def _secret_literals(tree: ast.AST) -> Iterator[ast.Constant]:
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and _LOOKS_GENERATED.fullmatch(node.value)
        ):
            yield node
        for name, value in _named_values(node):
            literals = (each for each in ast.walk(value) if isinstance(each, ast.Constant))
            for literal in literals:
                if type(literal.value) in (str, bytes, int) and is_secret([name], literal.value):
                    yield literal


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Each expression that this node gives a name to, with that name."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from ((_name_of(each), node.value) for each in ast.walk(target))
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
        yield _name_of(node.target), node.value
    elif isinstance(node, ast.keyword):
        yield node.arg or "", node.value
    elif isinstance(node, ast.Dict):
        yield from zip(map(_name_of, node.keys), node.values, strict=True)
    elif isinstance(node, ast.arguments):
        positional = zip(
            reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False
        )
        for argument, default in (
            *positional,
            *zip(node.kwonlyargs, node.kw_defaults, strict=True),
        ):
            if default is not None:
                yield argument.arg, default
    elif isinstance(node, ast.Call) and node.args:
        if _LOGS_IN.search(_name_of(node.func)):
            yield from (("password", argument) for argument in node.args)
        if isinstance(node.args[0], ast.Constant):  # as in os.getenv("API_KEY", "its default")
            later = [
                *node.args[1:],
                *(each.value for each in node.keywords if each.arg == "default"),
            ]
            yield from ((_name_of(node.args[0]), each) for each in later)


def _name_of(node: ast.AST | None) -> str:
    if isinstance(node, ast.Constant):
        return str(node.value)
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))
