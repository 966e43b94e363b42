"""Sampling actions from the policy's distribution, for either engine."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rollyard.environment.spaces.scaling import Scaling
from rollyard.kernels import kernel, kernel_inlined
from rollyard.nn.distribution import HALF_LOG_TAU, MASKED_LOGIT

if TYPE_CHECKING:
    from rollyard.environment.spaces.actions import ActionDecoder


class ActionSampler(NamedTuple):
    choices: np.ndarray
    scaling: Scaling
    rows: np.ndarray  # 0, 1, ... for each env
    probabilities: np.ndarray  # scratch, [envs, options]
    values: np.ndarray  # [envs, actions]: what the envs are given

    @classmethod
    def of(cls, decoder: ActionDecoder, envs: int) -> ActionSampler:
        scratch = np.zeros((envs, decoder.num_options), np.float32)
        values = np.zeros((envs, decoder.size))
        return cls(decoder.choices, decoder.scaling, np.arange(envs), scratch, values)


@kernel
def sample(
    sampler: ActionSampler,
    first_env: int,
    outputs: np.ndarray,
    log_std: np.ndarray,
    masks: np.ndarray,
    noise: np.ndarray,
    raw_actions: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    """Sample from `ActionDistribution` for the envs from `first_env` on. Overwrites `outputs`.

    `log_std` is one row or one for each.
    """
    choices, _, rows, probabilities, _ = sampler
    log_softmax(outputs, probabilities, choices, masks, rows[first_env:])
    for row in range(len(outputs)):
        env, log_prob, start = first_env + row, 0.0, 0
        for choice in range(len(choices)):
            pick, below = 0, 0.0
            for option in range(choices[choice]):
                if masks[env, start + option] and below <= noise[env, choice]:
                    pick = option
                    below += probabilities[row, start + option]
            raw_actions[env, choice] = pick
            log_prob += outputs[row, start + pick]
            start += choices[choice]
        for i in range(log_std.shape[1]):
            z, log_deviation = noise[env, len(choices) + i], log_std[min(row, len(log_std) - 1), i]
            raw_actions[env, len(choices) + i] = (
                outputs[row, start + i] + math.exp(log_deviation) * z
            )
            log_prob -= 0.5 * z * z + log_deviation + HALF_LOG_TAU
        log_probs[env] = log_prob
        fill_values(sampler, raw_actions, env)


@kernel_inlined
def fill_values(sampler: ActionSampler, raw_actions: np.ndarray, env: int) -> None:
    """Equals `ActionDecoder.to_values`."""
    offset, scale, low, high, whole = sampler.scaling
    for i in range(len(offset)):
        value = min(max(offset[i] + scale[i] * raw_actions[env, i], low[i]), high[i])
        sampler.values[env, i] = np.rint(value) if whole[i] else value


@kernel
def log_softmax(
    outputs: np.ndarray,
    probabilities: np.ndarray,
    choices: np.ndarray,
    masks: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Turn each choice's masked logits into log-probs in place, and fill `probabilities`."""
    for row in range(len(outputs)):
        for i in range(masks.shape[1]):
            if not masks[rows[row], i]:
                outputs[row, i] = MASKED_LOGIT
        start = 0
        for options in choices:
            largest, total = outputs[row, start], np.float32(0)
            for i in range(start + 1, start + options):
                largest = max(largest, outputs[row, i])
            for i in range(start, start + options):
                outputs[row, i] -= largest
                probabilities[row, i] = math.exp(outputs[row, i])
                total += probabilities[row, i]
            log_total = math.log(total)
            for i in range(start, start + options):
                outputs[row, i] -= log_total
                probabilities[row, i] /= total
            start += options
