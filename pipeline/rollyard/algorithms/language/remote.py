"""Learners and env runners as Ray actors."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rollyard.algorithms.language.groups import Group, recipe_of
from rollyard.algorithms.language.learner import Learner, Recipe
from rollyard.config.schema import Experiment
from rollyard.nn.devices import Learners, training_device
from rollyard.nn.language.loading import CPU
from rollyard.sampling import rendezvous
from rollyard.sampling.actors import Actors
from rollyard.tasks.language.spec import ModelCall

_IF_LOST = "{} was lost. It may have run out of memory, or its node has gone."
# A trial has room for one group of learners, so its task uses the trainer's while that is open.
_OPEN: list["RemoteLearners"] = []


class _RemoteGroup(Group):
    _actors: Actors

    def share(self, method: str, items: list[Any], *arguments: Any) -> list[Any]:
        """Neighbours stay together, so that a group's prompt is mostly computed by one actor."""
        count, total = len(self._actors), len(items)
        shares = [items[i * total // count : (i + 1) * total // count] for i in range(count)]
        answers = self._actors.on_each(f"learner.{method}", shares, *arguments)
        return [answer for own in answers for answer in own]

    def tell(self, method: str, *arguments: Any) -> Any:
        return self._actors.on_all(f"learner.{method}", *arguments)[0]

    def close(self) -> None:
        self._actors.kill()
        if self in _OPEN:
            _OPEN.remove(self)


class RemoteLearners(_RemoteGroup):
    def __init__(self, experiment: Experiment) -> None:
        resources, lost = experiment.resources, _IF_LOST.format("A learner")
        ranks = [(rank, resources.learners) for rank in range(resources.learners)]
        self._actors = Actors(_Member, ranks, lost, resources.cpus, resources.gpus)
        try:
            address = self._actors.on_all("listen")[0]
            self._actors.on_all("join", address, recipe_of(experiment), bool(resources.gpus))
        except BaseException:
            self.close()
            raise
        _OPEN.append(self)


class EnvRunners(_RemoteGroup):
    """They only generate, each on one CPU core, and get the weights with every request."""

    def __init__(self, experiment: Experiment) -> None:
        params = experiment.params.model_copy(update={"shard": False})
        recipe = replace(recipe_of(experiment), params=params)
        arguments = [(recipe,)] * experiment.resources.env_runners
        self._actors = Actors(_Runner, arguments, _IF_LOST.format("An env runner"))


@contextlib.contextmanager
def on_learners(
    experiment: Experiment, weights: dict[str, Any]
) -> Iterator[tuple[ModelCall, ModelCall]]:
    with contextlib.ExitStack() as stack:
        if not _OPEN:
            stack.enter_context(contextlib.closing(RemoteLearners(experiment)))
        yield _OPEN[-1].policy(weights), _OPEN[-1].start()


class _Runner:
    def __init__(self, recipe: Recipe) -> None:
        self.learner = Learner(recipe, CPU)


class _Member:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def listen(self) -> rendezvous.Address | None:
        return None if self._rank else rendezvous.listen()

    def join(self, address: rendezvous.Address, recipe: Recipe, has_gpu: bool) -> None:
        device = training_device(has_gpu)
        rendezvous.join(address, self._rank, self._size, has_gpu)
        self.learner = Learner(recipe, device, Learners(self._size, device))
