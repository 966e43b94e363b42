"""What a sweep needs of whatever runs its trials."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from rollyard.config.schema import Experiment
from rollyard.core.records import TrialRole
from rollyard.search.ledger import Ledger
from rollyard.search.population import Population
from rollyard.search.searchers import Points
from rollyard.search.stopping import Pruning
from rollyard.storage.run_folder import RunFolder

_CHECKPOINT_SECONDS, _REPORT_SECONDS = 30.0, 5.0


class Executor(Protocol):
    """Each `run_` method tells the ledger what happens, and returns when its trials have ended."""

    run: RunFolder
    experiment: Experiment

    @property
    def actors(self) -> int:
        """How many trials run at once."""

    def run_experiments(
        self, ledger: Ledger, experiments: Mapping[str, Experiment], role: TrialRole
    ) -> None:
        """Run each experiment to its end, as a trial named by its key."""

    def run_search(
        self, ledger: Ledger, points: Points, role: TrialRole, pruning: Pruning | None
    ) -> None: ...

    def run_population(
        self, ledger: Ledger, points: Points, role: TrialRole, population: Population
    ) -> None: ...

    def record_video(self) -> bytes | str:
        """An MP4 of the sweep's exported policy, or why there is none."""


def role_in_sweep(
    is_reported: bool, compared_at: Iterable[int] = (), is_population: bool = False
) -> TrialRole:
    """A population's trials are paused and copied at each milestone, and saved only there."""
    seconds = None if is_population else _CHECKPOINT_SECONDS
    return TrialRole(is_reported, tuple(compared_at), is_population, seconds, _REPORT_SECONDS)
