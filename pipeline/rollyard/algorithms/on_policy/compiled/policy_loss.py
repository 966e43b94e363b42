"""The gradient of `ppo_loss` with respect to the actor's outputs, derived analytically."""

import math
from typing import Any

import numpy as np

from rollyard.algorithms.on_policy.engine import MAX_LOG_RATIO, Batch, Coefficients
from rollyard.kernels import kernel_inlined
from rollyard.nn.compiled.sampling import log_softmax
from rollyard.nn.distribution import HALF_LOG_TAU

# Places in the vector of diagnostics.
POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION, GRAD_NORM, EPOCHS = range(7)


@kernel_inlined
def differentiate_policy_loss(
    model: Any,
    outputs: np.ndarray,
    probabilities: np.ndarray,
    batch: Batch,
    rows: np.ndarray,
    share: float,
    coefficients: Coefficients,
    diagnostics: np.ndarray,
) -> None:
    """Overwrite the actor's outputs with the gradient of the loss with respect to them.

    `share` is the weight of one row in its minibatch. The gradient for `log_std` is added up too.
    `model` has `choices`, `log_std`, `precision` (1 / std) and `gradient`. `probabilities` is
    scratch.
    """
    choices, log_std = model.choices, model.log_std
    log_softmax(outputs, probabilities, choices, batch.inputs.masks, rows)
    num_choices, first_mean = len(choices), outputs.shape[1] - len(log_std)
    clip, bonus = coefficients.clip, coefficients.entropy_coef * share
    precision, gradient = model.precision, model.gradient
    loss = divergence = clipped = entropies = 0.0
    raw_actions = batch.raw_actions
    for row in range(len(rows)):
        source, log_prob, start = rows[row], 0.0, 0
        for choice in range(num_choices):
            log_prob += outputs[row, start + int(raw_actions[source, choice])]
            start += choices[choice]
        for i in range(len(log_std)):
            z = (raw_actions[source, num_choices + i] - outputs[row, first_mean + i]) * precision[i]
            log_prob -= 0.5 * z * z + log_std[i] + HALF_LOG_TAU

        advantage = batch.advantages[source]
        log_ratio = min(log_prob - batch.log_probs[source], MAX_LOG_RATIO)
        ratio = math.exp(log_ratio)
        clipped_ratio = min(max(ratio, 1 - clip), 1 + clip)
        gain, clipped_gain = ratio * advantage, clipped_ratio * advantage
        by_log_prob = -gain * share if gain <= clipped_gain and log_ratio < MAX_LOG_RATIO else 0.0
        loss -= min(gain, clipped_gain)
        divergence += ratio - 1 - log_ratio
        clipped += ratio != clipped_ratio

        start = 0
        for choice in range(num_choices):
            stop, entropy = start + choices[choice], 0.0
            for i in range(start, stop):
                entropy -= probabilities[row, i] * outputs[row, i]
            picked = start + int(raw_actions[source, choice])
            for i in range(start, stop):
                p, log_p = probabilities[row, i], outputs[row, i]
                outputs[row, i] = by_log_prob * ((i == picked) - p) + bonus * p * (log_p + entropy)
            entropies += entropy
            start = stop
        for i in range(len(log_std)):
            z = (raw_actions[source, num_choices + i] - outputs[row, first_mean + i]) * precision[i]
            outputs[row, first_mean + i] = by_log_prob * z * precision[i]
            gradient[i] += by_log_prob * (z * z - 1) - bonus
            entropies += log_std[i] + 0.5 + HALF_LOG_TAU
    diagnostics[POLICY_LOSS] += loss * share
    diagnostics[APPROX_KL] += divergence * share
    diagnostics[CLIP_FRACTION] += clipped * share
    diagnostics[ENTROPY] += entropies * share
