"""How a run's main process records that it was stopped or has failed, and the words for that."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Iterator

from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError, RollyardError
from rollyard.storage import journal
from rollyard.storage.files import is_full_disk
from rollyard.storage.run_folder import RunFolder
from rollyard.training.recorder import Recorder


@contextlib.contextmanager
def recording_its_end(recorder: Recorder, launcher_gone: threading.Event) -> Iterator[None]:
    """The block is interrupted when the launcher goes. What it raises becomes the run's end."""

    def interrupt() -> None:
        launcher_gone.wait()
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        recorder.end(journal.KILLED)
    except Exception as error:
        recorder.run.reserve_file.unlink(missing_ok=True)
        if is_full_disk(error):
            text = full_disk_text(recorder.run)
        elif isinstance(error, RollyardError):
            text = str(error)
        else:
            traceback.print_exc()
            text = error_text(error, recorder.experiment)
        recorder.end(journal.FAILED, error=text, bad_input=isinstance(error, InputError))


def error_text(error: BaseException, experiment: Experiment) -> str:
    return scrub(f"{type(error).__name__}: {error}", known_secrets(experiment.model_dump()))


def full_disk_text(run: RunFolder) -> str:
    return (
        f"The disk is full: that of {run.path}, or else the one for temporary files. Free some "
        "space; the run can then be resumed from its last checkpoint."
    )


def restart_text(who: str, restart: int, limit: int) -> str:
    return (
        f"{who} lost a process, and restarts from its last checkpoint (restart {restart} of "
        f"{limit})."
    )


def death_text(restarts: int) -> str:
    return (
        "The trial's process died. The env or a library may have crashed or hung, or its node may "
        f"have run out of memory or gone. It was restarted {restarts} times, which is "
        "resources.restarts."
    )
