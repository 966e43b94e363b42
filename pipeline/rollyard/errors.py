"""The errors that reach users. Each message names the cause and the mend."""


class RollyardError(Exception):
    """Base of every error that Rollyard raises on purpose."""


class InputError(RollyardError, ValueError):
    """A setting, file, environment or address cannot be used. Exit status 2."""


class RunError(RollyardError, RuntimeError):
    """Training or evaluation started and then failed. Exit status 1."""


class ProcessLostError(RunError):
    """A part of a trial died. Started again, perhaps elsewhere, the trial may well succeed."""
