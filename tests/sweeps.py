"""Searches for tests: through Tune, or one trial after the other in the test's own process."""

import contextlib
import threading
from dataclasses import dataclass

from rollyard.api.results import tune_result
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve, to_yaml
from rollyard.config.schema import Experiment
from rollyard.config.search import with_search
from rollyard.launch.executor import TrialActor, TuneExecutor
from rollyard.launch.tune_adapters import REPORT
from rollyard.search.conclusion import conclude_search
from rollyard.search.stages import Sweep
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder

SEARCH_ONLY = {"finalist_seeds": 0, "confirm_seeds": 0}
SMALL = {"steps": 1280, "params.num_envs": 4, "params.rollout_steps": 32, "params.epochs": 2}


def new_sweep(storage, env, search, **settings):
    settings = {"storage": str(storage), "evaluation.episodes": 4} | SMALL | settings
    layer = keyword_layer(settings | {"search": SEARCH_ONLY | search})
    return RunFolder.create(with_search(resolve(env, layer)).experiment, "", kind="tune")


def run_with_tune(run, room=1, interrupted=None):
    return Sweep(
        TuneExecutor(run, run.experiment(), room, 0, interrupted or threading.Event())
    ).run()


def run_here(run, is_interrupted=lambda: False):
    return Sweep(InProcess(run, run.experiment(), is_interrupted)).run()


def tune_here(run):
    """As `rollyard.tune`, with its report."""
    executor = InProcess(run, run.experiment(), lambda: False)
    result = conclude_search(executor, Sweep(executor).run())
    journal.append(run.journal_file, {"kind": "end", "status": journal.FINISHED, "result": result})
    return tune_result(run)


@dataclass
class InProcess:
    """An `Executor` for what a search decides, which does not depend on where its trials run."""

    run: RunFolder
    experiment: Experiment
    is_interrupted: object
    actors = 1

    def run_experiments(self, ledger, experiments, role):
        with contextlib.closing(ledger):
            for name, experiment in experiments.items():
                self._run_trial(ledger, name, None, experiment, role, None)

    def run_search(self, ledger, points, role, pruning):
        with contextlib.closing(ledger):
            for name, point in iter(points.next_trial, None):
                self._run_trial(ledger, name, point, self.experiment, role, pruning)
                points.learn_from(name, has_died=False)

    def record_video(self):
        return "Only a worker records one."

    def _run_trial(self, ledger, name, point, experiment, role, pruning):
        ledger.started(name, point)
        config = {"name": name, "point": point, "role": role, "folder": self.run.path}
        trial = TrialActor(config | {"experiment": to_yaml(experiment)})
        try:
            has_ended = False
            while not has_ended:
                report = trial.step()[REPORT]
                has_ended = report.is_last
                if pruning is not None and report.standing is not None:
                    has_ended = pruning.should_stop(name, report.standing)
                ledger.reported(name, report, seconds=1)
                if self.is_interrupted():
                    raise KeyboardInterrupt
        finally:
            trial.cleanup()
        ledger.completed(name)
