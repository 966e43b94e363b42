"""The arrays of simulators in torch or JAX. Neither library is imported unless the env has."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np


class Tensors(NamedTuple):
    """The kind of array that a simulator gives, and so the kind that it takes."""

    library: str
    device: str

    @classmethod
    def of(cls, observations: Any) -> Self | None:
        found: list[Any] = []
        _mapped(observations, found.append)
        first = next(filter(_library_of, found), None)
        return None if first is None else cls(_library_of(first), str(first.device))

    def from_host(self, actions: Any) -> Any:
        if self.library == "jax":
            return _mapped(actions, sys.modules["jax"].numpy.asarray)
        return _mapped(actions, lambda part: sys.modules["torch"].from_numpy(part).to(self.device))


def on_host(values: Any) -> Any:
    """Nested dicts and tuples, with numpy arrays for their tensors. Those may share memory."""
    return _mapped(values, _as_numpy)


def _as_numpy(value: Any) -> Any:
    if (library := _library_of(value)) == "torch":
        is_too_short = value.is_floating_point() and value.element_size() < 4  # numpy lacks some
        return (value.float() if is_too_short else value).numpy(force=True)
    return np.asarray(value) if library else value


def _library_of(value: Any) -> str:
    for library, name in (("torch", "Tensor"), ("jax", "Array")):
        if isinstance(value, getattr(sys.modules.get(library), name, ())):
            return library
    return ""


def _mapped(values: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(values, Mapping):
        return {key: _mapped(value, function) for key, value in values.items()}
    if type(values) is tuple:
        return tuple(_mapped(value, function) for value in values)
    return function(values)
