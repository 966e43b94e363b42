"""Showing users the part of a traceback that is theirs."""

import traceback

_LIBRARIES = ("rollyard", "gymnasium", "torch", "importlib")


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` from the first frame that is the user's own code."""
    frames = error.__traceback__
    while frames is not None:
        module = str(frames.tb_frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _LIBRARIES:
            break
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, SystemExit):
        text += "\nIt called sys.exit, which would end the whole process. Raise an error instead."
    return text


def is_users_failure(error: BaseException) -> bool:
    """Any exception, or a `sys.exit` that is not Rollyard's or Ray's own answer to a signal."""
    if not isinstance(error, SystemExit):
        return isinstance(error, Exception)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("rollyard", "ray")
