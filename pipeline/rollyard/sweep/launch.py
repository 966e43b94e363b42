"""Starting a run, or taking a stored one up again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollyard.cluster.resources import cores, local_cpus
from rollyard.environment.constructors import Factory
from rollyard.errors import InputError
from rollyard.experiment.places import cluster_address, is_address, is_job
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import scrub
from rollyard.policy.policy import Policy
from rollyard.sweep.preflight import checked, env_processes
from rollyard.sweep.supervisor import Listener, Supervisor
from rollyard.tracking import journal
from rollyard.tracking.addresses import store_of, tracking_address
from rollyard.tracking.bucket import Bucket, address_under
from rollyard.tracking.mirror import Mirror
from rollyard.tracking.ownership import owned
from rollyard.tracking.run_folder import RunFolder


def launch(
    experiment: Experiment,
    factory: Factory | EnvSpec | None,
    initial: Policy | None,
    listen: Listener,
    **facts: Any,
) -> RunFolder:
    """The folder of the finished run. `facts` go into its manifest, and give a sweep its `kind`.

    `initial` is the policy that `init_from` names.
    """
    uri, storage = tracking_address(experiment.tracking_uri, experiment.storage), experiment.storage
    if is_address(storage):
        Bucket(storage).require()
    experiment, processes = _ready(experiment, factory, facts.get("kind", "train"), listen, initial)
    run = RunFolder.create(experiment, uri, factory, env_processes=processes, **facts)
    if initial is not None:
        initial.save(run.initial_policy_dir)
    if is_job() and not (is_address(storage) or Path(storage).is_absolute()):
        listen(journal.notice(f"A job's own folder is temporary, so storage is {run.storage}."))
    mirror = None
    if is_address(storage):
        mirror = Mirror(run, Bucket(address_under(storage, *run.path.parts[-2:])))
    with owned(run.path) as lock, _mirrored(mirror, listen):
        Supervisor(run, uri, lock, mirror, listen).run_to_end()
    return run


@contextlib.contextmanager
def taken_up(location: str | Path, listen: Listener) -> Iterator[Supervisor]:
    """A stored run, in its newest state and with no other command at work on it."""
    run, mirror = RunFolder.at(location), None
    address = str(location) if is_address(location) else run.manifest().get("address")
    if address:
        mirror = Mirror(run, Bucket(address))
        run.path.mkdir(parents=True, exist_ok=True)

    def say(text: str) -> None:
        listen(journal.notice(text))

    with owned(run.path, lambda: say("Waiting for the run's earlier processes to end.")) as lock:
        if mirror is not None:
            mirror.take_over(say)
            if run.manifest().get("address") != scrub(str(address)):  # it has been moved
                run.record(address=scrub(str(address)))
        with _mirrored(mirror, listen):
            yield Supervisor(run, store_of(run), lock, mirror, listen)


def resume(supervisor: Supervisor) -> None:
    run = supervisor.run
    if "id" not in run.manifest():
        raise InputError(f"{run.path} was made by a Rollyard that could not resume. Train it anew.")
    if (run.end() or {}).get("status") == journal.FINISHED:
        supervisor.catch_up()
        return
    # Relative paths, the env's own among them, start where they did before.
    folder = None if is_job() else run.manifest()["start_folder"]
    with contextlib.chdir(folder if folder and Path(folder).is_dir() else "."):
        _, processes = _ready(run.experiment(), None, run.kind, supervisor.listen)
        run.record(env_processes=processes)
        supervisor.run_to_end(is_resumed=True)


def _ready(
    experiment: Experiment,
    factory: Factory | EnvSpec | None,
    kind: str,
    listen: Listener,
    initial: Policy | None = None,
) -> tuple[Experiment, int]:
    """The settings as they can run, and the number of processes for a single run's envs."""
    resources = experiment.resources
    as_set = resources.env_processes or 1
    if not cluster_address():
        local_cpus(resources, is_sweep=kind != "train")
    elif experiment.runtime_env.pip:
        return experiment, as_set  # it is checked on a node, once that has the packages
    found = checked(experiment, factory, kind, initial)
    for subject, text in found.notices.items():
        listen(journal.notice(text) | {"subject": subject})
    if kind != "train" or cluster_address() or resources.env_runners or resources.env_processes:
        return found.experiment, as_set
    return found.experiment, env_processes(found, factory, cores())


def _mirrored(mirror: Mirror | None, listen: Listener) -> contextlib.AbstractContextManager[None]:
    if mirror is None:
        return contextlib.nullcontext()
    return mirror.running(lambda text: listen(journal.notice(text)))
