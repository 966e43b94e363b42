"""A run as a Tune trainable. One actor serves many trials, one after the other."""

import contextlib
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray import tune
from ray.exceptions import RayError, RayTaskError

from rollyard.cluster.desk import at_driver
from rollyard.environment.worker_indices import take_worker_indices
from rollyard.errors import ProcessLostError, RollyardError
from rollyard.experiment.changes import UNSET, Settings, searched, setting_of
from rollyard.experiment.loading import from_yaml
from rollyard.experiment.schema import Experiment
from rollyard.experiment.search import search_of
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.policy.policy import read_policy
from rollyard.sweep.training import Duties, Training
from rollyard.tracking.checkpoints import packed, unpack
from rollyard.tracking.files import is_full_disk
from rollyard.tracking.run_folder import RunFolder

# The parts of a result that are passed on once, and that nobody should keep.
BULK = ("events", "policy", "checkpoint")


def trial_at(experiment: Experiment, settings: Settings) -> tuple[Experiment, Settings]:
    """One trial of a search, and its `settings` as they are really used."""
    trial = searched(experiment, settings, "this trial")
    used = {key: setting_of(trial, key) for key in settings}
    return trial, {key: value for key, value in used.items() if value is not UNSET}


class Trial(tune.Trainable):
    """Its config has "experiment" as YAML, and may have `Duties` and a point of the search space.

    Text, because in a mapping Tune would act on any `eval` or `grid_search` key of the user's.
    Checkpoints leave with its results, and it starts from the newest that the driver has under
    "folder" and "name". So a resume, a restart and a population's next round are all the same.

    A failure is a last result with "error". Raised, it would cost the actor and be tried again,
    which is right only where a process was lost.
    """

    def __init__(self, config: dict[str, Any], storage: Any = None) -> None:
        self._first_storage = storage
        super().__init__(config, storage)

    def setup(self, config: dict[str, Any]) -> None:
        experiment = from_yaml(config["experiment"], "the trial's config")
        self._secrets = secrets_in(experiment.model_dump())
        self._training: Training | None = None
        self._error: str | None = None
        self._is_disk_full = False
        self._bulk: dict[str, Any] = {}
        with self._failure_kept():
            if (point := config.get("point")) is not None:
                experiment, _ = trial_at(experiment, search_of(experiment)[1].settings_at(point))
            name, duties = config.get("name"), Duties(**config.get("duties", {}))
            take_worker_indices(experiment)
            self._training = Training(
                experiment, duties, name, point, self._first_storage, config.get("attempt", 1)
            )
            if "folder" in config:
                run = RunFolder(Path(config["folder"]))
                checkpoint, torn = at_driver((run.trial(name) if name else run).checkpoints.newest)
                self._training.restore(checkpoint, torn)
                if checkpoint is None and experiment.init_from is not None:
                    with tempfile.TemporaryDirectory() as scratch:
                        unpack(at_driver(packed, run.initial_policy_dir), Path(scratch))
                        self._training.start_from(read_policy(Path(scratch)))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def train(self) -> dict[str, Any]:
        """Tune keeps what `step` returns, as the trainable's last result."""
        result: dict[str, Any] = super().train()
        return result | self._bulk

    def step(self) -> dict[str, Any]:
        result: dict[str, Any] = {}
        if self._training is not None and self._error is None:
            with self._failure_kept():
                result = self._training.advance()
        if self._error is not None:
            result = {"error": self._error, "disk_full": self._is_disk_full, "done": True}
            result["events"] = self._training.take_events() if self._training else []
            self.cleanup()
        self._bulk = {key: result.pop(key) for key in BULK if key in result}
        return result

    def cleanup(self) -> None:
        if self._training is not None:
            with self._failure_kept():
                self._training.close()

    @contextlib.contextmanager
    def _failure_kept(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if _is_a_loss(error):
                raise
            self._is_disk_full |= is_full_disk(error)
            text = str(error) if isinstance(error, RollyardError) else traceback.format_exc()
            self._error = self._error or scrub(text, self._secrets)


def _is_a_loss(error: BaseException) -> bool:
    """Of a learner or a runner. A learner's partner hears of that as a broken connection."""
    if isinstance(error, RayTaskError):
        return "torch/distributed" in str(error)
    return isinstance(error, ProcessLostError | RayError)
