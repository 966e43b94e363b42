"""Taking a stored run up again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rollyard.config.changes import changed, setting_of
from rollyard.config.goals import EXTENDABLE
from rollyard.config.layers import Layer
from rollyard.config.places import is_address, starting_from
from rollyard.config.schema import Experiment, dotted
from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError
from rollyard.core.records import Checked, Plan
from rollyard.core.variables import variables_set
from rollyard.environment.loading import kept_code
from rollyard.launch.command import (
    EarlyNotices,
    Listener,
    Supervisor,
    check_before_start,
    keep_provenance,
    mirrored,
)
from rollyard.launch.trust import recognize, require_own_run
from rollyard.policy.loading import DESCRIPTION_FILE, stored_spaces
from rollyard.storage import journal, trials
from rollyard.storage.bucket import Bucket
from rollyard.storage.mirror import Mirror
from rollyard.storage.origin import origin
from rollyard.storage.ownership import owned
from rollyard.storage.provenance import (
    Provenance,
    changed_on_disk,
    index_of_copies,
    listed,
    provenance_of,
)
from rollyard.storage.run_folder import RunFolder
from rollyard.tracking.addresses import store_of
from rollyard.tracking.relocation import update_paths


@contextlib.contextmanager
def taken_up(location: str | Path, listen: Listener) -> Iterator[Supervisor]:
    """Lock a stored run against other commands, and bring it to its newest state."""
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
        recognize(run)
        update_paths(run)
        with mirrored(mirror, listen):
            yield Supervisor(run, store_of(run), lock, mirror, listen)


def extended(run: RunFolder, overrides: Layer) -> Experiment:
    """The run's settings with the limits that `overrides` give it, which must let it train on."""
    settings, before = dotted(overrides.values, ["stop"]), run.experiment()
    anew = "start a new run."
    if "init_from" in before.spec.uses and run.policy_dir.is_dir():
        anew = f"start a new run, if you like with init_from={run.located(run.path)}."
    if others := [key for key in settings if key not in EXTENDABLE]:
        raise InputError(
            f"{others[0]} cannot change in a resume; these can: {', '.join(EXTENDABLE)}. For other "
            f"settings, {anew}"
        )
    if run.kind != "train":
        raise InputError(
            "Only a single run can be trained longer, since those of a sweep or of --seeds were "
            f"scored together at their length. For more steps, {anew}"
        )
    experiment = changed(before, settings, overrides.source)
    done = journal.Frontier(run.events()).env_steps
    if experiment.steps <= done and not _was_cut_short_in_training_longer(run):
        raise InputError(f"steps: this run has taken {done:,}. Give the new total, above that.")
    if done and not run.checkpoints.files:
        raise InputError(f"{run.path} has no checkpoint, so {anew}")
    stopped_by = (run.end() or {}).get("result", {}).get("stopped_by")
    if stopped_by == "optimum":
        raise InputError("This run's policy is optimal, so more steps would change nothing.")
    is_limit = stopped_by in ("target_return", "stop.minutes")
    if is_limit and setting_of(before, stopped_by) == setting_of(experiment, stopped_by):
        raise InputError(
            f"This run was ended by {stopped_by}, which would end it again. Raise that too, or "
            f"give {stopped_by}=null."
        )
    return experiment


def _was_cut_short_in_training_longer(run: RunFolder) -> bool:
    """The earlier `steps` then end the run again, with a score for its best policy."""
    has_finished = any(event.get("status") == journal.FINISHED for event in run.events())
    return has_finished and (run.end() or {}).get("status") != journal.FINISHED


def resume(
    supervisor: Supervisor, longer: Experiment | None = None, trust_remote_code: bool = False
) -> None:
    """`longer` is what `extended` gave."""
    run = supervisor.run
    if "id" not in run.manifest():
        raise InputError(f"{run.path} was made by a Rollyard that could not resume. Train it anew.")
    experiment, end = longer or run.experiment(), run.end() or {}
    if experiment == run.experiment() and end.get("status") == journal.FINISHED:
        supervisor.catch_up()
        return
    require_own_run(run, trust_remote_code)
    early = EarlyNotices(supervisor.listen, experiment)
    if experiment.steps != run.experiment().steps:
        text = "What is scheduled over the budget, such as a falling lr, now follows the new one."
        early.add(text)
    if end.get("result", {}).get("stopped_by") == "callback":
        text = "A callback stopped this run, and will do so again unless you have changed its file."
        early.add(text)
    # Relative paths, the env's own among them, start where they did before.
    with starting_from(run.project):
        with variables_set(_code_to_resume_with(run, early)):
            plan = plan_for_stored(run)
            checked, processes = check_before_start(experiment, None, plan, early)
        if checked is not None:
            _notify_of_other_versions(run, checked, early)
            store_findings(run, checked)
        elif longer is not None:
            run.store_experiment(longer)
        run.record(env_processes=processes)
        supervisor.run_to_end(early.events, is_resumed=True)


def plan_for_stored(run: RunFolder) -> Plan:
    """Once a run has learned anything, its env must keep the spaces that it had."""
    spaces = []
    if (run.policy_dir / DESCRIPTION_FILE).is_file():
        spaces = stored_spaces(run.policy_dir)
    elif any(run.path.rglob("checkpoint_*.zip")):
        spaces = (provenance_of(run) or Provenance()).spaces
    advice = "The env has changed, so this run cannot go on. Undo that, or train anew."
    return Plan(run.kind, spaces, advice, has_trained=bool(spaces))


def store_findings(run: RunFolder, checked: Checked) -> None:
    """Store what checking has found out about a run whose folder is already there."""
    if checked.experiment != run.experiment():
        run.store_experiment(checked.experiment)
    keep_provenance(run, checked)


def _code_to_resume_with(run: RunFolder, early: EarlyNotices) -> dict[str, str]:
    """Say what has changed since the run stopped. Returns the variables that choose its code."""
    kept = provenance_of(run) or Provenance()
    edited, variables = changed_on_disk(kept.digests), {}
    code = [name for name in edited if name in kept.code]
    has_scores = any(record.status == trials.FINISHED for record in run.trial_records())
    has_failed = (run.end() or {}).get("status") == journal.FAILED
    if code and has_scores and not has_failed:
        variables[kept_code.INDEX_VARIABLE] = str(index_of_copies(run))
        edited = [name for name in edited if name not in code]
        early.add(
            f"{listed(run, code)} changed after the sweep began. It goes on with its own copy, so "
            "that all its trials can be compared. To use the new code, start a new sweep."
        )
    if edited:
        early.add(
            f"{listed(run, edited)} changed after the run began. It goes on with the files as "
            "they are now, and the best policy so far is scored again."
        )
    return variables


def _notify_of_other_versions(run: RunFolder, checked: Checked, early: EarlyNotices) -> None:
    kept = provenance_of(run)
    then = run.manifest()["versions"] if kept is None else kept.versions
    now = (checked.provenance or Provenance()).versions | origin()["versions"]
    if others := [f"{k} {now[k]} (was {v})" for k, v in then.items() if now.get(k, v) != v]:
        early.add(f"The run goes on with other versions: {', '.join(others)}.")
