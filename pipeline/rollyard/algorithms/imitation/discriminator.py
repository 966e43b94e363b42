"""Telling the teacher's steps from the policy's. A step is paid for passing as the teacher's.

GAIL: Ho and Ermon (2016), arXiv:1606.03476. AIRL: Fu et al. (2018), arXiv:1710.11248.

A reward that is mostly positive pays for staying alive, and one that is mostly negative for ending
the episode, whatever the teacher did. So an episode that terminates goes on in an absorbing state,
which has a reward like any other (Kostrikov et al., 2019, arXiv:1809.02925).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from rollyard.algorithms.imitation.params import AIRLParams, GAILParams
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.inputs import OBSERVATION_CLIP
from rollyard.nn.adam import AdamState, adam_step
from rollyard.nn.network import flattened
from rollyard.nn.torso import DenseLayers
from rollyard.policy.numpy_networks import MlpNetwork
from rollyard.policy.reward import (
    LARGEST_REWARD,
    LearnedReward,
    action_features,
    steps_after_the_end,
)

_ACTIVATION = "relu"


class Transitions(NamedTuple):
    """Rows of steps. The next features of one that terminates are not read."""

    features: np.ndarray
    raw_actions: np.ndarray
    next_features: np.ndarray
    terminated: np.ndarray

    def at(self, rows: Any) -> "Transitions":
        return Transitions._make(part[rows] for part in self)

    def followed_by(self, other: "Transitions") -> "Transitions":
        return Transitions._make(map(np.concatenate, zip(self, other, strict=True)))


def absorbed_share(terminated: np.ndarray, gamma: float) -> float:
    """Of all the time that these steps stand for, the share spent in the absorbing state."""
    absorbed = float(terminated.mean()) * steps_after_the_end(gamma)
    return absorbed / (1 + absorbed)


def log_odds_of_the_end(teacher_share: float, policy_share: float) -> tuple[float, float]:
    """From the two absorbed shares: the best log odds there, and what all other steps' gain."""
    least = 1e-9
    absorbed = math.log((teacher_share + least) / (policy_share + least))
    others = math.log((1 - teacher_share) / (1 - policy_share))
    return min(max(absorbed, -LARGEST_REWARD), LARGEST_REWARD), others


class Discriminator:
    """GAIL's log odds are r(s, a). AIRL's are r(s) + gamma * h(s') - h(s) - log policy(a | s).

    There h takes up whatever is only a matter of getting somewhere, so that r is left with what
    the teacher wants, and still holds when the dynamics change. The policy is paid r alone. Shaping
    does not change the best policy, but a policy that could follow h would leave r untested.
    """

    def __init__(
        self,
        params: GAILParams,
        decoder: ActionDecoder,
        scales: tuple[np.ndarray, np.ndarray],
        log_probability: Callable[[Transitions], Tensor],
        rng: np.random.Generator,
    ) -> None:
        """`scales` are the mean and the deviation of the observation's features."""

        def mlp(inputs: int) -> DenseLayers:
            with torch.random.fork_rng(devices=[]):
                layers = DenseLayers([inputs, *params.discriminator_hidden, 1], _ACTIVATION)
            return layers.orthogonal(0.1, rng)

        self._params, self._decoder, self._log_probability = params, decoder, log_probability
        self.scales, width = scales, len(scales[0])
        self._sees_actions = not isinstance(params, AIRLParams) or params.reward_sees_actions
        self._reward = mlp(width + self._sees_actions * decoder.num_outputs)
        self._shaping = mlp(width) if isinstance(params, AIRLParams) else None
        self._parameters = list(
            nn.ModuleList(filter(None, [self._reward, self._shaping])).parameters()
        )
        self._weights = flattened(self._parameters)
        self._adam = AdamState.fresh(self._weights)

    def update(self, teachers: Transitions, learners: Transitions) -> dict[str, float]:
        """One gradient step, on as many of each."""
        steps, half = teachers.followed_by(learners), len(teachers.features)
        inputs = [each.requires_grad_() for each in self._inputs(steps)]
        log_odds = self._log_odds(steps, *inputs)
        loss = (softplus(-log_odds[:half]).mean() + softplus(log_odds[half:]).mean()) / 2
        # A few demonstrations are soon learned by heart. This keeps the reward smooth between them.
        gradients = torch.autograd.grad(
            log_odds.sum(), inputs, create_graph=True, materialize_grads=True
        )
        penalty = torch.cat(gradients, dim=1).square().sum(dim=1).mean()
        self._adam.differentiate(loss + self._params.gradient_penalty * penalty, self._parameters)
        adam_step(self._weights, self._adam, self._params.discriminator_lr, math.inf)
        is_right = torch.cat([log_odds[:half] > 0, log_odds[half:] < 0])
        return {
            "update/discriminator_loss": loss.item(),
            "update/discriminator_accuracy": is_right.float().mean().item(),
        }

    def exported(self, shift: float, after_the_end: float) -> LearnedReward:
        """r, plus `shift`."""
        tensors = {
            f"layers.{index}.{kind}": getattr(layer, kind).detach().numpy().copy()
            for index, layer in enumerate(self._reward.linears)
            for kind in ("weight", "bias")
        }
        tensors[f"layers.{len(self._reward.linears) - 1}.bias"] += np.float32(shift)
        sizes = [self._reward.linears[0].in_features, *self._params.discriminator_hidden, 1]
        action_columns = 0, sizes[0] - len(self.scales[0])
        tensors |= {
            "observation_mean": np.pad(self.scales[0], action_columns),
            "observation_std": np.pad(self.scales[1], action_columns, constant_values=1),
            "log_std": np.zeros(0, np.float32),
        }
        network = MlpNetwork(tensors, sizes, _ACTIVATION, OBSERVATION_CLIP)
        return LearnedReward(network, self._sees_actions, after_the_end)

    def get_state(self) -> dict[str, Any]:
        return self._adam.get_state() | {"weights": self._weights.numpy(), "scales": self.scales}

    def set_state(self, state: dict[str, Any]) -> None:
        self._adam.set_state(state)
        self._weights.copy_(torch.tensor(state["weights"]))
        self.scales = state["scales"]

    def _inputs(self, steps: Transitions) -> list[Tensor]:
        """The observations, the actions and the next observations."""
        mean, std = self.scales
        actions = action_features(self._decoder, steps.raw_actions)
        parts = (steps.features - mean) / std, actions, (steps.next_features - mean) / std
        return [torch.from_numpy(each.clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)) for each in parts]

    def _log_odds(self, steps: Transitions, now: Tensor, actions: Tensor, then: Tensor) -> Tensor:
        log_odds: Tensor = self._reward(torch.cat([now, actions], 1) if self._sees_actions else now)
        if self._shaping is None:
            return log_odds[:, 0]
        goes_on = torch.from_numpy(~steps.terminated)[:, None]
        log_odds = (
            log_odds + self._params.gamma * goes_on * self._shaping(then) - self._shaping(now)
        )
        return log_odds[:, 0] - self._log_probability(steps)
