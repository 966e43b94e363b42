"""What runs first in each process that steps envs."""

import contextlib
import os
import sys
from pathlib import Path

from rollyard.cluster.variables import FOR_LANGUAGE_MODELS, users_part, worker_variables
from rollyard.config.places import START_FOLDER_VARIABLE
from rollyard.config.schema import Experiment
from rollyard.environment.loading import kept_code
from rollyard.environment.loading.watchdog import watch_this_thread
from rollyard.storage import journal
from rollyard.storage.files import Disk
from rollyard.storage.provenance import index_of_copies
from rollyard.storage.run_folder import RunFolder

HOOK = f"{__name__}.enter"

JOURNAL_VARIABLE, TIMEOUT_VARIABLE = "ROLLYARD_JOURNAL", "ROLLYARD_STEP_TIMEOUT"


def variables_for(run: RunFolder, experiment: Experiment) -> dict[str, str]:
    """Those that such a process must start with."""
    resources = experiment.resources
    return (
        worker_variables(resources, is_sweep=run.kind != "train")
        | (FOR_LANGUAGE_MODELS if experiment.model else {})
        | experiment.runtime_env.env_vars
        | {
            JOURNAL_VARIABLE: str(run.journal_file),
            TIMEOUT_VARIABLE: str(resources.step_timeout or 0),
            kept_code.INDEX_VARIABLE: str(index_of_copies(run)),
        }
    )


def enter() -> None:
    with contextlib.suppress(KeyError, OSError):
        os.chdir(os.environ[START_FOLDER_VARIABLE])
    os.environ[START_FOLDER_VARIABLE] = os.getcwd()  # noqa: PTH109
    kept_code.install()
    if "PYTHONPATH" in os.environ:  # an env may start its simulator in another Python
        os.environ["PYTHONPATH"] = users_part(os.environ["PYTHONPATH"].split(os.pathsep))
    watch_this_thread(float(os.environ.get(TIMEOUT_VARIABLE) or 0), _say)


def _say(text: str) -> None:
    with contextlib.suppress(Exception):  # the driver may have gone
        disk = Disk()
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            from rollyard.cluster.driver_disk import driver_disk

            disk = driver_disk()
        disk.call(journal.append, Path(os.environ[JOURNAL_VARIABLE]), journal.notice(text))
