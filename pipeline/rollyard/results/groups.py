"""Runs on disk, gathered by their settings so that those differing only in seed are one group."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollyard.errors import InputError
from rollyard.experiment.schema import Experiment, dotted
from rollyard.experiment.secrets import redact_dotted
from rollyard.tracking import trials
from rollyard.tracking.run_folder import RunFolder, runs_under
from rollyard.tracking.trials import value_text

# These decide where a run is kept, not what it learns.
_INCIDENTAL = {"name", "seed", "storage", "tracking_uri", "search", "preset", "info_metrics"}
_TASK = ("env", "runtime_env.env_vars", "wrappers", "max_episode_steps", "evaluation.max_steps")


@dataclass
class Group:
    settings: dict[str, Any]  # dotted
    task: list[Any]  # what it is scored on
    runs: dict[int, RunFolder] = field(default_factory=dict)  # by seed
    scores: dict[int, float | None] = field(default_factory=dict)


def gather(folders: Sequence[Path]) -> tuple[list[Group], list[str]]:
    """The groups in the order that they were first named, and warnings."""
    groups: list[Group] = []
    warnings, seen = [], set()
    for run in (run for folder in folders for run in _runs_in(folder.expanduser())):
        if (path := run.path.resolve()) in seen:
            continue
        seen.add(path)
        end, experiment = run.end() or {}, run.experiment()
        has_failed = end.get("outcome") == trials.FAILED  # in training, and not before it
        if not (has_failed or "result" in end):
            warnings.append(f"{run.path} has not trained to its end, and is left out.")
            continue
        group = _empty_group(run, experiment)
        group = next(
            (g for g in groups if (g.settings, g.task) == (group.settings, group.task)), group
        )
        groups += [group] * (not group.runs)
        if group.scores.get(experiment.seed) is not None:
            earlier = group.runs[experiment.seed].path
            warnings.append(f"{run.path} has the settings and seed of {earlier}, and is left out.")
            continue
        group.runs[experiment.seed] = run
        group.scores[experiment.seed] = (
            None if has_failed else end["result"]["score"]["return_mean"]
        )
    return groups, warnings


def _empty_group(run: RunFolder, experiment: Experiment) -> Group:
    values = experiment.model_dump(exclude=_INCIDENTAL)
    settings = dotted(values, values.keys() - {"schedule"})
    scored_on = settings.pop("evaluation.env_config")
    if (pickled := Path(experiment.env)).suffix == ".pkl" and pickled.is_file():
        # An env from Python: each run has a copy, and two of one name may differ.
        digest = hashlib.sha256(pickled.read_bytes()).hexdigest()[:6]
        settings["env"] = f"{run.manifest().get('env')} ({digest})"
    config = experiment.env_config if scored_on is None else scored_on
    return Group(settings, [config, *(settings[key] for key in _TASK)])


def differences(groups: Sequence[Group]) -> dict[str, list[Any]]:
    """The keys in which the groups differ, with each group's value and no secret."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    values = {key: [group.settings.get(key) for group in groups] for key in keys}
    return redact_dotted(
        {k: each for k, each in values.items() if len(set(map(value_text, each))) > 1}
    )


def _runs_in(folder: Path) -> Iterator[RunFolder]:
    """A sweep stands for its confirming runs, and any other folder for the runs under it."""
    run = RunFolder(folder)
    if not run.manifest_file.is_file():
        found = runs_under(folder) if folder.is_dir() else []
        if not found:
            raise InputError(
                f"There is no run in {folder}. Give the folders that `rollyard train` or "
                "`rollyard tune` printed."
            )
        for each in found:
            yield from _runs_in(each.path)
    elif run.kind == "train":
        yield run
    else:
        names = (run.end() or {}).get("result", {}).get("runs")
        yield from [run] if names is None else (run.trial(name) for name in names)
