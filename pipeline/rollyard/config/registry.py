"""Finding an algorithm's spec by its task and its name.

`rollyard.algorithms` lists the built-in specs, and any installed package can add more through the
entry point `rollyard.algorithms`. They are imported on first use.
"""

import functools
import pkgutil
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any

from rollyard.config.spec import AlgorithmSpec, TaskKind
from rollyard.core.errors import InputError, user_traceback


class _Algorithms(Mapping[str, AlgorithmSpec]):
    """By name alone, it gives the first spec that has the name."""

    @functools.cached_property
    def by_task(self) -> dict[tuple[TaskKind, str], AlgorithmSpec]:
        lists = [*map(pkgutil.resolve_name, pkgutil.resolve_name("rollyard.algorithms:SPEC_LISTS"))]
        for entry in entry_points(group="rollyard.algorithms"):
            try:
                lists.append(entry.load())
            except Exception as error:
                raise InputError(
                    f"The package {entry.dist and entry.dist.name} adds the algorithms in "
                    f"{entry.value}, which fails to load. Fix or uninstall it.\n"
                    + user_traceback(error)
                ) from None
        specs = (spec for each in lists for spec in each)
        return {(spec.task, spec.name): spec for spec in specs}

    @functools.cached_property
    def tasks(self) -> list[TaskKind]:
        return list(dict.fromkeys(task for task, _ in self.by_task))

    @functools.cached_property
    def _by_name(self) -> dict[str, AlgorithmSpec]:
        first: dict[str, AlgorithmSpec] = {}
        for (_, name), spec in self.by_task.items():
            first.setdefault(name, spec)
        return first

    def __getitem__(self, name: str) -> AlgorithmSpec:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


ALGORITHMS = _Algorithms()


def task_for(name: str, settings: Mapping[str, Any]) -> TaskKind:
    """The last task that the `settings` choose, or else the algorithm's own."""
    return chosen_task(settings) or ALGORITHMS[name].task


def chosen_task(settings: Mapping[str, Any]) -> TaskKind | None:
    return next((task for task in reversed(ALGORITHMS.tasks) if task.is_chosen(settings)), None)


def spec_for(name: str, settings: Mapping[str, Any]) -> AlgorithmSpec:
    """For an experiment's `settings`, which need not have been checked."""
    return ALGORITHMS.by_task.get((task_for(name, settings), name), ALGORITHMS[name])


def specs_for(task: TaskKind) -> list[AlgorithmSpec]:
    specs = (ALGORITHMS.by_task.get((task, name)) for name in ALGORITHMS)
    return [spec for spec in specs if spec is not None]


def names_for(task: TaskKind) -> str:
    return ", ".join(spec.name for spec in specs_for(task))


def alternatives(task: TaskKind) -> list[AlgorithmSpec]:
    """One spec for each algorithm that has the same subject, such as an env."""
    tasks = [each for each in ALGORITHMS.tasks if each.subject == task.subject]
    specs = ([ALGORITHMS.by_task.get((each, name)) for each in tasks] for name in ALGORITHMS)
    return [next(filter(None, own)) for own in specs if any(own)]


def algorithms_with_param(param: str, task: TaskKind) -> list[str]:
    return [spec.name for spec in alternatives(task) if param in spec.params.model_fields]
