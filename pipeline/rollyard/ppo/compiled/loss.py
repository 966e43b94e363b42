"""The derivatives of ppo/loss.py, worked by hand. A property test holds the two together."""

import math

import numpy as np

from rollyard.kernels import kernel
from rollyard.ppo.distribution import HALF_LOG_TAU
from rollyard.ppo.engine import MAX_LOG_RATIO, Batch, Coefficients
from rollyard.ppo.sampling import log_softmax

# Places in the vector of diagnostics.
POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION, GRAD_NORM, EPOCHS = range(7)


@kernel
def policy_slopes(
    outputs: np.ndarray,
    probabilities: np.ndarray,
    choices: np.ndarray,
    log_std: np.ndarray,
    batch: Batch,
    rows: np.ndarray,
    share: float,
    coefficients: Coefficients,
    gradient: np.ndarray,
    diagnostics: np.ndarray,
) -> None:
    """Overwrite the actor's `outputs` with the loss's derivative by them.

    `share` is the weight of one row in its minibatch. The derivative by `log_std`, which leads
    the flat vector, is added to `gradient`. `probabilities` is scratch.
    """
    log_softmax(outputs, probabilities, choices, batch.inputs.masks, rows)
    num_choices, first_mean = len(choices), outputs.shape[1] - len(log_std)
    clip, bonus = coefficients.clip, coefficients.entropy_coef * share
    precision = np.empty(len(log_std))
    for i in range(len(log_std)):
        precision[i] = math.exp(-log_std[i])
    decisions = batch.decisions
    for row in range(len(rows)):
        source, log_prob, start = rows[row], 0.0, 0
        for choice in range(num_choices):
            log_prob += outputs[row, start + int(decisions[source, choice])]
            start += choices[choice]
        for i in range(len(log_std)):
            z = (decisions[source, num_choices + i] - outputs[row, first_mean + i]) * precision[i]
            log_prob -= 0.5 * z * z + log_std[i] + HALF_LOG_TAU

        advantage = batch.advantages[source]
        log_ratio = min(log_prob - batch.log_probs[source], MAX_LOG_RATIO)
        ratio = math.exp(log_ratio)
        clipped_ratio = min(max(ratio, 1 - clip), 1 + clip)
        gain, clipped_gain = ratio * advantage, clipped_ratio * advantage
        by_log_prob = -gain * share if gain <= clipped_gain and log_ratio < MAX_LOG_RATIO else 0.0
        diagnostics[POLICY_LOSS] -= min(gain, clipped_gain) * share
        diagnostics[APPROX_KL] += (ratio - 1 - log_ratio) * share
        diagnostics[CLIP_FRACTION] += (ratio != clipped_ratio) * share

        start = 0
        for choice in range(num_choices):
            stop, entropy = start + choices[choice], 0.0
            for i in range(start, stop):
                entropy -= probabilities[row, i] * outputs[row, i]
            picked = start + int(decisions[source, choice])
            for i in range(start, stop):
                p, log_p = probabilities[row, i], outputs[row, i]
                outputs[row, i] = by_log_prob * ((i == picked) - p) + bonus * p * (log_p + entropy)
            diagnostics[ENTROPY] += entropy * share
            start = stop
        for i in range(len(log_std)):
            z = (decisions[source, num_choices + i] - outputs[row, first_mean + i]) * precision[i]
            outputs[row, first_mean + i] = by_log_prob * z * precision[i]
            gradient[i] += by_log_prob * (z * z - 1) - bonus
            diagnostics[ENTROPY] += (log_std[i] + 0.5 + HALF_LOG_TAU) * share


@kernel
def value_slopes(
    values: np.ndarray,
    targets: np.ndarray,
    rows: np.ndarray,
    share: float,
    value_coef: float,
    diagnostics: np.ndarray,
) -> None:
    """Overwrite the critic's `values` with the loss's derivative by them."""
    for row in range(len(rows)):
        error = values[row, 0] - targets[rows[row]]
        diagnostics[VALUE_LOSS] += error * error * share
        values[row, 0] = 2 * value_coef * share * error
