"""Runs on disk, gathered by their settings so that those varied only in seed are one group."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rollyard.config.goals import Objective
from rollyard.config.objects import without_folders
from rollyard.config.schema import Experiment, dotted
from rollyard.config.secrets import redact_dotted
from rollyard.core.errors import InputError
from rollyard.core.scores import Score, value_of
from rollyard.environment.source import EnvSource
from rollyard.storage import migrations, trials
from rollyard.storage.provenance import Provenance, listed, provenance_of, short_name
from rollyard.storage.run_folder import RunFolder, runs_under
from rollyard.storage.trials import value_text

# These decide where a run is kept, not what it learns.
_INCIDENTAL = {
    *("name", "seed", "storage", "tracking_uri", "search", "preset", "info_metrics", "tags"),
    "tensorboard",
}
_TASK = (
    *("env", "runtime_env.env_vars", "wrappers", "max_episode_steps", "evaluation.max_steps"),
    *("objective.maximize", "objective.minimize", "objective.subject_to"),
)

# Scores a run's policy again, and also returns the settings that it was then scored on.
Rescore = Callable[[RunFolder], tuple[Score, Experiment]]


@dataclass
class SeedGroup:
    """Runs that differ only in their seed."""

    settings: dict[str, Any]  # dotted
    task: list[Any]  # what it is scored on
    objective: Objective
    runs: dict[int, RunFolder] = field(default_factory=dict)  # by seed
    scores: dict[int, float | None] = field(default_factory=dict)
    reported: dict[int, Score] = field(default_factory=dict)  # the whole scores, where needed
    files: dict[str, str] = field(default_factory=dict)  # digests of code and data, by path
    env_files: set[str] = field(default_factory=set)

    def has_task_of(self, other: "SeedGroup") -> bool:
        return self.task == other.task and not self._changed(other) & self.env_files

    def has_game_of(self, other: "SeedGroup") -> bool:
        """Whether the env is the same, whoever they were scored against."""
        count = 1 + len(_TASK)
        return self.task[:count] == other.task[:count] and not self._changed(other) & self.env_files

    def is_like(self, other: "SeedGroup") -> bool:
        is_set_alike = (self.settings, self.task) == (other.settings, other.task)
        return is_set_alike and not self._changed(other)

    def _changed(self, other: "SeedGroup") -> set[str]:
        """The files that both used and that differ. Another seed may read other files."""
        return {
            name for name, digest in self.files.items() if other.files.get(name, digest) != digest
        }


def gather(
    folders: Sequence[Path], rescore: Rescore | None = None
) -> tuple[list[SeedGroup], list[str]]:
    """The groups in the order that they were first named, and warnings."""
    groups: list[SeedGroup] = []
    warnings, seen = [], set()
    versions: dict[str, set[str]] = {}
    for run in (run for folder in folders for run in _runs_in(folder.expanduser())):
        if (path := run.path.resolve()) in seen:
            continue
        seen.add(path)
        end, experiment = run.end() or {}, run.experiment()
        has_failed = end.get("outcome") == trials.FAILED  # in training, and not before it
        if not (has_failed or "result" in end):
            warnings.append(f"{run.path} has not trained to its end, and is left out.")
            continue
        kept = provenance_of(run)
        alone = _empty_group(run, experiment, kept)
        value = end.get("value", end.get("result", {}).get("score", {}).get("return_mean"))
        if rescore is not None and has_failed:
            warnings.append(
                f"{run.path} has failed, so it cannot be scored again, and is left out."
            )
            continue
        is_plain = experiment.objective.is_the_return and experiment.env is not None
        score = None if has_failed or is_plain else run.score()
        if rescore is not None:
            score, scored_on = rescore(run)
            value = None if score.objective and score.objective.broken else value_of(score)
            # Every policy plays the env's files as they are now.
            task = _empty_group(run, scored_on, kept).task
            alone = replace(alone, task=task, objective=scored_on.objective, env_files=set())
            alone.settings["evaluation.episodes"] = scored_on.evaluation.episodes
        if score is not None and score.objective is not None and score.objective.broken:
            warnings.append(
                f"{run.path} scores {value_of(score):.4g} but counts as failed, since it breaks a "
                f"constraint: {'; '.join(score.objective.broken)}."
            )
        group = next((each for each in groups if each.is_like(alone)), alone)
        if group is alone:
            groups.append(group)
        group.files |= alone.files
        group.env_files |= alone.env_files
        if kept is not None and kept.changed:
            warnings.append(f"{run.path} was resumed after {listed(run, kept.changed)} changed.")
        if kept is not None and kept.changed_in_run:
            warnings.append(
                f"{listed(run, kept.changed_in_run)} changed while {run.path} ran, and is not "
                "compared."
            )
        if kept is None and experiment.env and not EnvSource.of(experiment).is_standard:
            warnings.append(f"{run.path} has no record of its code, so a change would not show.")
        for name, version in (kept.versions if kept else run.manifest()["versions"]).items():
            versions.setdefault(name, set()).add(version)
        if group.scores.get(experiment.seed) is not None:
            earlier = group.runs[experiment.seed].path
            warnings.append(f"{run.path} has the settings and seed of {earlier}, and is left out.")
            continue
        group.runs[experiment.seed] = run
        group.scores[experiment.seed] = value
        if score is not None:
            group.reported[experiment.seed] = score
    if mixed := [f"{name} {' and '.join(sorted(v))}" for name, v in versions.items() if len(v) > 1]:
        warnings.append(f"These runs had different versions: {'; '.join(mixed)}.")
    return groups, warnings


def _empty_group(run: RunFolder, experiment: Experiment, kept: Provenance | None) -> SeedGroup:
    values = without_folders(experiment.model_dump(exclude=_INCIDENTAL))
    settings = dotted(values, values.keys() - {"schedule"})
    del settings["evaluation.env_config"], settings["evaluation.scenarios"]
    del settings["evaluation.grid"]
    if settings["resources.env_copies"] == "any":  # as it is where the probe finds no limit
        settings["resources.env_copies"] = None
    if kept is None:
        settings |= migrations.SETTINGS_WITHOUT_PROVENANCE
    if (pickled := Path(experiment.env or "")).suffix == ".pkl" and pickled.is_file():
        # An env from Python: each run has a copy, and two of one name may differ.
        digest = hashlib.sha256(pickled.read_bytes()).hexdigest()[:6]
        settings["env"] = f"{run.manifest().get('env')} ({digest})"
    task = [experiment.scored_env_config, *(settings[key] for key in _TASK)]
    if experiment.meta is not None:  # its score adds up that many episodes
        task.append(experiment.meta.episodes)
    if experiment.agents is not None:
        task += [settings[key] for key in ("evaluation.opponent", "agents.fixed", "agents.sides")]
    if experiment.env is None:
        task.append(experiment.evaluation.dataset or experiment.dataset)
        task += [experiment.spec.measure, settings["reward"]]
    kept = kept or Provenance()
    return SeedGroup(
        settings, task, experiment.objective, files=kept.digests, env_files=set(kept.env_files)
    )


def differences(groups: Sequence[SeedGroup]) -> dict[str, list[Any]]:
    """The keys and files in which the groups differ, with each one's value or digest."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    values = {key: [group.settings.get(key) for group in groups] for key in keys}
    varied = redact_dotted(
        {k: each for k, each in values.items() if len(set(map(value_text, each))) > 1}
    )
    for name in dict.fromkeys(name for group in groups for name in group.files):
        digests = [group.files.get(name) for group in groups]
        if len(set(digests) - {None}) > 1:
            varied[f"file.{short_name(Path.cwd(), name)}"] = [each and each[:8] for each in digests]
    return varied


def _runs_in(folder: Path) -> Iterator[RunFolder]:
    """A sweep stands for its confirming runs, and any other folder for the runs under it."""
    run = RunFolder(folder)
    if not run.manifest_file.is_file():
        runs = runs_under(folder) if folder.is_dir() else []
        if not runs:
            raise InputError(
                f"There is no run in {folder}. Give the folders that `rollyard train` or "
                "`rollyard tune` printed."
            )
        for each in runs:
            yield from _runs_in(each.path)
    elif run.kind == "train":
        yield run
    else:
        names = (run.end() or {}).get("result", {}).get("runs")
        yield from [run] if names is None else (run.trial(name) for name in names)
