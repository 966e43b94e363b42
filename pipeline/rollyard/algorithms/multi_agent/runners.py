"""Samplers as Ray actors."""

from rollyard.algorithms.multi_agent.sampler import Sampler
from rollyard.config.schema import Experiment
from rollyard.sampling.actors import Actors

_IF_LOST = "An env runner was lost. The env may have crashed or hung, or its node has gone."


class RemoteSamplers(Actors):
    def __init__(self, experiment: Experiment) -> None:
        count, total = experiment.resources.env_runners, experiment.num_envs
        shares = [range(i * total // count, (i + 1) * total // count) for i in range(count)]
        arguments = [(experiment, envs, worker) for worker, envs in enumerate(shares, 1)]
        super().__init__(Sampler, arguments, _IF_LOST)
