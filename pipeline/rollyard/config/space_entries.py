"""Reading `search.space`: each key with one distribution, checked against the setting's type."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from rollyard.config.changes import UNSET, has_key, setting_of, with_values
from rollyard.config.distributions import read_distribution
from rollyard.config.explanations import explain, place_of, setting_keys, suggestion
from rollyard.config.fields import ConflictError
from rollyard.config.layers import Layer, algorithm_in, merge, section_in
from rollyard.config.places import anchored_reference
from rollyard.config.registry import ALGORITHMS, spec_for
from rollyard.config.schema import Experiment
from rollyard.config.space import Dimension
from rollyard.core.errors import InputError

_SECTIONS = ("params", "policy", "env_config")
_FREE = ("env_config.", "policy.custom_config.", "params.rllib.")
_MAX_KEYS = 50


def read_entries(
    layers: Sequence[Layer], experiment: Experiment
) -> dict[str, dict[str, list[Any]]]:
    """A later layer replaces a key's distribution whole, and null takes the key out."""
    entries: dict[str, dict[str, list[Any]]] = {}
    algorithms = [experiment.algorithm, *_algorithms_named(layers)]
    for layer in layers:
        given = section_in(layer.values, ["search"]).get("space")
        if not isinstance(given, dict | None):
            raise InputError(
                f"{layer.locate(('search', 'space'))}: search.space: expected lines such as "
                "`params.lr: {log_uniform: [1e-5, 1e-2]}`."
            )
        for path, entry in _leaves(given or {}, ()):
            key = ".".join(path)
            where = f"{place_of(('search', 'space', *path), [layer])}: search.space.{key}"
            owners = (name for name in algorithms if has_key(experiment, name, key))
            _check_key(key, where, experiment, algorithm := next(owners, algorithms[0]))
            if entry is None:
                entries.pop(key, None)
                continue
            try:
                kind, values = read_distribution(entry)
            except ValueError as error:
                raise InputError(
                    f"{where}: {error}{'' if str(error)[-1] == '?' else '.'}"
                ) from None
            if key == "policy.custom":
                values = [anchored_reference(value, layer.folder) for value in values]
            dimension = Dimension(key, kind, values, UNSET)
            entries[key] = {kind: _as_read(dimension, experiment, algorithm, where)}
            if len(entries) > _MAX_KEYS:
                raise InputError(f"{where}: at most {_MAX_KEYS} keys can be searched.")
    return entries


def _algorithms_named(layers: Sequence[Layer]) -> list[str]:
    """The algorithms in `search.space.algorithm`, which has not been checked yet."""
    try:
        (names,) = merge(layers)["search"]["space"]["algorithm"].values()
        return [name for name in map(str.lower, names) if name in ALGORITHMS]
    except (LookupError, TypeError, AttributeError, ValueError):
        return []


def _leaves(given: dict[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Keys may be dotted or nested, as the command line makes them."""
    for name, entry in given.items():
        here = (*path, str(name))
        is_section = ".".join(here) in _SECTIONS
        if isinstance(entry, dict) and (
            is_section or any(isinstance(item, dict | None) for item in entry.values())
        ):
            yield from _leaves(entry, here)
        elif not (is_section and entry is None):
            yield here, entry


def _check_key(key: str, where: str, experiment: Experiment, algorithm: str) -> None:
    spec = spec_for(algorithm, vars(experiment))
    names, known = key.split("."), list(setting_keys(spec))
    is_free = key.startswith(_FREE) and all(names) and has_key(experiment, algorithm, key)
    if is_free or key == "algorithm" or (key in known and names[0] in _SECTIONS and len(names) > 1):
        return
    if key in known:
        raise InputError(
            f"{where}: only keys under {', '.join(_SECTIONS)} can be searched, and algorithm. The "
            "others decide how trials are run and scored, and must be the same for all."
        )
    raise InputError(f"{where}: unknown key. {suggestion(tuple(names), spec)}")


def _as_read(dimension: Dimension, experiment: Experiment, algorithm: str, where: str) -> list[Any]:
    """The dimension's values as its setting reads them, so that `on` is true.

    Each is checked on its own. One that only conflicts with another setting fails its trials.
    """
    key, values = dimension.key, dimension.values
    base = experiment.model_dump(exclude={"search", "schedule"})
    if key == "algorithm" or algorithm != experiment.algorithm:
        base |= {"algorithm": algorithm, "params": {}, "policy": {}}

    def read(value: Any) -> Any:
        asked = with_values(base, {key: value})
        try:
            return setting_of(Experiment.model_validate(asked), key)
        except ValidationError as error:
            if isinstance(error.errors()[0].get("ctx", {}).get("error"), ConflictError):
                return algorithm_in(asked) if key == "algorithm" else value
            source = Layer(where.removesuffix(f".{key}"), {})
            raise InputError(
                explain(error, [source], vars(experiment) | {"algorithm": algorithm})
            ) from None

    as_read = values if key.startswith("env_config.") else list(map(read, values))
    if dimension.kind == "choice":
        return list({repr(value): value for value in as_read}.values())
    if dimension.size is None:
        try:
            read(math.nextafter(*values))
        except InputError:
            raise InputError(
                f"{where}: this is a whole number. Use int_uniform or a choice."
            ) from None
    return values
