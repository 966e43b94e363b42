"""Compiling a function of the user's once, and keeping it on disk until anything in it changes.

Numba freezes the helpers and constants that a function uses into its machine code, but renews its
cache only when the function's own file changes. Here the cache's name has a digest of them all.
"""

import contextlib
import enum
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

import rollyard.kernels  # noqa: F401  (it gives numba a cache for files in read-only folders)

# Numba has its own versions of their functions, and its cache already depends on numba's version.
_LIBRARIES = ("builtins", "cmath", "math", "numba", "numpy", "operator", "_operator", "random")
_PLAIN = (int, float, complex, str, bytes, np.generic, type(None), type(Ellipsis))
# Numba refers to a larger array by its address, and cannot cache that.
_LARGEST_ARRAY = 10**6


class _UnknownValueError(Exception):
    """The function uses something whose changes would go unnoticed."""


def jitted(function: FunctionType) -> Any:
    """With bounds checks, and cached on disk wherever that is safe."""
    module = sys.modules.get(function.__module__)  # loading from the cache imports it
    # Numba raises a RuntimeError for a function that has no file.
    with contextlib.suppress(_UnknownValueError, RuntimeError):
        if module is not None and vars(module) is getattr(function, "__globals__", None):
            text = "\n".join(
                [np.__version__, function.__module__, *_function_texts(function, set())]
            )
            renamed = FunctionType(
                function.__code__,
                function.__globals__,
                argdefs=function.__defaults__,
                closure=function.__closure__,
            )
            renamed.__qualname__ += f"_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
            return numba.njit(renamed, boundscheck=True, cache=True)
    return numba.njit(function, boundscheck=True)


def _function_texts(function: Any, seen: set[Any]) -> Iterator[str]:
    """Lines that change whenever the function's machine code could."""
    if function in seen:
        yield function.__qualname__
        return
    seen.add(function)
    names: list[str] = []
    yield from _code_texts(function.__code__, names)
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    for value in (*used, function.__defaults__):
        yield from _value_texts(value, names, seen)


def _code_texts(code: CodeType, names: list[str]) -> Iterator[str]:
    """Also adds the names of the globals and attributes that `code` reads to `names`."""
    names += code.co_names
    yield repr((code.co_code, code.co_names, code.co_varnames, code.co_freevars))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_texts(constant, names)
        else:
            yield repr(constant)


def _value_texts(value: Any, names: list[str], seen: set[Any]) -> Iterator[str]:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    if is_jitted(value):
        # Code that it has already, or may load, can hold other values than its globals do now.
        if value.signatures or value.stats.cache_path is not None:
            raise _UnknownValueError
        yield repr((value.targetoptions, value.locals))
        yield from _function_texts(value.py_func, seen)
    elif isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY and value.flags.forc:
        yield repr((value.dtype, value.shape, value.strides, value.tobytes().hex()))
    elif isinstance(value, tuple):
        yield repr((len(value), getattr(value, "_fields", None)))
        for item in value:
            yield from _value_texts(item, names, seen)
    elif isinstance(value, _PLAIN) and not isinstance(value, enum.Enum):
        yield repr(value)
    elif str(home).partition(".")[0] in _LIBRARIES and hasattr(value, "__name__"):
        yield f"{home} {value.__name__}"
    elif isinstance(value, ModuleType) and "__getattr__" not in vars(value):
        if (value, *names) not in seen:
            seen.add((value, *names))
            for name in filter(vars(value).__contains__, names):
                yield from _value_texts(vars(value)[name], names, seen)
    else:
        raise _UnknownValueError
