"""What Ray runs first in each of a run's worker processes."""

import contextlib
import os

from rollyard.cluster.import_path import users_part
from rollyard.cluster.joined import START_FOLDER_VARIABLE
from rollyard.sweep import watchdog

HOOK = f"{__name__}.enter"


def enter() -> None:
    with contextlib.suppress(KeyError, OSError):
        os.chdir(os.environ[START_FOLDER_VARIABLE])
    if "PYTHONPATH" in os.environ:  # an env may start its simulator in another Python
        os.environ["PYTHONPATH"] = users_part(os.environ["PYTHONPATH"].split(os.pathsep))
    watchdog.start()
