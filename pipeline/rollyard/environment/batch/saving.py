"""Saving Python envs with a checkpoint, so that a resume goes on with all that they have counted.

Only the attributes that have changed since an env was made are saved. The data that it loaded and
the connections that it opened come from its constructor again.
"""

import contextlib
import io
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollyard.core.errors import RollyardError
from rollyard.core.pickles import require_nested
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.loading.normalizing_wrappers import layers_of
from rollyard.environment.report import EnvReport
from rollyard.seeds import Episodes, global_generators_seeded

_LARGEST_STATE = 2**28  # bytes
_TRIED_STEPS = 20
STARTS_ANEW = (
    "The env's copies start anew, and so does anything that they count across episodes. They could "
    "not be restored from the checkpoint, since {}."
)

Place = tuple[int, str]  # of an attribute: which layer of the env, from the outermost, and its name


class _NotSavedError(Exception):
    """Why the envs are not saved, in words that follow "since"."""


class _Pickler(cloudpickle.Pickler):
    """The objects in `kept`, by their ids, are written as the names that they have there."""

    def __init__(self, file: io.BytesIO, kept: dict[int, Any], **options: Any) -> None:
        super().__init__(file, **options)
        self._kept = kept

    def persistent_id(self, value: Any) -> Any:
        return self._kept.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, layers: list[Any]) -> None:
        super().__init__(io.BytesIO(require_nested(content)))
        self._layers = layers

    def persistent_load(self, place: Any) -> Any:
        layer, *name = place
        return vars(self._layers[layer])[name[0]] if name else self._layers[layer]


class _SavedEnv:
    """Make it before the env's first reset."""

    def __init__(self, env: Any, digests: dict[int, int | None]) -> None:
        """`digests` has those of objects that the copies share, by their ids."""
        self._layers = layers_of(env)
        self._layer_places = {id(layer): (index,) for index, layer in enumerate(self._layers)}
        self._first = {
            place: (value, self._digest(value, digests)) for place, value in self._attributes()
        }

    def save(self, digests: dict[int, int | None]) -> bytes:
        changed, kept = {}, dict[int, Any]()
        for place, value in self._attributes():
            first, digest = self._first.get(place, (self, None))
            if value is not first or self._digest(value, digests) != digest:
                changed[place] = value
            elif not isinstance(value, int | float | str | tuple | None):
                kept[id(value)] = place
        try:
            _Pickler(file := io.BytesIO(), kept | self._layer_places).dump(changed)
        except Exception as error:
            raise _NotSavedError(f"the env cannot be pickled ({error!s:.200})") from None
        return file.getvalue()

    def read(self, content: bytes) -> dict[Place, Any]:
        return _read(content, self._layers)

    def restore(self, changed: dict[Place, Any]) -> None:
        for (layer, name), value in changed.items():
            vars(self._layers[layer])[name] = value

    def _attributes(self) -> Iterable[tuple[Place, Any]]:
        each = enumerate(map(vars, self._layers))
        return [((index, name), value) for index, held in each for name, value in held.items()]

    def _digest(self, value: Any, digests: dict[int, int | None]) -> int | None:
        """None for what cannot be pickled, such as a connection."""
        if id(value) not in digests:
            digests[id(value)], file, arrays = None, io.BytesIO(), list[pickle.PickleBuffer]()
            with contextlib.suppress(Exception):
                _Pickler(file, self._layer_places, buffer_callback=arrays.append).dump(value)
                digest = zlib.crc32(file.getbuffer())
                for array in arrays:
                    digest = zlib.crc32(array.raw(), digest)
                digests[id(value)] = digest
        return digests[id(value)]


class SavedAttributes:
    """Those of all copies. `settings` stands for everything that the copies were made with."""

    def __init__(self, envs: Sequence[Any], settings: str) -> None:
        digests: dict[int, int | None] = {}
        self._envs, self._settings = [_SavedEnv(env, digests) for env in envs], settings

    def get_state(self) -> dict[str, Any]:
        try:
            return {"settings": self._settings} | self._saved()
        except _NotSavedError as reason:
            return {"settings": self._settings, "reason": str(reason)}

    def set_state(self, state: dict[str, Any], report: EnvReport) -> bool:
        if state.get("settings") != self._settings:  # as in the next stage of a curriculum
            return False
        try:
            if "reason" in state:
                raise _NotSavedError(state["reason"])
            self._require_faithful_copy()
            self._restore(state)
        except _NotSavedError as reason:
            report.note("env state", STARTS_ANEW.format(reason))
            return False
        return True

    def _saved(self) -> dict[str, Any]:
        digests, envs = dict[int, int | None](), list[bytes]()
        for env in self._envs:
            envs.append(env.save(digests))
            if len(envs[-1]) * len(self._envs) > _LARGEST_STATE:
                raise _NotSavedError(f"they would take more than {_LARGEST_STATE >> 20} MiB of it")
        return {"envs": envs, "generators": (random.getstate(), np.random.get_state())}  # noqa: NPY002

    def _restore(self, state: dict[str, Any]) -> None:
        if len(state["envs"]) != len(self._envs):
            raise _NotSavedError("their number has changed")
        changes = [env.read(each) for env, each in zip(self._envs, state["envs"], strict=True)]
        for env, changed in zip(self._envs, changes, strict=True):
            env.restore(changed)
        random.setstate(state["generators"][0])
        np.random.set_state(state["generators"][1])  # noqa: NPY002

    def _require_faithful_copy(self) -> None:
        """Copies that are reset after they are restored need no such proof."""


class BatchSaver(SavedAttributes):
    """Also saves the episodes in flight. `new_batch` gives a batch of one new copy."""

    def __init__(self, envs: EnvBatch, new_batch: Callable[[], EnvBatch], settings: str) -> None:
        super().__init__(envs.made_envs, settings)
        self._batch, self._new_batch = envs, new_batch

    def _saved(self) -> dict[str, Any]:
        try:
            batch = cloudpickle.dumps(self._batch.latest_step())
        except Exception as error:
            raise _NotSavedError(f"a step's info cannot be pickled ({error!s:.200})") from None
        return super()._saved() | {"batch": batch}

    def _restore(self, state: dict[str, Any]) -> None:
        latest_step = _read(state["batch"], [])
        super()._restore(state)
        self._batch.set_latest_step(latest_step)

    def _require_faithful_copy(self) -> None:
        """Native code may hold state that no attribute shows. So two new copies try it out."""
        try:
            with global_generators_seeded(0, Episodes.REPORT):
                with contextlib.closing(self._new_batch()) as original:
                    saver = BatchSaver(original, self._new_batch, self._settings)
                    original.reset([0])
                    _steps_of(original)
                    state, expected = saver._saved(), _steps_of(original)
                with contextlib.closing(self._new_batch()) as copy:
                    BatchSaver(copy, self._new_batch, self._settings)._restore(state)
                    is_faithful = _steps_of(copy) == expected
        except RollyardError:
            is_faithful = False
        if not is_faithful:
            raise _NotSavedError("a restored copy does not go on as the original does")


def _read(content: bytes, layers: list[Any]) -> dict[Any, Any]:
    try:
        return dict(_Unpickler(content, layers).load())
    except Exception as error:
        raise _NotSavedError(f"they do not fit the env's code ({error!r:.200})") from None


def _steps_of(envs: EnvBatch) -> Sequence[bytes]:
    rng, seen = np.random.default_rng(0), list[bytes]()
    for _ in range(_TRIED_STEPS):
        envs.step_at_random(rng)
        seen += [*envs.step_as_bytes(), envs.terminated.tobytes()]
    return seen
