"""Whether an algorithm can learn a given env on this machine, and if not, which can."""

from rollyard.config.registry import ALGORITHMS
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.environment.batch.base import EnvBatch
from rollyard.tasks.env.single.spec import EnvAlgorithmSpec


def require_fit(experiment: Experiment, envs: EnvBatch) -> list[str]:
    """`envs` is a plain batch that has taken a step. Returns notices."""
    spec = env_spec_of(experiment)
    if reason := spec.why_it_cannot_learn(experiment, envs):
        fitting = [
            other
            for other in ALGORITHMS.values()
            if isinstance(other, EnvAlgorithmSpec)
            and not other.why_it_cannot_learn(experiment, envs)
        ]
        text = ", ".join(other.name for other in fitting if not other.needs_dataset)
        if offline := [other.name for other in fitting if other.needs_dataset]:
            text += f"; and with a dataset, {', '.join(offline)}"
        raise InputError(f"algorithm: {spec.name} {reason}. These fit this env: {text}.")
    return spec.check_on(experiment, envs)


def env_spec_of(experiment: Experiment) -> EnvAlgorithmSpec:
    if not isinstance(experiment.spec, EnvAlgorithmSpec):
        raise InputError(
            f"algorithm: {experiment.algorithm} is not for an env with one agent. Leave it out."
        )
    return experiment.spec
