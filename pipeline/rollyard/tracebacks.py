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
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
