"""Keeping passwords and tokens out of logs and MLflow."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

HIDDEN = "<hidden>"

_SECRET_WORDS = re.compile(
    r"(^|_)(password|passwd|pwd|passphrase|secrets?|token|credentials?|auth|authorization"
    r"|(api|access|private|license)_?key)($|_(key|id)$)"
)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY_SECRET = re.compile(r"(?i)([?&;][\w-]*(?:password|pwd|secret|token|key|sig\w*)=)[^&;\s]+")


def is_secret(path: Sequence[str]) -> bool:
    """Whether the setting at `path` is named like a secret, or is a worker's variable."""
    words = (re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower() for name in path)
    return "env_vars" in path[:-1] or any(map(_SECRET_WORDS.search, words))


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without the credentials of any address in it, and without `secrets`."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _QUERY_SECRET.sub(rf"\1{HIDDEN}", _LOGIN.sub("", text))


def redact(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Nested settings with every secret hidden."""
    if isinstance(value, dict):
        return {key: redact(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, path) for item in value]
    if isinstance(value, str):
        return HIDDEN if is_secret(path) else scrub(value)
    return HIDDEN if type(value) is int and is_secret(path) else value


def secrets_in(value: Any, path: tuple[str, ...] = ()) -> list[str]:
    """The secret values among nested settings that are long enough to search a text for."""
    if isinstance(value, dict):
        return [s for key, item in value.items() for s in secrets_in(item, (*path, str(key)))]
    if isinstance(value, list):
        return [secret for item in value for secret in secrets_in(item, path)]
    return [value] if isinstance(value, str) and len(value) >= 6 and is_secret(path) else []
