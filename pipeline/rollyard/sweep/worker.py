"""What Ray runs first in each of a run's worker processes."""

import contextlib
import os

from rollyard.cluster.import_path import users_part
from rollyard.environment import kept_code
from rollyard.experiment.places import START_FOLDER_VARIABLE
from rollyard.sweep import watchdog

HOOK = f"{__name__}.enter"


def enter() -> None:
    with contextlib.suppress(KeyError, OSError):
        os.chdir(os.environ[START_FOLDER_VARIABLE])
    os.environ[START_FOLDER_VARIABLE] = os.getcwd()  # noqa: PTH109
    kept_code.install()
    if "PYTHONPATH" in os.environ:  # an env may start its simulator in another Python
        os.environ["PYTHONPATH"] = users_part(os.environ["PYTHONPATH"].split(os.pathsep))
    watchdog.start()
