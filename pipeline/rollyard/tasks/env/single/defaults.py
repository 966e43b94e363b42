"""The defaults that follow from the env. They are chosen once, and stored with the run."""

from rollyard.config.changes import changed, searched
from rollyard.config.schema import Experiment
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.batch.vector import VectorBatch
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


def with_critic_group(experiment: Experiment, envs: EnvBatch) -> Experiment:
    """In Isaac Lab's convention, the group `critic` has what no real sensor would measure."""
    groups = {field.path[0] for field in envs.encoder.fields if field.path}
    is_simulator = isinstance(envs, VectorBatch) and envs.is_simulator
    if experiment.policy.critic_only or not (is_simulator and groups >= {"policy", "critic"}):
        return experiment
    return changed(experiment, {"policy.critic_only": ["critic"]}, "the env's group named critic")


def _chosen(experiment: Experiment, envs: EnvBatch) -> dict[str, object]:
    defaults = env_spec_of(experiment).defaults_on(experiment, envs)
    return {key: value for key, value in defaults.items() if key in experiment.undecided}
