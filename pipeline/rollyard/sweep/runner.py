"""Running trials through Tune, on the Ray that the driver has started or joined."""

import math
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ray import tune
from ray.tune.search import BasicVariantGenerator

from rollyard.cluster.resources import bundles
from rollyard.experiment.loading import to_yaml
from rollyard.experiment.schema import Experiment
from rollyard.sweep.ledger import Entry, Ledger
from rollyard.sweep.recorder import Recorder
from rollyard.sweep.training import BEST_MARK, Duties
from rollyard.sweep.trial import Trial
from rollyard.tracking import journal
from rollyard.tracking.run_folder import RunFolder
from rollyard.tracking.trials import TrialRecord

_CHECKPOINT_SECONDS, _REPORT_SECONDS = 30.0, 5.0
# Tune asks for three in a population, where others restore from a trial's older checkpoint.
_KEPT_IN_SWEEP, _KEPT_IN_POPULATION = 2, 3
# An autoscaler adds nodes only for the trials that are waiting.
_AT_ONCE_WHERE_IT_GROWS = 16


@dataclass(frozen=True)
class Runner:
    run: RunFolder
    experiment: Experiment
    room: int  # trials that fit at once
    can_grow: bool
    interrupted: threading.Event
    parallel: int | None = None

    @property
    def at_once(self) -> int:
        """One more than fit, so that a freed actor always has a trial waiting for it."""
        return self.parallel or max(self.room + 1, _AT_ONCE_WHERE_IT_GROWS * self.can_grow)

    def rounds_for(self, trials: int) -> int:
        return math.ceil(trials / min(self.room, self.at_once))

    def train(self, recorder: Recorder) -> None:
        """The experiment as it is, recorded in the run's own folder."""
        self._fit(
            {"experiment": to_yaml(self.experiment)},
            tune.TuneConfig(trial_dirname_creator=lambda trial: "trial"),
            callbacks=[recorder],
            checkpoint_config=_keeping(1, BEST_MARK),
        )

    def repeat(
        self, planned: Sequence[tuple[TrialRecord, Experiment]], is_reported: bool
    ) -> list[Entry]:
        """Each of the experiments to its end, as one stage."""
        self.begin(planned[0][0].stage, len(planned))
        configs = [{"experiment": to_yaml(experiment)} for _, experiment in planned]
        return self.stage(
            Ledger(self.run, lambda index, config: planned[index]),
            {"experiment": "", "duties": duties(is_reported)},
            search_alg=BasicVariantGenerator(configs, max_concurrent=self.at_once),
            num_samples=len(planned),
        )

    def begin(self, stage: str, trials: int | None) -> None:
        at_once = min(self.room, self.at_once)
        event = {"kind": "phase", "text": stage, "trials": trials, "at_once": at_once}
        journal.append(self.run.journal_file, event)

    def stage(
        self, ledger: Ledger, config: dict[str, Any], stop: tune.Stopper | None = None, **how: Any
    ) -> list[Entry]:
        """`how` are arguments of `TuneConfig`. Only a population is given `stop`."""
        try:
            self._fit(
                config,
                tune.TuneConfig(
                    reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id, **how
                ),
                callbacks=[ledger],
                stop=stop,
                checkpoint_config=_keeping(_KEPT_IN_POPULATION)
                if stop
                else _keeping(_KEPT_IN_SWEEP, BEST_MARK),
            )
        finally:
            ledger.close()
        return list(ledger.entries.values())

    def _fit(self, config: dict[str, Any], tune_config: tune.TuneConfig, **settings: Any) -> None:
        placement = tune.PlacementGroupFactory(bundles(self.experiment.resources))
        folder = self.run.checkpoints_dir
        tune.Tuner(
            tune.with_resources(Trial, placement),
            param_space=config,
            tune_config=tune_config,
            run_config=tune.RunConfig(folder.name, str(folder.parent), verbose=0, **settings),
        ).fit()
        if self.interrupted.is_set():  # Tune takes Ctrl-C as a request to return
            raise KeyboardInterrupt


def duties(is_reported: bool, judged_at: Sequence[int] = ()) -> dict[str, Any]:
    return asdict(Duties(is_reported, list(judged_at), _CHECKPOINT_SECONDS, _REPORT_SECONDS))


def _keeping(count: int, mark: str | None = None) -> tune.CheckpointConfig:
    return tune.CheckpointConfig(count, checkpoint_score_attribute=mark, checkpoint_at_end=False)
