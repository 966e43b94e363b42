"""Turning a network that is being trained into a policy."""

import numpy as np
import torch

from rollyard.core.errors import InputError
from rollyard.environment.spaces.privileged import seen_by_policy
from rollyard.nn.custom import example_inputs
from rollyard.nn.network import Network
from rollyard.policy.numpy_networks import MlpNetwork, mlp_named
from rollyard.policy.player import ExportedNetwork
from rollyard.policy.policy import SingleAgentPolicy
from rollyard.policy.pooling_network import PoolingNetwork
from rollyard.policy.torch_network import ABOUT_THE_ENV, TorchNetwork


def export_actor(
    network: Network, env_steps: int, masked: bool, algorithm: str = "ppo"
) -> SingleAgentPolicy:
    """A frozen copy of the actor and its normaliser."""
    critic_only = network.settings.critic_only
    spaces = seen_by_policy(network.encoder.space, critic_only), network.decoder.space
    tensors = network.without_privileged(network.exported_arrays())

    def policy_of(exported: ExportedNetwork) -> SingleAgentPolicy:
        huge_bound = network.decoder.huge_bound
        policy = SingleAgentPolicy(
            *spaces, exported, masked, algorithm, env_steps, huge_bound=huge_bound
        )
        policy.critic_only = tuple(critic_only)
        return policy

    if network.is_plain_mlp:
        return policy_of(_in_numpy(network, tensors))
    if network.has_only_mlps:
        shape = network.settings.model_dump(exclude=ABOUT_THE_ENV)
        return policy_of(PoolingNetwork(spaces, tensors, shape, network.normalized, network.head))
    custom, files = network.sources or (None, {})
    settings = network.settings.model_copy(
        update={"custom": custom, "critic_only": []}
    ).model_dump()
    try:
        exported = TorchNetwork(
            spaces, tensors, files, settings, network.normalized, network.seed, network.head
        )
    except InputError as error:
        raise InputError(
            f"{error}\nA saved policy builds this network from a copy of its source, with no data "
            "files beside it. Let it skip a file that is missing: its tensors are saved anyway."
        ) from None
    if custom is not None:
        _require_same(network, exported)
    return policy_of(exported)


@torch.no_grad()
def _require_same(network: Network, exported: TorchNetwork) -> None:
    inputs, rng = example_inputs(network, 8), torch.Generator().manual_seed(0)
    noise = torch.randn(inputs.features.shape, generator=rng)
    inputs.features.copy_(network.observation_mean + network.observation_std * noise)
    inputs.pixels.random_(generator=rng)
    with exported.running():
        copied, _ = exported.module.outputs(exported.module.embed(inputs)[0])
    if not torch.allclose(network.outputs(network.embed(inputs)[0])[0], copied, 1e-4, 1e-6):
        raise InputError(
            "policy.custom: a saved copy of this network gives other outputs. It must draw nothing "
            "at random in `forward`, and keep what it draws at the start in a tensor."
        )


def _in_numpy(network: Network, arrays: dict[str, np.ndarray]) -> MlpNetwork:
    tensors = {name: array for name, array in arrays.items() if not name.startswith("pixel_")}
    settings, clip = network.settings, network.observation_clip if network.normalized else None
    return mlp_named(
        "actor.", tensors, settings.activation, clip, frames=settings.frames, head=network.head
    )
