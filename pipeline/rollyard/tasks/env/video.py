"""Writing what an env renders to a video file."""

import contextlib
import errno
import importlib.util
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rollyard.core.errors import InputError, user_traceback
from rollyard.environment.loading.references import find_factory
from rollyard.environment.recipe import EnvRecipe, missing_dependency

MAX_FRAMES = 2000
_CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9", ".gif": None}


@contextlib.contextmanager
def making_a_rendering_env(file: Path) -> Iterator[None]:
    """Make the env with `render_mode="rgb_array"` inside this."""
    if file.suffix.lower() not in _CODECS:
        raise InputError(f"video: {file} must end in one of {', '.join(_CODECS)}.")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # pygame would open the sound card
    try:
        yield
    except InputError as error:
        raise InputError(f"video: the env must take render_mode='rgb_array'. {error}") from None


@contextlib.contextmanager
def frames_into(file: Path, env: Any) -> Iterator[Callable[[], None]]:
    """Yields a function that appends what the env shows now."""
    writers: list[Any] = []

    def record_frame() -> None:
        frame = _render(env)
        if not writers:  # only now is there something to put in the file
            fps = getattr(env, "metadata", {}).get("render_fps") or 30
            writers.append(stack.enter_context(_open_writer(file, fps)))
        writers[0].append_data(frame)

    with contextlib.ExitStack() as stack:
        yield record_frame


def can_record(source: EnvRecipe, env: Any) -> bool:
    """Whether `record_video` can be expected to work, as far as that shows without rendering."""
    has_packages = all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg")))
    if not has_packages or "rgb_array" not in getattr(env, "metadata", {}).get("render_modes", ()):
        return False
    kind = type(getattr(env, "unwrapped", env))
    if kind.__module__.startswith(("pettingzoo.", "mpe2.")):
        return True
    if kind.__module__.startswith("gymnasium.") and "mujoco" not in kind.__module__:
        return importlib.util.find_spec("pygame") is not None
    made_by = find_factory(source.env) if isinstance(source.env, str) else source.env
    takes = inspect.signature(made_by if callable(made_by) else kind).parameters.values()
    return any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in takes)


def _render(env: Any) -> np.ndarray:
    try:
        frame: Any = env.render() if hasattr(env, "render") else None
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_dependency(error, "video") from None
    except NotImplementedError:
        frame = None
    except Exception as error:
        raise InputError(f"video: the env failed to render:\n{user_traceback(error)}") from error
    if isinstance(frame, tuple | list) and frame:  # a vector env gives one for each copy
        frame = frame[0]
    if not isinstance(frame, np.ndarray):
        raise InputError("video: the env's `render` must return an RGB array to be recorded.")
    return frame


def _open_writer(file: Path, fps: float) -> Any:
    codec = _CODECS[file.suffix.lower()]
    options: dict[str, Any] = {"duration": 1000 / fps, "loop": 0}
    if codec is not None:
        options = {"fps": fps, "codec": codec, "macro_block_size": 2}
    try:
        import imageio.v2

        file.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(file.parent, os.W_OK):
            raise PermissionError(errno.EACCES, "Permission denied")
        return imageio.v2.get_writer(file, **options)
    except (ImportError, ValueError):
        raise InputError("video: this needs: pip install imageio imageio-ffmpeg") from None
    except OSError as error:
        raise InputError(f"video: cannot write {file}: {error.strerror}.") from None
