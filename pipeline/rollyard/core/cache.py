"""Where to keep what is slow to make and can always be made again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Inside the installed package if that can be written to, as numba does for its kernels.

    There may be no usable folder, so any use of it may raise OSError.
    """
    package = Path(__file__).parents[1]
    if os.access(package, os.W_OK):
        return package / "__pycache__"
    # `Path.home` raises for a user who has none, as in a container.
    home = os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(os.environ.get("XDG_CACHE_HOME") or home, "rollyard")
    return folder if folder.is_absolute() else package / "__pycache__"
