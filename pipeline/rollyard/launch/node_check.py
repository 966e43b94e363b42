"""Looking at a cluster from its own nodes, before any of them trains."""

import glob
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollyard.config.places import hub_dataset, local_path, split_file_reference
from rollyard.config.schema import Experiment, wrapper_parts
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import InputError
from rollyard.core.records import Checked, Plan
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder


def check_from_nodes(run: RunFolder, experiment: Experiment) -> Experiment:
    """Check each node, and return the adjusted experiment. A node lost meanwhile is skipped."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    task = ray.remote(num_cpus=0, max_retries=0)(_inspect_node)
    replies = [task.options(scheduling_strategy=at).remote(run.path, experiment) for at in pinned]
    cut_off = []
    for node, reply in zip(nodes, replies, strict=True):
        where = f"the node {node['NodeManagerAddress']}"
        try:
            sees_run, missing = ray.get(reply)
        except (ray.exceptions.RuntimeEnvSetupError, ray.exceptions.RayTaskError) as error:
            reason = scrub(str(error), known_secrets(experiment.model_dump()))[-2000:]
            raise InputError(f"runtime_env: {where} cannot be set up:\n{reason}") from None
        except ray.exceptions.RayError:
            continue
        if missing:
            raise InputError(
                f"{missing[0]}: {where} has no such file. Only what lies under the folder where "
                "the command started is sent, less what .gitignore and .rayignore name."
            )
        if not sees_run:
            cut_off.append(where)
    if cut_off and not run.manifest().get("address"):
        run.notify(
            f"storage: {cut_off[0]} cannot see {run.storage}. Checkpoints come back through Ray, "
            "so the run is whole, but only on the disk of the node that runs this command. To "
            "outlive that node, set storage to a shared folder or to s3://..."
        )
    return _preflight_on_a_node(run, experiment) if experiment.runtime_env.pip else experiment


def _inspect_node(folder: Path, experiment: Experiment) -> tuple[bool, list[str]]:
    """Whether this node sees the run's folder, and the files of the experiment that it lacks."""
    references = [experiment.env, *experiment.own_code]
    references += [wrapper_parts(wrapper)[0] for wrapper in experiment.wrappers]
    files = {each: split_file_reference(each) for each in references if each}
    missing = [each for each, parts in files.items() if parts and not parts[0].is_file()]
    missing += [run for run in experiment.other_runs if not local_path(run).exists()]
    datasets = [each for each in experiment.datasets if not each.startswith("minari:")]
    paths = [each for each in datasets if not (experiment.model and hub_dataset(each))]
    missing += [each for each in paths if not _matches_anything(local_path(each))]
    try:
        return RunFolder(folder).manifest_file.is_file(), missing
    except OSError:
        return False, missing


def _matches_anything(path: Path) -> bool:
    return path.exists() or any(glob.iglob(str(path), recursive=True))  # noqa: PTH207


def _preflight_on_a_node(run: RunFolder, experiment: Experiment) -> Experiment:
    """The env's own packages are installed only on the nodes."""
    from rollyard.launch.resuming import plan_for_stored, store_findings

    try:
        checked = ray.get(ray.remote(_check).remote(run.experiment(), plan_for_stored(run)))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    for subject, text in checked.notices.items():
        run.append(journal.notice(text) | {"subject": subject})
    store_findings(run, checked)
    return Experiment.model_validate(checked.experiment)


def _check(experiment: Experiment, plan: Plan) -> Checked:
    return experiment.task().check(plan)
