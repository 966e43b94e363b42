"""How Rollyard's own numba functions are compiled and cached."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching

Function = TypeVar("Function", bound=Callable[..., Any])


class _TemporaryCacheLocator(caching.UserWideCacheLocator):
    """Numba's last resort, where neither a source's folder nor the user's can be written to.

    Without one, any function with `cache=True` fails at import, also in the user's own env.
    """

    def __init__(self, py_func: Any, py_file: str) -> None:
        super().__init__(py_func, py_file)
        self._subfolder = self.get_suitable_cache_subpath(py_file)

    def get_cache_path(self) -> str:
        return str(_private_folder() / self._subfolder)


caching.CacheImpl._locator_classes.append(_TemporaryCacheLocator)


@functools.cache
def _private_folder() -> Path:
    """A cache is code, so the folder that a user's processes share must be that user's alone."""
    folder = Path(tempfile.gettempdir(), f"rollyard-kernels-{os.getuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if (
            stat.S_ISDIR(status.st_mode)
            and status.st_uid == os.getuid()
            and not status.st_mode & 0o77
        ):
            return folder
    own = tempfile.mkdtemp(prefix="rollyard-kernels-")
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    return Path(own)


@functools.cache
def _source_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"".join(text for text in sources if b"@kernel" in text)).hexdigest()[:8]


def kernel(function: Function) -> Function:
    """As `@kernel`: compile `function` on first use, and keep the machine code on disk.

    It can neither make nor return an array. In return numba counts no references, which takes
    time, and the more so where two threads contend for the counts.
    """
    return _compiled(function)


def kernel_that_allocates(function: Function) -> Function:
    return _compiled(function, counts_references=True)


def kernel_inlined(function: Function) -> Function:
    """For a part of one kernel. LLVM would otherwise optimise it alone, and again in there."""
    return _compiled(function, inline="always")


def _compiled(function: Function, counts_references: bool = False, **options: Any) -> Function:
    # Numba names a cache file after the function and renews it only when that function's own file
    # changes. Kernels call each other across files, so the name carries a digest of them all.
    function.__qualname__ += f"_{_source_digest()}"
    compiled = numba.njit(
        function,
        cache=True,
        nogil=True,  # so that the watchdog's thread runs on during a long call
        error_model="numpy",
        # Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
        fastmath={"contract", "reassoc", "nsz"},
        no_cfunc_wrapper=True,
        _nrt=counts_references,
        **options,
    )
    return cast(Function, compiled)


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
