"""What every kind of trained policy offers."""

import abc
import os
from pathlib import Path
from typing import Any, ClassVar, Self

from rollyard.core.errors import InputError


class Policy(abc.ABC):
    """A trained policy on its own. How it acts depends on its kind."""

    # Written as "kind" into policy.json, where `load_policy` finds the class by it.
    kind: ClassVar[str]
    algorithm: str
    env_steps: int
    sampled = False  # whether it samples its actions by default
    masked = False  # whether it was trained with action masks

    @abc.abstractmethod
    def act(self, observation: Any) -> Any: ...

    @abc.abstractmethod
    def save(self, folder: str | os.PathLike[str]) -> None: ...

    def save_compact(self, folder: Path) -> None:
        """As for a checkpoint. It may leave out what the run can load again, such as a base model.

        Its policy.json then says `"is_compact": true`, and a run that ends exports it in full.
        """
        self.save(folder)

    @classmethod
    @abc.abstractmethod
    def load(cls, folder: Path) -> Self: ...

    def with_sampling(self, sampled: bool | None) -> Self:
        """The same policy, sampling its actions by default or not. None leaves it as it is."""
        if sampled:
            raise InputError(
                f"sample: a policy of {self.algorithm} has no distribution to sample. Leave this "
                "out."
            )
        return self
