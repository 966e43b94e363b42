"""How Rollyard's own numba functions are compiled and cached."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def _source_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"".join(text for text in sources if b"@kernel" in text)).hexdigest()[:8]


def kernel(function: Function) -> Function:
    """As `@kernel`: compile `function` on first use, and keep the machine code on disk.

    Numba names a cache file after the function and renews it only when that function's own file
    changes. Kernels call each other across files, so the name carries a digest of them all.
    """
    function.__qualname__ += f"_{_source_digest()}"
    # Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
    fastmath = {"contract", "reassoc", "nsz"}
    # Without the GIL, so that the watchdog's thread runs on during a long call.
    options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": fastmath}
    return cast(Function, numba.njit(function, **options))


def specialize(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Compile a kernel now, for arguments like `examples` (values or numba types).

    The result skips numba's dispatch, so every later call must match the examples in dtype, rank
    and layout.
    """
    signature = tuple(
        example if isinstance(example, numba.types.Type) else numba.typeof(example)
        for example in examples
    )
    return cast(Any, function).compile(signature)
