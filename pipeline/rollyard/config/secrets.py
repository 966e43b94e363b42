"""Keeping passwords and tokens out of logs and MLflow."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, quote_plus

from rollyard.core.variables import expanded

HIDDEN = "<hidden>"

# Names are matched in snake_case.
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secrets?|credentials?|(api|access|private|licen[cs]e)_?key"
    r"|(api|access|auth)_?token|(^|_)(pwd|authorization))($|_(key|id)$)"
)
# These words also have everyday meanings: a token of a vocabulary, or passing in a card game.
_DOUBTFUL_NAME = re.compile(r"(token|(^|_)(pass|auth|cookie))($|_key$)")
_EVERYDAY_NAME = re.compile(
    r"(^|_)((eos|bos|pad|unk|sep|cls|mask|start|stop|end|special|per|player)_token"
    r"|(allow|can|may|no|enable|per|on|low|high|forward|backward|single|multi)_pass)$"
)
_EVERYDAY_VALUE = re.compile(r"-?\d{1,3}|<.*>|\[.*\]|(?i:yes|no|on|off|true|false|none)")
# A token of a vocabulary, under any name but these, has an id of up to six digits.
_TOKEN_ID = re.compile(r"(?!.*(session|refresh|user|bot|licen[cs]e|login|pin)_).+_token=\d{1,6}")
# A `reward_key` names something; an `openai_key` is long and has digits in it.
_KEY_NAME, _KEY_VALUE = re.compile(r"(^|_)key$"), re.compile(r"(?=.*\d)\S{16,}")

# After a colon, digits and a slash are a port and a path. A bucket has no port.
_LOGIN = re.compile(
    r"(?<=://)(?:[^/\s]*|[^/\s:]*:(?!\d+/)[^\s@]*)@|(?<=(?:s3|gs)://)[^/\s:]*:[^\s@]*@"
)
# Text that holds a secret among other things. The first group stays, and the second is hidden.
_EMBEDDED = (
    re.compile(
        r"""(?i)((?:password|\bpwd|secret|(?<!eos_)(?<!bos_)(?<!pad_)token"""
        r"""|[?&][\w-]*(?:key|sig|signature))=)(?!["']?<hidden>)([^&;\s]+)"""
    ),
    re.compile(r"(?i)((?<!\S)--[\w-]*(?:password|secret|token|api-key)[ \t]+)([^\s-]\S*)"),
    re.compile(
        r"(?i)(\b(?:authorization|cookie|x-[\w-]*(?:key|token)|api-key|private-token):[ \t]*"
        r"""(?:(?:bearer|basic|token)[ \t]+)?)([^\s'"][^'"\r\n]*)"""
    ),
    re.compile(r"(\bBearer[ \t]+)([\w.~+/=-]{6,})"),
    # The tokens of Hugging Face, OpenAI, Anthropic and GitHub, wherever they were read from.
    re.compile(r"()\b((?:hf|gh[opsu])_[A-Za-z0-9]{30,}|sk-(?=[a-z-]*[A-Z0-9])[\w-]{30,})"),
)
# A name and then a quoted value, as in Python source or in a printed dict.
_QUOTED = re.compile(
    r"""\b(\w[\w-]{0,80})(["'\]]*[ \t]*(?::[ \t]*\w+[ \t]*)?(?:[=:]|(?<=["']),)[\s(]*[rbu]?)"""
    r"""(["'])((?:\\.|(?!\3)[^\\\n]){1,4000}+)\3"""
)


def is_secret(path: Sequence[str], value: Any) -> bool:
    """Whether the setting at `path` is named like a secret, or is a worker's variable."""
    return "env_vars" in path[:-1] or _is_named_like_a_secret(path, str(value))


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without `secrets`, and without anything else that is written as a credential is."""
    return _hide_embedded(_LOGIN.sub("", hide(text, secrets)))


def scrub_within(value: Any, secrets: Iterable[str]) -> Any:
    """Nested dicts and lists, with each text scrubbed."""
    if isinstance(value, dict):
        return {key: scrub_within(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub_within(item, secrets) for item in value]
    return scrub(value, secrets) if isinstance(value, str) else value


def hide(text: str, secrets: Iterable[str]) -> str:
    forms = {form for secret in secrets for form in _written_forms(secret)}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= 6:
            text = text.replace(form, HIDDEN)
        else:  # so short a text also turns up inside ordinary words
            text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", HIDDEN, text)
    return text


def redact(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Nested settings with every secret hidden."""
    if isinstance(value, dict):
        return {key: redact(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, inner) for item, inner in _with_paths(value, path)]
    if type(value) in (str, int) and is_secret(path, value):
        return HIDDEN
    if isinstance(value, str):
        # Marked, so that an address without its login is not taken for the real one.
        return _hide_embedded(_LOGIN.sub(f"{HIDDEN}@", value))
    return value


