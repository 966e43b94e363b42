"""Trials in the test's own process: the loop and the record of a real run, without Tune."""

import contextlib
import tempfile
from pathlib import Path

from rollyard.api.arguments import settings_layer
from rollyard.api.results import train_result
from rollyard.api.training import with_initial_policy
from rollyard.config.loading import resolve
from rollyard.core.records import Plan
from rollyard.launch.resuming import store_findings
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder
from rollyard.tasks.env.multi import preflight
from rollyard.tasks.env.single.preflight import check_here
from rollyard.tasks.logs import preflight as of_logs
from rollyard.tracking.addresses import store_under
from rollyard.training.recorder import Recorder
from rollyard.training.trial import Trial


def experiment_of(env, **settings):
    if "episodes" not in settings.get("evaluation", ()):
        settings.setdefault("evaluation.episodes", 5)
    return resolve(env, settings_layer(settings)).experiment


def checked(experiment, factory=None, **plan):
    """What `train` finds out before it starts, without a process of its own."""
    if experiment.model is not None:
        from rollyard.tasks.language import preflight as of_model

        return of_model.check_here(experiment, Plan(**plan), is_alone_in_process=False)
    if experiment.env is None:
        return of_logs.check_here(experiment, Plan(**plan))
    check = check_here if experiment.agents is None else preflight.check_here
    return check(experiment, factory, Plan(**plan))


def scratch_run():
    """A folder that goes when the tests end."""
    return RunFolder(Path(tempfile.mkdtemp(dir=Path.home())))


def trial_of(env, **settings):
    return Trial(experiment_of(env, **settings), scratch_run().checkpoints)


def reports_of(trial):
    with contextlib.closing(trial):
        reports = [trial.advance()]
        while not reports[-1].is_last:
            reports.append(trial.advance())
    return reports


def events_in(reports):
    return [event for report in reports for event in report.events]


def finish(trial):
    """Its events and its summary."""
    reports = reports_of(trial)
    return events_in(reports), reports[-1].summary


def train(env, **settings):
    """As `rollyard.train`, with the notices of its checks. It starts no process and no MLflow."""
    settings.setdefault("storage", str(scratch_run().path))
    resolved, initial = with_initial_policy(resolve(env, settings_layer(settings)))
    is_on_logs = initial is not None and resolved.experiment.env is None
    found = checked(resolved.experiment, **({"spaces": initial.spaces} if is_on_logs else {}))
    run = RunFolder.create(found.experiment, store_under(found.experiment.storage))
    store_findings(run, found)
    recorder = Recorder(run, found.experiment)
    with contextlib.closing(Trial(found.experiment, run.checkpoints)) as trial:
        if initial is not None:
            trial.start_from(initial.policy)
        while run.end() is None:
            recorder.record(trial.advance())
    return train_result(run), [*resolved.notices, *found.notices.values()]


def go_on(run, longer=None):
    """As `rollyard.resume`, in the same way."""
    if longer is not None:
        run.store_experiment(longer)
    journal.append(run.journal_file, {"kind": "resumed"})
    experiment, attempt = run.experiment(), journal.attempts_in(run.events())
    recorder = Recorder(run, experiment)
    with contextlib.closing(Trial(experiment, run.checkpoints, attempt=attempt)) as trial:
        while run.end() is None:
            recorder.record(trial.advance())
    return train_result(run)


def trainer_of(env, algorithm, **settings):
    experiment = experiment_of(env, algorithm=algorithm, **settings)
    return contextlib.closing(experiment.spec.build_trainer(experiment, None))


def trained(env, algorithm, steps, **settings):
    """A trainer that has spent its budget, and its last metrics."""
    with trainer_of(env, algorithm, steps=steps, **settings) as trainer:
        return trainer, trainer.train_until(steps).metrics
