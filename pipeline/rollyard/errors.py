"""The errors that reach users. Each message names the cause and the fix."""

import sys


class RollyardError(Exception):
    """Base of every error that Rollyard raises on purpose."""


class InputError(RollyardError, ValueError):
    """A setting, file, environment or address cannot be used. Exit status 2."""


class RunError(RollyardError, RuntimeError):
    """Training or evaluation started and then failed. Exit status 1."""


class ProcessLostError(RunError):
    """A part of a trial died. Started again, perhaps elsewhere, the trial may well succeed."""


def require_supported_platform(platform: str = sys.platform) -> None:
    """Runs rest on file locks, sessions and signals that Windows does not have."""
    if platform == "win32":
        raise InputError("Rollyard does not run on Windows itself. Install it under WSL 2.")
