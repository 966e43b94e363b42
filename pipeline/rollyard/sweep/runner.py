"""Running trials through Tune, on the Ray that the driver has started or joined."""

import math
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ray import tune
from ray.tune.search import BasicVariantGenerator

from rollyard.cluster.resources import bundles
from rollyard.experiment.changes import changed
from rollyard.experiment.loading import to_yaml
from rollyard.experiment.schema import Experiment
from rollyard.sweep.handover import Handover
from rollyard.sweep.ledger import Ledger
from rollyard.sweep.recorder import Recorder
from rollyard.sweep.training import Duties
from rollyard.sweep.trial import Trial
from rollyard.tracking import journal, trials
from rollyard.tracking.run_folder import RunFolder
from rollyard.tracking.trials import TrialRecord

_CHECKPOINT_SECONDS, _REPORT_SECONDS = 30.0, 5.0
# An autoscaler adds nodes only for trials that wait, so at least this many of each are asked for.
_LEAST_NODES, _LEAST_TRIALS = 4, 16
_ORDER = (trials.SEEDS, trials.SEARCH, trials.CHOOSE, trials.CONFIRM, "reporting")


@dataclass(frozen=True)
class Runner:
    run: RunFolder
    experiment: Experiment
    room: int  # trials that fit at once
    room_on_a_new_node: int  # 0 where no autoscaler can add one
    interrupted: threading.Event
    parallel: int | None = None
    # For a searcher that learns from the trials that have ended, and so must not start them all.
    most_worth_starting: float = math.inf

    @property
    def at_once(self) -> int:
        if self.experiment.resources.env_copies == "one_at_a_time":
            return 1
        if self.parallel:
            return self.parallel
        if not (per_node := self.room_on_a_new_node):
            return self.room + 1  # so that a freed actor always has a trial waiting for it
        # In whole nodes, or one would be rented for a single trial.
        nodes = max(_LEAST_NODES, math.ceil(_LEAST_TRIALS / per_node))
        wanted = int(min(nodes * per_node, self.most_worth_starting))
        return max(self.room, wanted - wanted % per_node)

    @property
    def actors(self) -> int:
        return min(self.room, self.at_once)

    def rounds_for(self, trials: int) -> int:
        return math.ceil(trials / self.actors)

    def train(self, recorder: Recorder) -> None:
        """The experiment as it is, recorded in the run's own folder."""
        processes = self.run.manifest()["env_processes"]
        experiment = changed(self.experiment, {"resources.env_processes": processes}, "this run")
        self._fit({"experiment": to_yaml(experiment)}, tune.TuneConfig(), callbacks=[recorder])

    def repeat(
        self, planned: Sequence[tuple[TrialRecord, Experiment]], is_reported: bool
    ) -> dict[str, TrialRecord]:
        """Each of the experiments to its end, as one stage."""
        by_name = {record.name: (record, experiment) for record, experiment in planned}
        ledger = Ledger(self.run, planned[0][0].stage, lambda config: by_name[config["name"]])
        while configs := [
            {"name": record.name, "experiment": to_yaml(experiment)}
            for record, experiment in planned
            if not ledger.has_ended(record.name)
        ]:
            self.stage(
                ledger,
                len(planned),
                {"name": "", "experiment": "", "duties": duties(is_reported)},
                search_alg=BasicVariantGenerator(configs, max_concurrent=self.at_once),
                scheduler=Handover(self.actors),
                num_samples=len(configs),
            )
            if not ledger.owes_a_restart:
                break
        return ledger.records

    def has_left_behind(self, stage: str) -> bool:
        """Whether a later stage had begun before the sweep was resumed."""
        begun = {event["text"] for event in self.run.events() if event["kind"] == "phase"}
        return not begun.isdisjoint(_ORDER[_ORDER.index(stage) + 1 :])

    def stage(
        self,
        ledger: Ledger,
        planned: int | None,
        config: dict[str, Any],
        stop: tune.Stopper | None = None,
        **how: Any,
    ) -> None:
        """`how` are arguments of `TuneConfig`."""
        event = {"kind": "phase", "text": ledger.stage, "trials": planned, "at_once": self.actors}
        journal.append(self.run.journal_file, event)
        ledger.owes_a_restart = False
        try:
            self._fit(
                config, tune.TuneConfig(reuse_actors=True, **how), callbacks=[ledger], stop=stop
            )
        finally:
            ledger.close()

    def _fit(self, config: dict[str, Any], tune_config: tune.TuneConfig, **settings: Any) -> None:
        resources, attempt = self.experiment.resources, journal.attempts_in(self.run.events())
        tune_config.trial_dirname_creator = lambda trial: trial.trial_id
        # Tune's own state is not kept: a sweep resumes from its journals and checkpoints.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            tune.Tuner(
                tune.with_resources(Trial, tune.PlacementGroupFactory(bundles(resources))),
                param_space=config | {"folder": str(self.run.path), "attempt": attempt},
                tune_config=tune_config,
                run_config=tune.RunConfig(
                    "stage",
                    scratch,
                    failure_config=tune.FailureConfig(max_failures=resources.restarts),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    verbose=0,
                    **settings,
                ),
            ).fit()
        if self.interrupted.is_set():  # Tune takes Ctrl-C as a request to return
            raise KeyboardInterrupt


def duties(
    is_reported: bool, judged_at: Sequence[int] = (), is_population: bool = False
) -> dict[str, Any]:
    """A population's trials are paused and copied at each milestone, and saved only there."""
    spacing = None if is_population else _CHECKPOINT_SECONDS
    return asdict(Duties(is_reported, list(judged_at), is_population, spacing, _REPORT_SECONDS))
