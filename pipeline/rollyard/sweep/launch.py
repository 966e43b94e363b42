"""Starting a run, or taking a stored one up again."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollyard.cluster.resources import cores, local_cpus
from rollyard.environment import kept_code
from rollyard.environment.constructors import Factory
from rollyard.environment.spaces import rebuild
from rollyard.errors import InputError
from rollyard.experiment.places import cluster_address, is_address, is_job, starting_from
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import scrub
from rollyard.policy.policy import DESCRIPTION_FILE, Policy
from rollyard.policy.score import spaces_of
from rollyard.sweep.preflight import Checked, Plan, checked_apart, env_processes
from rollyard.sweep.supervisor import Listener, Supervisor
from rollyard.tracking import journal, trials
from rollyard.tracking.addresses import store_of, tracking_address
from rollyard.tracking.bucket import Bucket, address_under
from rollyard.tracking.mirror import Mirror
from rollyard.tracking.origin import origin
from rollyard.tracking.ownership import owned
from rollyard.tracking.provenance import (
    Provenance,
    changed_on_disk,
    index_of_copies,
    keep,
    listed,
    provenance_of,
)
from rollyard.tracking.run_folder import RunFolder
from rollyard.tracking.settling import settle
from rollyard.variables import variables_set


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
    starts_from = None if initial is None else (spaces_of(initial), "init_from:")
    plan = Plan(experiment, factory, facts.get("kind", "train"), starts_from)
    found, processes = _ready(plan, listen)
    experiment = experiment if found is None else found.experiment
    run = RunFolder.create(experiment, uri, factory, env_processes=processes, **facts)
    if found is not None:
        _keep_provenance(run, found)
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
        settle(run)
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
    with starting_from(run.project):
        with variables_set(_code_to_resume_with(run, supervisor.listen)):
            found, processes = _ready(plan_for_stored(run), supervisor.listen)
        if found is not None:
            for text in _other_versions(run, found):
                supervisor.listen(journal.notice(text))
            take_in(run, found)
        run.record(env_processes=processes)
        supervisor.run_to_end(is_resumed=True)


def plan_for_stored(run: RunFolder) -> Plan:
    """Once it has learned anything, its env must keep the spaces that it had."""
    described = []
    if (file := run.policy_dir / DESCRIPTION_FILE).is_file():
        policy = json.loads(file.read_bytes())
        described = [policy["observation_space"], policy["action_space"]]
    elif any(run.path.rglob("checkpoint_*.zip")):
        described = (provenance_of(run) or Provenance()).spaces
    starts_from = None
    if described:
        advice = "The env has changed, so this run cannot go on. Undo that, or train anew."
        starts_from = (rebuild(described[0]), rebuild(described[1])), advice
    return Plan(run.experiment(), None, run.kind, starts_from)


def take_in(run: RunFolder, found: Checked) -> None:
    """What was found out about a run whose folder is already there."""
    if found.experiment != run.experiment():
        run.store_experiment(found.experiment)
    _keep_provenance(run, found)


def _keep_provenance(run: RunFolder, found: Checked) -> None:
    here = origin()
    versions = found.provenance.versions | here["versions"]
    keep(run, replace(found.provenance, versions=versions, git=here["git"]), found.sources)


def _code_to_resume_with(run: RunFolder, listen: Listener) -> dict[str, str]:
    """Say what has changed since the run stopped. Gives the variables that choose its code."""
    kept = provenance_of(run) or Provenance()
    changed, variables = changed_on_disk(kept.digests), {}
    code = [name for name in changed if name in kept.code]
    has_scores = any(record.status == trials.FINISHED for record in run.trial_records())
    has_failed = (run.end() or {}).get("status") == journal.FAILED
    if code and has_scores and not has_failed:
        variables[kept_code.INDEX_VARIABLE] = str(index_of_copies(run))
        changed = [name for name in changed if name not in code]
        text = (
            f"{listed(run, code)} changed after the sweep began. It goes on with its own copy, so "
            "that all its trials can be compared. To use the new code, start a new sweep."
        )
        listen(journal.notice(text))
    if changed:
        text = (
            f"{listed(run, changed)} changed after the run began. It goes on with the files as "
            "they are now, and the best policy so far is scored again."
        )
        listen(journal.notice(text))
    return variables


def _other_versions(run: RunFolder, found: Checked) -> list[str]:
    kept = provenance_of(run)
    then = run.manifest()["versions"] if kept is None else kept.versions
    now = found.provenance.versions | origin()["versions"]
    others = [f"{k} {now[k]} (was {v})" for k, v in then.items() if now.get(k, v) != v]
    return [f"The run goes on with other versions: {', '.join(others)}."] if others else []


def _ready(plan: Plan, listen: Listener) -> tuple[Checked | None, int]:
    """What trying it has found, and the number of processes for a single run's envs."""
    resources, is_sweep = plan.experiment.resources, plan.kind != "train"
    as_set = resources.env_processes or 1
    if not cluster_address():
        local_cpus(resources, is_sweep)
    elif plan.experiment.runtime_env.pip:
        return None, as_set  # it is checked on a node, once that has the packages
    found = checked_apart(plan)
    for subject, text in found.notices.items():
        listen(journal.notice(text) | {"subject": subject})
    if is_sweep or cluster_address() or resources.env_runners or resources.env_processes:
        return found, as_set
    return found, env_processes(found, plan.factory, cores())


def _mirrored(mirror: Mirror | None, listen: Listener) -> contextlib.AbstractContextManager[None]:
    if mirror is None:
        return contextlib.nullcontext()
    return mirror.running(lambda text: listen(journal.notice(text)))
