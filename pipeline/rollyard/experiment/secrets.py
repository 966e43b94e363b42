"""Keeping passwords and tokens out of logs and MLflow."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secrets?|token|credentials?|(api|access|private|license)_?key"
    r"|(^|_)(pwd|pass|auth|authorization))($|_(key|id)$)"
)
# A `reward_key` names something; an `openai_key` is long and has digits in it.
_KEY_NAME, _KEY_VALUE = re.compile(r"(^|_)key$"), re.compile(r"(?=.*\d)\S{16,}")
# After a colon, digits and a slash are a port and a path. A bucket has no port.
_LOGIN = re.compile(
    r"(?<=://)(?:[^/\s]*|[^/\s:]*:(?!\d+/)[^\s@]*)@|(?<=(?:s3|gs)://)[^/\s:]*:[^\s@]*@"
)
_ASSIGNED = re.compile(
    r"(?i)((?:password|\bpwd|secret|token|[?&][\w-]*(?:key|sig|signature))=)[^&;\s]+"
)


def is_secret(path: Sequence[str], value: Any) -> bool:
    """Whether the setting at `path` is named like a secret, or is a worker's variable."""
    names = [re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower() for name in path]
    is_key = any(map(_KEY_NAME.search, names)) and bool(_KEY_VALUE.fullmatch(str(value)))
    return is_key or "env_vars" in path[:-1] or any(map(_SECRET_NAME.search, names))


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without the credentials of any address in it, and without `secrets`."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _ASSIGNED.sub(rf"\1{HIDDEN}", _LOGIN.sub("", text))


def redact(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Nested settings with every secret hidden."""
    if isinstance(value, dict):
        return {key: redact(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, path) for item in value]
    if isinstance(value, str):
        # Marked, so that an address without its login is not taken for the real one.
        marked = _ASSIGNED.sub(rf"\1{HIDDEN}", _LOGIN.sub(f"{HIDDEN}@", value))
        return HIDDEN if is_secret(path, value) else marked
    return HIDDEN if type(value) is int and is_secret(path, value) else value


def redact_dotted(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: redact(value, tuple(key.split("."))) for key, value in settings.items()}


def secrets_in(value: Any, path: tuple[str, ...] = ()) -> list[str]:
    """The secret values among nested settings that are long enough to search a text for."""
    if isinstance(value, dict):
        return [s for key, item in value.items() for s in secrets_in(item, (*path, str(key)))]
    if isinstance(value, list):
        return [secret for item in value for secret in secrets_in(item, path)]
    return [value] if isinstance(value, str) and len(value) >= 6 and is_secret(path, value) else []
