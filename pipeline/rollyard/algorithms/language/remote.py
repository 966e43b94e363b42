"""Learners and env runners as Ray actors."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rollyard.algorithms.language.groups import ModelLearners, recipe_of
from rollyard.algorithms.language.learner import ModelLearner, Recipe
from rollyard.config.schema import Experiment
from rollyard.nn.language.loading import CPU
from rollyard.sampling.sampler import share_of
from rollyard.tasks.language.spec import ModelCall
from rollyard.training.pool import Pool
from rollyard.training.rendezvous import start_learners

_IF_LOST = "An env runner was lost. It may have run out of memory, or its node has gone."
# A trial has room for one group of learners, so its task uses the trainer's while that is open.
_OPEN: list["RemoteLearners"] = []


class _RemoteGroup(ModelLearners):
    _pool: Pool

    def share(self, method: str, items: list[Any], *arguments: Any) -> list[Any]:
        """Neighbours stay together, so that a group's prompt is mostly computed by one actor."""
        count, total = len(self._pool), len(items)
        shares = [[items[at] for at in share_of(total, index, count)] for index in range(count)]
        answers = self._pool.on_each(f"replica.{method}", shares, *arguments)
        return [answer for own in answers for answer in own]

    def tell(self, method: str, *arguments: Any) -> Any:
        return self._pool.on_all(f"replica.{method}", *arguments)[0]

    def close(self) -> None:
        self._pool.kill()
        if self in _OPEN:
            _OPEN.remove(self)


class RemoteLearners(_RemoteGroup):
    def __init__(self, experiment: Experiment) -> None:
        make_learner = functools.partial(ModelLearner, recipe_of(experiment))
        self._pool = start_learners(make_learner, experiment.resources)
        _OPEN.append(self)


class EnvRunners(_RemoteGroup):
    """They only generate, each on one CPU core, and get the weights with every request."""

    def __init__(self, experiment: Experiment) -> None:
        params = experiment.params.model_copy(update={"shard": False})
        recipe = replace(recipe_of(experiment), params=params)
        workers = [functools.partial(_Generator, recipe)] * experiment.resources.env_runners
        self._pool = Pool.start(workers, _IF_LOST, first_bundle=1)


@contextlib.contextmanager
def on_learners(
    experiment: Experiment, weights: dict[str, Any]
) -> Iterator[tuple[ModelCall, ModelCall]]:
    with contextlib.ExitStack() as stack:
        if not _OPEN:
            stack.enter_context(contextlib.closing(RemoteLearners(experiment)))
        yield _OPEN[-1].policy(weights), _OPEN[-1].start()


class _Generator:
    def __init__(self, recipe: Recipe) -> None:
        self.replica = ModelLearner(recipe, CPU)
