"""PPO's loss and its gradient steps in torch (Schulman et al., 2017, arXiv:1707.06347).

This engine runs on any device, and is the reference that the compiled engine must equal.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rollyard.algorithms.on_policy.engine import MAX_LOG_RATIO, Batch, Coefficients, Diagnostics
from rollyard.environment.spaces.inputs import Inputs
from rollyard.kernels import specialize
from rollyard.nn.actor_critic import AnyActorCritic
from rollyard.nn.adam import AdamState, adam_step
from rollyard.nn.compiled.patches import use_distinct_patches
from rollyard.nn.compiled.sampling import ActionSampler, sample
from rollyard.nn.devices import ONE_LEARNER, Learners
from rollyard.nn.network import InputTensors, Network, as_tensor

_KL = Diagnostics._fields.index("approx_kl")
_NUMBERS_AT_ONCE = 2**22


def rows_at_once(inputs: InputTensors) -> int:
    """A bound on the memory that a pass over a whole rollout takes."""
    tables = inputs.items.flat if isinstance(inputs.items, np.ndarray) else ()
    most_items = max((len(each) for each in tables if type(each) is np.ndarray), default=1)
    return max(1, _NUMBERS_AT_ONCE // max(sum(part.shape[1] for part in inputs), 256 * most_items))


def ppo_loss(
    network: AnyActorCritic,
    inputs: InputTensors,
    sequence_starts: np.ndarray,
    raw_actions: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    value_targets: Tensor,
    coefficients: Coefficients,
) -> tuple[Tensor, Tensor]:
    """The loss of one minibatch, and the first five `Diagnostics` as one tensor."""
    embedding, _ = network.embed(inputs, sequence_starts)
    distribution = network.distribution(embedding, inputs.masks)
    log_ratio = (distribution.log_prob(raw_actions) - old_log_probs).clamp(max=MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - coefficients.clip, 1 + coefficients.clip)

    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
    value_loss = network.value_head.losses(network.value_outputs(embedding), value_targets).mean()
    entropy = distribution.mean_entropy()
    loss = policy_loss + coefficients.value_coef * value_loss
    if coefficients.entropy_coef:
        loss = loss - coefficients.entropy_coef * entropy

    with torch.no_grad():
        approx_kl = (ratio - 1 - log_ratio).mean()
        clip_fraction = (ratio != clipped_ratio).float().mean()
        return loss, torch.stack([policy_loss, value_loss, entropy, approx_kl, clip_fraction])


class TorchActor:
    compiled_play = None

    def __init__(self, network: Network, num_envs: int) -> None:
        self.network, self._sampler = network, ActionSampler.of(network.decoder, num_envs)
        table = np.zeros((1, 1), np.float32)
        examples = table, table, table > 0, table, table, table[0]
        self._sample = specialize(sample, self._sampler, 0, *examples)
        self._device = network.weights.device
        if self._device.type == "cpu":
            use_distinct_patches(network)
        self._inputs: Inputs | None = None
        self._shown: list[InputTensors] = []  # on a GPU, each step's inputs in this rollout

    def start_rollout(self, rng: np.random.Generator, env_steps: int) -> None:
        self._shown = []

    def act(
        self, inputs: Inputs, noise: np.ndarray, raw_actions: np.ndarray, log_probs: np.ndarray
    ) -> np.ndarray:
        if self._device.type != "cpu":
            self._tensors = InputTensors.of(inputs, self._device)
            self._shown.append(self._tensors)
        elif inputs is not self._inputs:  # a collector writes each step into the same arrays
            self._inputs, self._tensors = inputs, InputTensors.of(inputs)
        with torch.set_grad_enabled(False):
            embedding, memory = self.network.embed(self._tensors)
            scores, log_deviations = self.network.outputs(embedding)
            outputs = np.array(scores.numpy(force=True), np.float32, order="C")
            log_std = np.array(log_deviations.numpy(force=True), np.float32, order="C", ndmin=2)
        self._sample(
            self._sampler, 0, outputs, log_std, inputs.masks, noise, raw_actions, log_probs
        )
        if inputs.memory.size:
            inputs.memory[:] = memory.numpy(force=True)
        return self._sampler.values

    def take_inputs_on_gpu(self, last: Inputs) -> InputTensors | None:
        """The rows of a rollout that ends in `last`, so that they are not sent again."""
        if not self._shown or self.network.encoder.sets:
            return None
        steps, self._shown = [*self._shown, InputTensors.of(last, self._device)], []
        return InputTensors._make(map(torch.cat, zip(*steps, strict=True)))


class TorchEngine:
    def __init__(
        self, network: AnyActorCritic, adam: AdamState, learners: Learners = ONE_LEARNER
    ) -> None:
        self.network, self.adam, self.learners = network, adam, learners
        self.device = network.weights.device
        if self.device.type == "cpu":
            use_distinct_patches(network)
        self._parameters = network.trained_parameters()

    def hold(self, inputs: Inputs) -> InputTensors:
        """Images stay bytes here too, and become floats one minibatch at a time."""
        return InputTensors.of(inputs, self.device)

    @torch.no_grad()
    def values(self, inputs: InputTensors) -> np.ndarray:
        rows = rows_at_once(inputs)
        blocks = (inputs.part(slice(at, at + rows)) for at in range(0, len(inputs.features), rows))
        values = [self.network.value(self.network.embed(block)[0]) for block in blocks]
        return torch.cat(values).numpy(force=True)

    def update(
        self, batch: Batch, order: np.ndarray, bounds: np.ndarray, coefficients: Coefficients
    ) -> Diagnostics:
        columns = [as_tensor(column, self.device) for column in batch[2:]]
        # A learner with no rows in a minibatch contributes these zeros, with a weight of zero.
        diagnostics = self.adam.gradient.new_zeros(Diagnostics._fields.index("grad_norm"))
        epochs = []
        for shuffled, on_device in zip(order, as_tensor(order, self.device), strict=True):
            minibatches, in_order = [], [column[on_device] for column in columns]
            for start, stop in pairwise(bounds.tolist()):
                if stop > start:
                    rows, starts = (
                        on_device[start:stop],
                        batch.sequence_starts[shuffled[start:stop]],
                    )
                    starts[0] = True  # the minibatch before may have cut a sequence in two
                    raw_actions, log_probs, advantages, targets = (
                        column[start:stop] for column in in_order
                    )
                    loss, diagnostics = ppo_loss(
                        self.network,
                        batch.inputs.at(rows),
                        starts,
                        raw_actions,
                        log_probs,
                        advantages,
                        targets,
                        coefficients,
                    )
                    self._differentiate(loss)
                if self.learners.size > 1:
                    diagnostics = self._average(diagnostics, stop - start)
                limit = coefficients.max_grad_norm
                norm = adam_step(self.network.weights, self.adam, coefficients.lr, limit)
                minibatches.append(torch.cat([diagnostics, norm[None]]))
            epochs.append(torch.stack(minibatches).mean(0))
            # Reading the KL waits for the device, so it is read only when there is a target.
            if coefficients.target_kl < math.inf and epochs[-1][_KL] > coefficients.target_kl:
                break
        return Diagnostics._make([*torch.stack(epochs).mean(0).tolist(), len(epochs)])

    def _differentiate(self, loss: torch.Tensor) -> None:
        self.adam.differentiate(loss, self._parameters)
        self.network.rejoin_recurrent_weights()

    def _average(self, diagnostics: torch.Tensor, rows: int) -> torch.Tensor:
        """The gradient and the diagnostics of the whole minibatch, in one exchange."""
        gradient = self.adam.gradient
        mean = self.learners.average(torch.cat([gradient, diagnostics]), rows)
        gradient.copy_(mean[: len(gradient)])
        return mean[len(gradient) :]