def redact_dotted(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: redact(value, tuple(key.split("."))) for key, value in settings.items()}


def known_secrets(settings: dict[str, Any]) -> list[str]:
    """The secrets of an experiment's settings, and of the variables that its code can read."""
    own = expanded(settings.get("runtime_env", {}).get("env_vars", {}))
    # A variable such as PWD or GOOGLE_APPLICATION_CREDENTIALS only says where something is.
    variables = {name: text for name, text in os.environ.items() if not os.path.exists(text)}  # noqa: PTH110
    return [*secrets_in(settings), *secrets_in({"env_vars": own}), *secrets_in(variables)]


def secrets_in(value: Any, path: tuple[str, ...] = ()) -> list[str]:
    """The secrets among nested settings that are long enough to search a text for."""
    if isinstance(value, dict):
        return [s for key, item in value.items() for s in secrets_in(item, (*path, str(key)))]
    if isinstance(value, list):
        return [s for item, inner in _with_paths(value, path) for s in secrets_in(item, inner)]
    if type(value) not in (str, int):
        return []
    text = str(value)
    secrets = [match[2].strip("'\"") for pattern in _EMBEDDED for match in pattern.finditer(text)]
    secrets += [m[4] for m in _QUOTED.finditer(text) if _is_named_like_a_secret([m[1]], m[4])]
    secrets += [match[0].removesuffix("@").partition(":")[2] for match in _LOGIN.finditer(text)]
    # Most variables are harmless, and hiding each "true" or "cuda" would garble a message.
    if _is_named_like_a_secret(path, text) or (is_secret(path, text) and len(text) >= 6):
        secrets.append(text)
    return [secret for secret in dict.fromkeys(secrets) if len(secret) >= 4]


def _is_named_like_a_secret(path: Sequence[str], value: str) -> bool:
    for name in (re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower() for name in path):
        if _SECRET_NAME.search(name) or (_KEY_NAME.search(name) and _KEY_VALUE.fullmatch(value)):
            return True
        is_everyday = (
            _EVERYDAY_NAME.search(name)
            or _EVERYDAY_VALUE.fullmatch(value)
            or _TOKEN_ID.fullmatch(f"{name}={value}")
        )
        if _DOUBTFUL_NAME.search(name) and not is_everyday:
            return True
    return False


def _with_paths(items: list[Any], path: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """An item is also named by a `--flag` before it, or by the first of a pair of a header."""
    is_header = "headers" in path and len(items) == 2
    for before, item in zip([None, *items], items, strict=False):
        is_named = isinstance(before, str) and (is_header or re.fullmatch(r"--[\w-]+", before))
        yield item, (*path, str(before)) if is_named else path


def _written_forms(secret: str) -> Iterator[str]:
    """An error may quote it with escapes, as Python, JSON or an address would write it."""
    for escaped in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]):
        yield escaped
        yield repr(escaped)[1:-1]
        yield repr(f'"{escaped}')[2:-1]  # inside a text that has both kinds of quote
    yield repr(secret.encode(errors="replace"))[2:-1]
    yield quote(secret, safe="", errors="replace")
    yield quote_plus(secret, errors="replace")


def _hide_embedded(text: str) -> str:
    text = _QUOTED.sub(_hide_if_secret, text)
    for pattern in _EMBEDDED:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def _hide_if_secret(match: re.Match[str]) -> str:
    name, between, quote_mark, value = match.groups()
    if _is_named_like_a_secret([name], value):
        return f"{name}{between}{quote_mark}{HIDDEN}{quote_mark}"
    # The value may itself hold a name and a value, as a printed dict inside a message does.
    return f"{name}{between}{quote_mark}{_QUOTED.sub(_hide_if_secret, value)}{quote_mark}"
