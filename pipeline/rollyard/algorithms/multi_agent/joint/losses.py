"""The losses of VDN, QMIX and MADDPG in torch, which the compiled gradients must equal."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, linear

from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.nn.distribution import MASKED_LOGIT
from rollyard.nn.network import flattened
from rollyard.nn.torso import DenseLayers

# It keeps MADDPG's outputs from growing until the tanh or the softmax passes no gradient.
OUTPUT_PENALTY = 1e-3


class TeamBatch(NamedTuple):
    """Arrays or tensors. A list has an entry for each policy, with [steps * its agents] rows."""

    inputs: list[Any]
    raw_actions: list[Any]
    acting: Any  # [steps, agents]: 1 or 0
    context: Any  # [steps, width]
    rewards: Any  # [steps] for a common reward, and otherwise [steps, agents]
    discounts: Any
    next_inputs: list[Any]
    next_acting: Any
    next_context: Any


class Central(nn.Module):
    """The MLP that sees the whole game: QMIX's hypernetwork, or MADDPG's critic of each agent."""

    def __init__(self, sizes: list[int], activation: str, device: torch.device) -> None:
        super().__init__()
        self.layers = DenseLayers(sizes, activation)
        self.to(device)
        self.weights = flattened(list(self.parameters()))


class Networks(NamedTuple):
    policies: list[ReplayNetwork]
    central: Central | None  # VDN has none


def mixed(values: Tensor, central: Central | None, context: Tensor) -> Tensor:
    """The team's value from its agents' [steps, agents] values.

    VDN adds them up (Sunehag et al., 2018, arXiv:1706.05296). QMIX passes them through two layers
    whose weights depend on the state (Rashid et al., 2018, arXiv:1803.11485). No weight is
    negative, so each agent's best action is also the best for the team.
    """
    if central is None:
        return values.sum(dim=1)
    made, agents = central.layers(context), values.shape[1]
    rows = made[:, :-1].unflatten(1, (agents + 2, -1))
    first_weights, bias, second_weights = rows[:, :agents].abs(), rows[:, -2], rows[:, -1].abs()
    hidden = elu((values[:, :, None] * first_weights).sum(dim=1) + bias)
    total: Tensor = (hidden * second_weights).sum(dim=1) + made[:, -1]
    return total


def team_value_loss(online: Networks, target: Networks, batch: TeamBatch) -> tuple[Tensor, Tensor]:
    """The squared TD error of the team's value with double Q-learning, and the mean value."""
    steps, later, taken = len(batch.discounts), [], []
    for index, (network, slow) in enumerate(zip(online.policies, target.policies, strict=True)):
        reached = batch.next_inputs[index]
        with torch.no_grad():
            best = (
                _outputs(network, reached).where(reached.masks, -math.inf).argmax(1, keepdim=True)
            )
            later.append(_outputs(slow, reached).gather(1, best).view(steps, -1))
        values = _outputs(network, batch.inputs[index])
        taken.append(values.gather(1, batch.raw_actions[index].long()).view(steps, -1))
    with torch.no_grad():
        future = mixed(torch.cat(later, 1) * batch.next_acting, target.central, batch.next_context)
    total = mixed(torch.cat(taken, 1) * batch.acting, online.central, batch.context)
    return (total - batch.rewards - batch.discounts * future).square().mean(), total.mean()


def critic_loss(online: Networks, target: Networks, batch: TeamBatch) -> tuple[Tensor, Tensor]:
    """MADDPG (Lowe et al., 2017, arXiv:1706.02275): each agent's value of everyone's actions."""
    assert online.central is not None
    assert target.central is not None
    with torch.no_grad():
        greedy = []
        for network, inputs in zip(target.policies, batch.next_inputs, strict=True):
            outputs = _outputs(network, inputs)
            is_discrete = network.decoder.num_options > 0
            greedy.append(_one_best(outputs, inputs.masks) if is_discrete else outputs.tanh())
        reached = torch.cat([batch.next_context, *_by_agent(greedy, batch.next_acting)], dim=1)
        wanted = batch.rewards + batch.discounts[:, None] * target.central.layers(reached)
    values = online.central.layers(torch.cat([batch.context, *_taken(online, batch)], dim=1))
    return (values - wanted).square().mean(), values.mean()


def actor_loss(online: Networks, batch: TeamBatch, gumbels: list[Tensor]) -> Tensor:
    """Minus each agent's value if it acted as it now would, and the others as they did.

    A discrete action is a sample whose gradient is that of the softmax (Jang et al., 2017).
    """
    assert online.central is not None
    own, penalty = [], batch.context.new_zeros(())
    for network, inputs, gumbel in zip(online.policies, batch.inputs, gumbels, strict=True):
        outputs = _outputs(network, inputs)
        penalty = penalty + OUTPUT_PENALTY * outputs.square().mean()
        if network.decoder.num_options:
            soft = (outputs + gumbel).where(inputs.masks, MASKED_LOGIT).softmax(dim=1)
            own.append(_one_best(outputs + gumbel, inputs.masks) + soft - soft.detach())
        else:
            own.append(outputs.tanh())
    taken, layers = _taken(online, batch), online.central.layers
    (weight, bias), *later = layers.terms
    # Only an agent's own columns of the first layer see its new action.
    before = linear(torch.cat([batch.context, *taken], dim=1), weight, bias)
    columns = weight[:, batch.context.shape[1] :].split([each.shape[1] for each in taken], dim=1)
    each = zip(_by_agent(own, batch.acting), taken, columns, strict=True)
    x = before + torch.stack([(new - old) @ part.T for new, old, part in each])
    activate = torch.tanh if layers.activation == "tanh" else torch.relu
    for weight, bias in later[:-1]:
        x = linear(activate(x), weight, bias)
    if later:  # and only its own row of the last layer gives its value
        values = torch.einsum("ash,ah->sa", activate(x), later[-1][0]) + later[-1][1]
    else:
        values = x.diagonal(dim1=0, dim2=2)
    loss: Tensor = penalty - (values * batch.acting).mean()
    return loss


def _outputs(network: ReplayNetwork, inputs: Any) -> Tensor:
    outputs: Tensor = network.actor(network.embed(inputs)[0])
    return outputs


def _one_best(scores: Tensor, masks: Tensor) -> Tensor:
    return _one_hot(scores.where(masks, -math.inf).argmax(dim=1, keepdim=True), scores.shape[1])


def _one_hot(column: Tensor, options: int) -> Tensor:
    return (column == torch.arange(options, device=column.device)).float()


def _taken(online: Networks, batch: TeamBatch) -> list[Tensor]:
    actions = []
    for network, raw_actions in zip(online.policies, batch.raw_actions, strict=True):
        options = network.decoder.num_options
        actions.append(_one_hot(raw_actions, options) if options else raw_actions)
    return _by_agent(actions, batch.acting)


def _by_agent(actions: list[Tensor], acting: Tensor) -> list[Tensor]:
    """From each policy's rows to a [steps, width] for each agent, with zeros where it is absent."""
    each = [own for rows in actions for own in rows.unflatten(0, (len(acting), -1)).unbind(1)]
    return [own * acting[:, agent, None] for agent, own in enumerate(each)]
