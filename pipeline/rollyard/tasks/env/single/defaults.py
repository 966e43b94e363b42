"""The defaults that follow from the env. They are chosen once, and stored with the run."""

from rollyard.config.changes import changed, searched
from rollyard.config.schema import Experiment
from rollyard.environment.batch.base import EnvBatch
from rollyard.tasks.env.single.fit import env_spec_of


def with_defaults_from(experiment: Experiment, envs: EnvBatch) -> Experiment:
    """`experiment` with nothing left undecided, also for the algorithms that it searches."""
    if not (undecided := experiment.undecided):
        return experiment
    experiment = changed(experiment, _chosen(experiment, envs), "env")
    for name in (experiment.search or {}).get("per_algorithm", ()):
        prefix = f"search.per_algorithm.{name}."
        if own := [key.removeprefix(prefix) for key in undecided if key.startswith(prefix)]:
            start = searched(experiment, {"algorithm": name}, "search")
            chosen = _chosen(start.model_copy(update={"undecided": own}), envs)
            experiment = changed(experiment, {prefix + key: chosen[key] for key in chosen}, "env")
    return experiment.model_copy(update={"undecided": []})


def _chosen(experiment: Experiment, envs: EnvBatch) -> dict[str, object]:
    defaults = env_spec_of(experiment).defaults_on(experiment, envs)
    return {key: value for key, value in defaults.items() if key in experiment.undecided}
