"""Calling an env's constructor in the style that it was written for."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from rollyard.core.errors import InputError
from rollyard.environment.loading.switches import with_switches

Factory = Callable[..., Any]

_CONFIG_NAMES = ("config", "env_config", "cfg", "conf", "env_context", "context", "ctx", "_")


class UnknownArgumentError(InputError, TypeError):
    """An argument that the constructor lacks, for which a call would raise a TypeError."""


class EnvConfig(dict[str, Any]):
    """One env's settings, with the attributes that RLlib's EnvContext gives them."""

    worker_index = 0
    num_workers = 0
    vector_index = 0
    remote = False
    recreated_worker = False


def construct(factory: Factory, config: EnvConfig) -> Any:
    """Call `factory` with keywords, or with one dict if it is written in RLlib's style."""
    config.update(with_switches(factory, config))
    parameters = list(inspect.signature(factory).parameters.values())
    names = [parameter.name for parameter in parameters]
    if parameters and _takes_whole_config(parameters, config):
        if isinstance(default := parameters[0].default, dict):
            config.update(default | config)
        if default is None and not config:
            # Its own defaults, which an empty dict might displace; some rely on getting one.
            with contextlib.suppress(AttributeError, TypeError):
                return factory()
        return factory(config, **{key: config[key] for key in names if key in config})
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if not takes_any and (unknown := config.keys() - names):
        raise UnknownArgumentError(
            f"env_config.{min(unknown)}: the env takes no such argument. "
            f"It takes: {', '.join(names) or 'none'}."
        )
    return factory(**config)


def _takes_whole_config(parameters: list[inspect.Parameter], config: EnvConfig) -> bool:
    first = parameters[0]
    if first.name in config or first.kind not in (
        first.POSITIONAL_ONLY,
        first.POSITIONAL_OR_KEYWORD,
    ):
        return False
    if first.default is not first.empty and not isinstance(first.default, dict | None):
        return False
    kind = first.annotation
    may_be_dict = (
        kind is first.empty
        or (inspect.isclass(kind) and issubclass(kind, dict))
        or any(word in str(kind).lower() for word in ("any", "dict", "mapping", "envcontext"))
    )
    # Under another name, it must be what the settings are for if nothing else can fill it.
    needs_filling = len(parameters) == 1 and first.default is first.empty and bool(config)
    return may_be_dict and (first.name in _CONFIG_NAMES or needs_filling)
