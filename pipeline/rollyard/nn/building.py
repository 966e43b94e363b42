"""From the spaces and the `policy` settings to a network."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from gymnasium import Space
from torch import nn

from rollyard.config.schema import PolicySettings
from rollyard.core.errors import InputError, user_traceback
from rollyard.environment.loading.constructors import Factory
from rollyard.environment.loading.references import find_callable
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.masks import observes_mask
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.nn.actor_critic import ActorCritic, AnyActorCritic
from rollyard.nn.custom import RLModuleNetwork, is_rl_module
from rollyard.nn.network import Network
from rollyard.nn.sources import read_sources
from rollyard.nn.value_heads import SCALAR, ValueHead
from rollyard.seeds import Draws, Episodes, generator, global_generators_seeded

AnyNetwork = TypeVar("AnyNetwork", bound=Network)


def build_network(
    observation_space: Space[Any],
    action_space: Space[Any],
    settings: PolicySettings,
    seed: int,
    normalized: bool = True,
    value_head: ValueHead = SCALAR,
) -> AnyActorCritic:
    kind = actor_critic_kind(seed, value_head)
    return build_as(kind, observation_space, action_space, settings, seed, normalized)


def actor_critic_kind(seed: int, value_head: ValueHead = SCALAR) -> Callable[..., AnyActorCritic]:
    """For `build_as`. A user's RLModule brings its own heads."""

    def actor_critic(*parts: Any) -> AnyActorCritic:
        if is_rl_module(parts[-1]):
            return RLModuleNetwork(*parts)
        rng = generator(seed, Draws.WEIGHTS)
        return ActorCritic(*parts, rng=rng, value_head=value_head)  # type: ignore[misc]

    return actor_critic


def build_as(
    kind: Callable[..., AnyNetwork],
    observation_space: Space[Any],
    action_space: Space[Any],
    settings: PolicySettings,
    seed: int,
    normalized: bool,
) -> AnyNetwork:
    """`kind` takes the arguments of an `EncoderNetwork`.

    The same seed gives the same weights, and torch's global generator is left as it was.
    """
    decoder = ActionDecoder(action_space, settings.huge_bound)
    parts = ObservationEncoder(observation_space), decoder, settings, normalized
    with torch.random.fork_rng(devices=[]), global_generators_seeded(seed, Episodes.TRAINING):
        torch.default_generator.manual_seed(int(generator(seed, Draws.TRUNK).integers(2**63)))
        if settings.custom is None:
            return kind(*parts, None)
        factory = find_callable(settings.custom, "policy.custom")
        try:
            module = _construct(factory, observation_space, action_space, settings.custom_config)
            _keep_every_tensor(module)
            network = kind(*parts, module)
        except InputError:
            raise
        except Exception as error:
            text = f"policy.custom: {settings.custom} failed:\n{user_traceback(error)}"
            if is_rl_module(factory) and observes_mask(observation_space):
                text += "\nRollyard applies masks itself, so no module is needed for that."
            raise InputError(text) from error
    network.sources, network.seed = read_sources(settings.custom), seed
    return network


def _keep_every_tensor(module: nn.Module) -> None:
    """Make every tensor a persistent buffer, so that it is saved, sent and moved to the GPU."""
    for part in module.modules():
        loose = {
            name: value
            for name, value in vars(part).items()
            if isinstance(value, torch.Tensor) and not value.requires_grad
        }
        for name in loose:
            delattr(part, name)
        for name, tensor in (dict(part.named_buffers(recurse=False)) | loose).items():
            part.register_buffer(name, tensor, persistent=True)


def _construct(
    factory: Factory,
    observation_space: Space[Any],
    action_space: Space[Any],
    config: dict[str, Any],
) -> nn.Module:
    spaces = {"observation_space": observation_space, "action_space": action_space}
    config = copy.deepcopy(config)
    if is_rl_module(factory):
        module = factory(**spaces, model_config=config)
    else:
        takes = inspect.signature(factory).parameters
        module = factory(
            **{name: space for name, space in spaces.items() if name in takes}, **config
        )
    if not isinstance(module, nn.Module):
        raise InputError(
            f"policy.custom: this gave a {type(module).__name__}. It must give a torch.nn.Module "
            "or a TorchRLModule."
        )
    return module
