"""From an experiment to the loop of a `NetworkLearner`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from rollyard.config.schema import Experiment
from rollyard.environment.source import EnvSource
from rollyard.nn.network import Network
from rollyard.nn.placement import should_act_on_gpu
from rollyard.sampling.collector import Collector
from rollyard.sampling.device_play import lives_on
from rollyard.sampling.sampler import EnvSampler, Sampler
from rollyard.seeds import Episodes, seed_global_generators
from rollyard.training.learner import LearnerSettings, NetworkLearner
from rollyard.training.loop import Loop
from rollyard.training.multipliers import Multipliers

CPU = torch.device("cpu")
Closable = TypeVar("Closable", bound=Any)


@contextlib.contextmanager
def closed_on_failure(resource: Closable) -> Iterator[Closable]:
    try:
        yield resource
    except BaseException:
        resource.close()
        raise


@dataclass(frozen=True)
class SamplerRecipe:
    """All that a process needs to sample for a learner of that class."""

    learner_class: type[NetworkLearner]
    settings: LearnerSettings[Any]
    source: EnvSource
    takes_tensors: bool = False  # whether all that reads a rollout can read one on a GPU

    def open(self, share: range, worker: int = 0, device: torch.device = CPU) -> EnvSampler:
        """`device` is the learner's. Only a network that is faster there acts there."""
        settings, kind = self.settings, self.learner_class
        seed_global_generators(settings.seed, Episodes.TRAINING, worker)
        source = replace(self.source, worker_index=worker)
        with closed_on_failure(source.training_batch(len(share))) as envs:
            network = kind.new_network((envs.encoder.space, envs.decoder.space), settings)
            stays = self.takes_tensors and lives_on(envs, device)
            if stays or should_act_on_gpu(settings.policy, envs.encoder):
                network.move_to(device)
            actor = kind.new_actor(network, envs.size, settings)
            params = settings.params
            collector = Collector(
                envs, actor, settings.seed, share.start, params.keeps_infos, stays
            )
            return EnvSampler(collector, params, settings.budget, worker, settings.bounds)


def open_sampler(
    recipe: SamplerRecipe, experiment: Experiment, device: torch.device, overlaps: bool = False
) -> Sampler:
    """In this process, or with `resources.env_runners` in others."""
    resources = experiment.resources
    if not resources.env_runners:
        return recipe.open(range(experiment.num_envs), 0, device)
    from rollyard.training.env_runners import RemoteSampler, RunnerSettings  # imports Ray

    recipe = replace(recipe, source=replace(recipe.source, num_workers=resources.env_runners))
    overlaps_until = experiment.steps if overlaps else 0
    settings = RunnerSettings(resources.restarts, resources.learners, overlaps_until)
    return RemoteSampler.start(recipe.open, experiment.num_envs, resources, settings)


def network_to_train(recipe: SamplerRecipe, sampler: Sampler, device: torch.device) -> Network:
    """The sampler's own network if that is on the learner's device, which saves every copy."""
    if isinstance(sampler, EnvSampler) and sampler.network.weights.device.type == device.type:
        sampler.needs_weights = False
        return sampler.network
    return recipe.learner_class.new_network(sampler.describe(), recipe.settings).move_to(device)


def build_loop(
    experiment: Experiment,
    learner_class: type[NetworkLearner],
    device: torch.device,
    source: EnvSource | None = None,
) -> Loop:
    settings = LearnerSettings.of(experiment)
    recipe = SamplerRecipe(learner_class, settings, source or EnvSource.for_training(experiment))
    with closed_on_failure(open_sampler(recipe, experiment, device)) as sampler:
        learner = learner_class(network_to_train(recipe, sampler, device), settings)
        return Loop(sampler, learner, multipliers=Multipliers.of(experiment))
