"""What the tasks that play an env have in common, whether it has one agent or several."""

import abc
from pathlib import Path
from typing import TYPE_CHECKING

from rollyard.core.interfaces import Task
from rollyard.core.policy import Policy
from rollyard.core.scores import Score
from rollyard.policy.rules import Rule

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.tasks.recording import Recording

# Unless `evaluation.every` is set, evaluating may take this many env steps for each training step.
_BUDGET, _COMPILED_BUDGET = 0.1, 0.5
_FREE_STEPS = 10_000


class EnvTask(Task):
    _env_kind: str  # from `open` on

    def evaluation_budget(self, env_steps: int) -> float:
        share = _COMPILED_BUDGET if self._env_kind == "compiled" else _BUDGET
        return max(_FREE_STEPS, share * env_steps)

    @abc.abstractmethod
    def score_rule(self, rule: Rule) -> Score:
        """`score_stored`, with the rule in the policy's place."""

    @abc.abstractmethod
    def steps_of(self, player: Policy | Rule, episodes: int) -> "pd.DataFrame":
        """A row for each step of the first episodes of the score."""

    @abc.abstractmethod
    def record(
        self, policy: Policy, episodes: int, folder: Path, sample: bool | None
    ) -> "Recording":
        """Write episodes that no score uses into `folder`, as Parquet."""
