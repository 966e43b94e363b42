"""Where to keep what is slow to make and can always be made again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Inside the installed package if that can be written to, as numba does for its kernels."""
    package = Path(__file__).parents[1]
    if os.access(package, os.W_OK):
        return package / "__pycache__"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollyard")
