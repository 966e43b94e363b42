"""Telling a pickle of plain data from one that could run code, without loading either."""

import io
import pickle
import pickletools
import re
from typing import Any

# What a checkpoint's arrays, counters and random generators are made of.
_PLAIN = re.compile(
    r"builtins:(bool|int|float|complex|str|list|tuple|dict|set|frozenset|range|slice)"
    r"|collections:(OrderedDict|defaultdict|deque|Counter)|datetime:(date|datetime|time|timedelta)"
    r"|random:Random|numpy:(dtype|ndarray)"
    r"|numpy\._?core\.(multiarray:(_reconstruct|scalar)|numeric:_frombuffer)"
    r"|numpy\.random\.(_pickle:__(bit_generator|generator|randomstate)_ctor|_pcg64:PCG64"
    r"|_mt19937:MT19937|bit_generator:(__pyx_unpickle_)?SeedSequence)"
    r"|gymnasium\.spaces\.\w+:(Box|Discrete|MultiDiscrete|MultiBinary|Dict|Tuple)"
    r"|rollyard\.environment\.spaces\.inputs:Inputs|rollyard\.nn\.network:Snapshot"
)
_NESTED = re.compile(rb"\x80[\x04\x05](\x95.{8,}|.{1,2})\.", re.DOTALL)


def is_plain_data(content: bytes) -> bool:
    """That includes any pickle that it holds as bytes, which `require_nested` lets through."""
    try:
        _Scanner(io.BytesIO(content)).load()
        values: list[Any] = [value for _, value, _ in pickletools.genops(content)]
    except Exception:
        return False
    return all(map(is_plain_data, filter(_is_nested_pickle, values)))


def require_nested(content: Any) -> bytes:
    """Call this before loading a pickle that was inside another."""
    if not _is_nested_pickle(content):
        raise pickle.UnpicklingError("this is not a pickle that Rollyard wrote")
    return bytes(content)


def _is_nested_pickle(value: Any) -> bool:
    """A pickle starts with the protocol and a frame, unless it is too short to have a frame."""
    return type(value) is bytes and _NESTED.fullmatch(value) is not None


class _Inert:
    """A stand-in for every class and function, which takes whatever a pickle does with one."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __init__


class _Scanner(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if not _PLAIN.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"{module}:{name} could run code")
        return _Inert

    def persistent_load(self, place: Any) -> None:
        return None
