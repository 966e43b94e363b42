"""What an algorithm for one agent in an env declares, beyond any algorithm's spec."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from rollyard.config.spec import AlgorithmSpec
from rollyard.core.records import Refusal
from rollyard.tasks.env.settings import ONE_AGENT

if TYPE_CHECKING:
    from rollyard.config.schema import Experiment
    from rollyard.environment.batch.base import EnvBatch
    from rollyard.environment.multi_agent.batch import Group
    from rollyard.environment.spaces.actions import ActionDecoder

ONE_CHOICE, CHOICES = "one discrete action", "several discrete actions"
CONTINUOUS, MIXED = "continuous actions", "discrete and continuous actions together"
ANY_ACTIONS = ONE_CHOICE, CHOICES, CONTINUOUS, MIXED
_FLOAT, _ARRAY = 4, 128  # bytes


@dataclass(frozen=True, kw_only=True)
class EnvAlgorithmSpec(AlgorithmSpec):
    """Where a method takes `envs`, that is a batch of the user's env that has taken a step.

    Attributes:
        actions: the kinds of action space that it takes.
        collects_experience: whether it learns from `params.num_envs` copies of the env.
        learns_its_reward: whether it trains on a reward of its own, in place of the env's.
    """

    actions: tuple[str, ...] = ANY_ACTIONS
    takes_images: bool = False
    collects_experience: bool = True
    learns_its_reward: bool = False

    task = ONE_AGENT

    @property
    def needs_dataset(self) -> bool:
        return "dataset" in self.uses and not self.collects_experience

    def why_it_cannot_learn(self, experiment: Experiment, envs: EnvBatch) -> str | None:
        """A reason to follow this algorithm's name, or None. `experiment` may name another one."""
        if (actions := kind_of_actions(envs.decoder)) not in self.actions:
            return f"takes {' or '.join(self.actions)}, and this env has {actions}"
        if envs.encoder.images and not self.takes_images:
            return "takes no images"
        if envs.encoder.sets and "policy.sets" not in self.uses:
            return f"takes no sets or graphs, such as {envs.encoder.sets[0].name}"
        return None

    def defaults_on(self, experiment: Experiment, envs: EnvBatch) -> dict[str, Any]:
        """Values for any of `follow_the_env`. Only those that are `undecided` are taken."""
        return {}

    def check_on(self, experiment: Experiment, envs: EnvBatch) -> list[str]:
        """Raise an `InputError` if these settings cannot train on the env. Returns notices."""
        return []

    def memory_needs(self, experiment: Experiment, envs: EnvBatch) -> dict[str, int]:
        """Lower bounds in bytes, by the settings that decide them."""
        return {}


def kind_of_actions(decoder: ActionDecoder) -> str:
    if not decoder.num_continuous:
        return ONE_CHOICE if decoder.size == 1 else CHOICES
    return MIXED if decoder.num_options else CONTINUOUS


def refusals_to_squash(algorithm: str, decoder: ActionDecoder) -> list[str]:
    """For an algorithm that squashes its actions into their bounds."""
    if not (unbounded := ", ".join(decoder.unbounded_fields())):
        return []
    return [
        Refusal(
            f"algorithm: {algorithm} squashes its actions into their bounds, and {unbounded} has "
            "none of a usable size, so it would never leave a range of 2. Declare the bounds that "
            "it needs in the action space, or use ppo."
        )
    ]


def observation_bytes(envs: EnvBatch | Group) -> int:
    """A set counts as one item, since only playing shows how many it has."""
    sets = sum(_ARRAY + _FLOAT * table.num_columns for table in envs.encoder.tables)
    return _FLOAT * envs.encoder.num_features + envs.encoder.num_pixels + sets


def rollout_memory(experiment: Experiment, envs: EnvBatch, batch_size: int) -> dict[str, int]:
    rows = experiment.policy.frames * min(batch_size, experiment.steps)
    return {"params.num_envs and params.rollout_steps": rows * observation_bytes(envs)}


def network_memory(experiment: Experiment, envs: EnvBatch | Group, networks: int) -> dict[str, int]:
    """The memory that it takes to train that many MLPs of the shape `policy.hidden`."""
    policy = experiment.policy
    inputs = 0 if policy.custom else policy.frames * envs.encoder.num_features
    sizes = [inputs, *policy.hidden, envs.decoder.num_outputs]
    weights = sum(before * after for before, after in pairwise(sizes))
    # The weights, their gradients and Adam's two moments, unless those are on a GPU.
    copies = 1 if experiment.resources.gpus else 4
    return {"policy.hidden": _FLOAT * weights * networks * copies}
