"""Looking at a cluster from its own nodes, before any of them trains."""

from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollyard.errors import InputError
from rollyard.experiment.places import local_path, split_file_reference
from rollyard.experiment.schema import Experiment, wrapper_parts
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.tracking import journal
from rollyard.tracking.run_folder import RunFolder


def check_from_nodes(run: RunFolder, experiment: Experiment) -> Experiment:
    """The settings as they can run. A node that is lost meanwhile is no reason not to start."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    look = ray.remote(num_cpus=0, max_retries=0)(_look)
    looks = [look.options(scheduling_strategy=at).remote(run.path, experiment) for at in pinned]
    blind = []
    for node, reply in zip(nodes, looks, strict=True):
        where = f"the node {node['NodeManagerAddress']}"
        try:
            sees_run, missing = ray.get(reply)
        except (ray.exceptions.RuntimeEnvSetupError, ray.exceptions.RayTaskError) as error:
            reason = scrub(str(error), secrets_in(experiment.model_dump()))[-2000:]
            raise InputError(f"runtime_env: {where} cannot be set up:\n{reason}") from None
        except ray.exceptions.RayError:
            continue
        if missing:
            raise InputError(
                f"{missing[0]}: {where} has no such file. Only what lies under the folder where "
                "the command started is sent, less what .gitignore and .rayignore name."
            )
        blind += [where] * (not sees_run)
    if blind and not run.manifest().get("address"):
        text = (
            f"storage: {blind[0]} cannot see {run.storage}. Checkpoints come back through Ray, so "
            "the run is whole, but only on the disk of the node that runs this command. To outlive "
            "that node, set storage to a shared folder or to s3://..."
        )
        journal.append(run.journal_file, journal.notice(text))
    return _preflight_on_a_node(run, experiment) if experiment.runtime_env.pip else experiment


def _look(folder: Path, experiment: Experiment) -> tuple[bool, list[str]]:
    """Whether this node sees the run's folder, and the files of the experiment that it lacks."""
    references = [experiment.env, experiment.policy.custom, experiment.evaluation.baseline]
    references += [wrapper_parts(wrapper)[0] for wrapper in experiment.wrappers]
    files = {each: split_file_reference(each) for each in references if each}
    missing = [each for each, parts in files.items() if parts and not parts[0].is_file()]
    if experiment.dataset is not None and not local_path(experiment.dataset).exists():
        missing.append(experiment.dataset)
    try:
        return RunFolder(folder).manifest_file.is_file(), missing
    except OSError:
        return False, missing


def _preflight_on_a_node(run: RunFolder, experiment: Experiment) -> Experiment:
    """Only there are the env's own packages installed."""
    from rollyard.sweep.launch import plan_for_stored, take_in
    from rollyard.sweep.preflight import checked_apart

    try:
        found = ray.get(ray.remote(checked_apart).remote(plan_for_stored(run)))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    for subject, text in found.notices.items():
        journal.append(run.journal_file, journal.notice(text) | {"subject": subject})
    take_in(run, found)
    return Experiment.model_validate(found.experiment)
