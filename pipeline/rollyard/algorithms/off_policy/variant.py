"""What sets the algorithms apart, in the form that both engines read."""

from typing import NamedTuple

# What the acting MLP gives.
ACTION_VALUES = 0  # DQN and Rainbow
LOGITS = 1  # SAC with a discrete action
DETERMINISTIC = 2  # DDPG and TD3: the action before its tanh
GAUSSIAN = 3  # SAC: the means of that, and then its log standard deviations

# Places in an engine's `diagnostics`, which describe the latest minibatch.
VALUE_LOSS, Q_MEAN, POLICY_LOSS, ENTROPY, GRAD_NORM = range(5)


class Variant(NamedTuple):
    """A field that an algorithm lacks has the value at which it does nothing."""

    kind: int
    critics: int = 0  # beside the acting MLP
    double_q: bool = False
    dueling: bool = False
    noisy: bool = False
    atoms: int = 1  # of the critics, where there are some
    value_limit: float = 10.0
    critic_norm: bool = False
    unit_weights: bool = False
    noise_std: float = 0.0
    saturation_cost: float = 0.0
    target_noise: float = 0.0
    target_noise_clip: float = 0.0
    policy_delay: int = 1
    initial_alpha: float = 1.0
    # For a discrete action, as a share of the largest entropy that a step's mask allows.
    target_entropy: float = 0.0
