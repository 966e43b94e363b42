"""Whether a Stable-Baselines3 model has an env's spaces, and how it lays out an observation."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rollyard.core.errors import InputError
from rollyard.environment.spaces.actions import AS_GOOD_AS_INFINITE
from rollyard.environment.spaces.fields import Field
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import Leaf, bounds_of
from rollyard.policy.sb3_files import SavedModel

_NAME_THE_ENV = "Name the env that it was trained on, in an experiment file if it had wrappers."


class ModelField(NamedTuple):
    """A field of the observation, as the model reads it."""

    key: Any  # in a Dict, or None
    space: Leaf  # the model's
    columns: np.ndarray  # the policy's feature for each of the model's inputs
    needs_statistics: bool = False  # its space shows that VecNormalize has changed it

    @property
    def is_box(self) -> bool:
        return isinstance(self.space, spaces.Box)

    def of(self, whole: Any) -> Any:
        return whole if self.key is None else whole[self.key]


def is_image(space: Space[Any]) -> bool:
    """Stable-Baselines3 puts the channels of such a Box first, and divides it by 255."""
    return (
        isinstance(space, spaces.Box)
        and (len(space.shape), space.dtype) == (3, np.uint8)
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def model_fields(model: SavedModel, encoder: ObservationEncoder) -> list[ModelField]:
    """In the order of the model's inputs."""
    saved = _rebuilt(model, model.require("observation_space"))
    parts: dict[Any, Space[Any]] = dict(saved) if isinstance(saved, spaces.Dict) else {None: saved}
    own = {field.path: field for field in encoder.fields}
    paths = [() if key is None else (key,) for key in parts]
    if set(paths) == own.keys():
        fields = [
            _matched(model, key, part, own[path])
            for path, (key, part) in zip(paths, parts.items(), strict=True)
        ]
        if all(fields):
            return list(filter(None, fields))
    raise InputError(
        f"{model.file} observes {saved!s:.200}, and this env gives {encoder.space!s:.200}. "
        f"{_NAME_THE_ENV} VecFrameStack cannot be imported."
    )


def require_same_actions(model: SavedModel, space: Space[Any]) -> None:
    saved = _rebuilt(model, model.require("action_space"))
    if not _is_same(saved, space):
        raise InputError(
            f"{model.file} was trained on other actions than this env's {space!s:.200}. "
            f"{_NAME_THE_ENV}"
        )
    _require_start_at_zero(model, space)
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind != "f":
        raise InputError(
            f"{model.file} gives fractions for the whole numbers of {space!s:.200}, and how the "
            "env reads those is not known. Declare a Box of floats, and round in the env."
        )


def _matched(model: SavedModel, key: Any, saved: Any, field: Field) -> ModelField | None:
    space, columns = field.space, np.arange(field.columns.start, field.columns.stop)
    if not (isinstance(space, spaces.Box) and isinstance(saved, spaces.Box)):
        if not _is_same(saved, space):
            return None
        _require_start_at_zero(model, space)
        return ModelField(key, saved, columns)
    if is_image(space) and saved.shape != space.shape:
        grid = columns.reshape(space.shape).transpose(2, 0, 1)
        space, columns = spaces.Box(0, 255, grid.shape, np.uint8), grid.ravel()
    if saved.shape != space.shape:
        return None
    if is_image(space) and (saved.low == -saved.high).all():  # as VecNormalize declares an image
        return ModelField(key, saved, columns, needs_statistics=True)
    # Gymnasium's own envs have changed from the largest float to infinity.
    ends = np.clip([bounds_of(saved), bounds_of(space)], -AS_GOOD_AS_INFINITE, AS_GOOD_AS_INFINITE)
    if not np.allclose(*ends):
        raise InputError(
            f"{model.file} was trained on {field.name} in {saved!s:.200}, and this env has "
            f"{space!s:.200}, so a wrapper may have rescaled it. {_NAME_THE_ENV} If only the "
            "declared bounds have changed, set `model.observation_space` and save it again."
        )
    return ModelField(key, saved, columns)


def _is_same(saved: Space[Any], space: Space[Any]) -> bool:
    if not (isinstance(saved, Leaf) and isinstance(space, type(saved))):
        return False
    return saved.shape == space.shape and np.array_equal(bounds_of(saved), bounds_of(space))


def _require_start_at_zero(model: SavedModel, space: Space[Any]) -> None:
    if np.any(getattr(space, "start", 0)):
        raise InputError(
            f"{model.file} counts from 0, and {space!s:.200} does not. Give the env a wrapper "
            "whose space starts at 0, as Stable-Baselines3 needs."
        )


def _rebuilt(model: SavedModel, pickled: Any) -> Space[Any]:
    """A space of Gymnasium's or of Gym's, from its attributes."""
    try:
        saved = vars(pickled)
        if "spaces" in saved:
            return spaces.Dict([(key, _rebuilt(model, v)) for key, v in saved["spaces"].items()])
        if "low" in saved:
            return spaces.Box(saved["low"], saved["high"], dtype=saved["dtype"])
        if "nvec" in saved:
            return spaces.MultiDiscrete(saved["nvec"], start=saved.get("start"))
        if saved.get("_shape", saved.get("shape")):
            return spaces.MultiBinary(saved["n"])
        return spaces.Discrete(saved["n"], start=saved.get("start", 0))
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{model.file} has a space that cannot be read ({error!r:.200}). Give the .zip that "
            "`model.save` wrote."
        ) from None
