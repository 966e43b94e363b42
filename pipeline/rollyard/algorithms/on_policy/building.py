"""The loop of an on-policy experiment, whose checkpoints RLlib's `from_checkpoint` opens too."""

import functools
import json
import operator
import pickle
import pkgutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from rollyard.algorithms.on_policy.learned_reward import RecoveredReward
from rollyard.algorithms.on_policy.learner import OnPolicyLearner
from rollyard.config.conflicts import given_among
from rollyard.config.loading import to_yaml
from rollyard.config.schema import Experiment, RuntimeEnv
from rollyard.environment.source import EnvSource
from rollyard.sampling.sampler import Sampler
from rollyard.tasks.env.single.other_runs import policy_with_reward
from rollyard.training.building import (
    SamplerRecipe,
    closed_on_failure,
    network_to_train,
    open_sampler,
)
from rollyard.training.learner import Learner, LearnerSettings
from rollyard.training.loop import Loop, RewardStep
from rollyard.training.multipliers import Multipliers
from rollyard.training.state import FORMAT_VERSION

METADATA_FILE, VERSION_KEY = "rllib_checkpoint.json", "rollyard_format_version"


class OnPolicyLoop(Loop):
    """A checkpoint also names RLlib's class and config, without importing RLlib."""

    def __init__(
        self, experiment: Experiment, learner_class: type[OnPolicyLearner], device: torch.device
    ) -> None:
        settings = LearnerSettings.of(experiment)
        # Other learners and a learned reward read a rollout as numpy arrays.
        readers = given_among(experiment, ["resources.learners", "reward_from", "dataset"])
        source = EnvSource.for_training(experiment)
        recipe = SamplerRecipe(learner_class, settings, source, takes_tensors=not readers)
        # These two may hold secrets, and RLlib's config has no use for them.
        public = {"runtime_env": RuntimeEnv(), "tracking_uri": None}
        self._experiment = experiment.model_copy(update=public)
        sampler = open_sampler(recipe, experiment, device, settings.params.overlap_sampling)
        with closed_on_failure(sampler):
            reward_steps: list[RewardStep] = []
            if experiment.reward_from is not None:
                policy = policy_with_reward(experiment.reward_from)
                reward_steps.append(RecoveredReward(policy._reward, sampler.describe(), settings))
            if experiment.resources.learners:
                learner = _learner_group(experiment, learner_class, sampler)
            else:
                learner = learner_class(network_to_train(recipe, sampler, device), settings)
        super().__init__(sampler, learner, reward_steps, Multipliers.of(experiment))

    def save(self, folder: Path) -> None:
        super().save(folder)
        for name, content in self._files_for_rllib.items():
            (folder / name).write_bytes(content)

    @functools.cached_property
    def _files_for_rllib(self) -> dict[str, bytes]:
        """Made once, since the YAML takes longer than all the rest of a small checkpoint."""
        config = _Call("rollyard.rllib.config:config_from_yaml", to_yaml(self._experiment))
        constructor = {
            "class": _Named("rollyard.rllib:PPO"),
            "ctor_args_and_kwargs": ((config,), {}),
        }
        metadata = {
            "checkpoint_version": "2.1",  # of RLlib's layout
            "ray_version": version("ray"),
            VERSION_KEY: FORMAT_VERSION,
        }
        return {
            "class_and_ctor_args.pkl": pickle.dumps(constructor),
            METADATA_FILE: json.dumps(metadata).encode(),
        }


def _learner_group(
    experiment: Experiment, learner_class: type[OnPolicyLearner], sampler: Sampler
) -> Learner:
    # These import Ray.
    from rollyard.algorithms.on_policy.learner_group import LearnerGroup, Replica
    from rollyard.training.rendezvous import start_learners

    spaces, settings = sampler.describe(), LearnerSettings.of(experiment)
    network = learner_class.new_network(spaces, settings)
    make_replica = functools.partial(Replica.build, learner_class, spaces, settings)
    pool = start_learners(make_replica, experiment.resources)
    return LearnerGroup(pool, network, experiment.algorithm)


@dataclass(frozen=True)
class _Named:
    """A stand-in that unpickles as the object of that name, which pickling then need not import."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


@dataclass(frozen=True)
class _Call:
    """A stand-in that unpickles as what the named function returns for the argument."""

    function: str
    argument: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (_Named(self.function), self.argument)
