"""The part of an import path that is the user's, which is all that another Python may be given."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path


def users_part(entries: Iterable[str]) -> str:
    """As a PYTHONPATH. Each interpreter finds its own library and packages by itself."""
    library = Path(sysconfig.get_path("stdlib"))
    zipped = library.with_name(f"python{sys.version_info.major}{sys.version_info.minor}.zip")
    own = [library, zipped, *map(Path, [*site.getsitepackages(), site.getusersitepackages()])]
    return os.pathsep.join(
        entry for entry in entries if not any(map(Path(entry).is_relative_to, own))
    )
