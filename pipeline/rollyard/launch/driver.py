"""The process that runs Ray and Tune, and writes the journal. Its output is the run's log."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

from rollyard.cluster.joined import has_autoscaler, joined_ray, room_for_trials, room_on_a_node
from rollyard.cluster.local import local_ray
from rollyard.cluster.resources import local_cpus
from rollyard.config.places import cluster_address
from rollyard.config.schema import Experiment
from rollyard.launch import worker
from rollyard.launch.endings import recording_its_end
from rollyard.launch.executor import TuneExecutor
from rollyard.launch.node_check import check_from_nodes
from rollyard.search.conclusion import conclude_search, write_table
from rollyard.search.reruns import train_seeds
from rollyard.search.stages import Sweep
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder
from rollyard.training.recorder import Recorder


def main(run_path: str, launcher_gone: threading.Event) -> int:
    run = RunFolder(Path(run_path))
    experiment = run.experiment()
    recorder = Recorder(run, experiment)
    # It would warn for each trial that Tune's own result files are missing.
    logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
    with (
        recording_its_end(recorder, launcher_gone),
        _executor(run, experiment, launcher_gone) as executor,
    ):
        if run.kind == "tune":
            try:
                winner = Sweep(executor).run()
            finally:
                write_table(run)
            recorder.end(journal.FINISHED, result=conclude_search(executor, winner))
        elif run.kind == "seeds":
            recorder.end(journal.FINISHED, result=train_seeds(executor, run.manifest()["seeds"]))
        else:
            executor.train(recorder)
        recorder.end(journal.KILLED)
    return 0


@contextlib.contextmanager
def _executor(
    run: RunFolder, experiment: Experiment, interrupted: threading.Event
) -> Iterator[TuneExecutor]:
    is_sweep, address, resources = run.kind != "train", cluster_address(), experiment.resources
    variables = worker.variables_for(run, experiment)
    if address:
        ray = joined_ray(address, variables, worker.HOOK, experiment.runtime_env.pip, run.storage)
    else:
        cpus = local_cpus(resources, is_sweep)
        ray = local_ray(cpus, variables, worker_hook=worker.HOOK, logs=run.path / "ray_logs")
    with ray:
        can_grow = bool(address) and has_autoscaler()
        room = room_for_trials(resources, can_grow, run.notify)
        if address:
            experiment = check_from_nodes(run, experiment)
        room_on_a_new_node = room_on_a_node(resources) if can_grow else 0
        yield TuneExecutor(run, experiment, room, room_on_a_new_node, interrupted)
