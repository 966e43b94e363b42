"""Refusing a setting that nothing would read. Each task and algorithm adds its own rules."""

from collections.abc import Iterable

from rollyard.config.fields import ConflictError, Section
from rollyard.config.registry import ALGORITHMS, alternatives
from rollyard.config.spec import AlgorithmSpec


def given_among(experiment: Section, keys: Iterable[str]) -> list[str]:
    """Those of the dotted keys that are not at their default."""
    given = []
    for key in keys:
        section, _, setting = key.rpartition(".")
        holder = getattr(experiment, section) if section else experiment
        if getattr(holder, setting) != type(holder).model_fields[setting].default:
            given.append(key)
    return given


def require_use_for_each_setting(experiment: Section, spec: AlgorithmSpec) -> None:
    """An algorithm reads only those of the tasks' settings that its spec `uses`."""
    for owner in ALGORITHMS.tasks:
        for key in given_among(experiment, owner.settings):
            if key in spec.uses:
                continue
            if reason := spec.task.why_unused(key, spec.name) or owner.why_foreign(key):
                raise ConflictError([key], reason)
            users = ", ".join(each.name for each in alternatives(spec.task) if key in each.uses)
            text = f"{spec.name} has no use for {key}. Leave it out, or choose from {users}."
            raise ConflictError(["algorithm", key], text)
