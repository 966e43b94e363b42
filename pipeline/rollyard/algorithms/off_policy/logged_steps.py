"""A dataset as rollouts, to fill the replay buffer before training."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from rollyard.algorithms.off_policy.params import ReplayParams
from rollyard.data.reading import Dataset
from rollyard.environment.spaces.inputs import Inputs
from rollyard.sampling.collector import tally
from rollyard.sampling.rollout import Rollout


def rollouts_of(
    dataset: Dataset, params: ReplayParams, options: int, frames: int, is_masked: bool
) -> Iterator[Rollout]:
    """An equal part of the dataset for each env's ring.

    A log has no masks. So where the env has them, only the logged action counts as allowed.
    """
    size, sums = len(dataset.rewards), np.zeros((1, 3))
    rows, masks = np.arange(size), np.ones((size, options), bool)
    if is_masked:
        masks = np.arange(options) == dataset.decisions
    starts = np.maximum.accumulate(np.where(np.roll(dataset.ends, 1), rows, 0))
    real = dataset.has_next | dataset.terminated
    has_final = dataset.ends & real & (params.her | ~dataset.terminated)

    def stacks(at: np.ndarray, has_stepped: bool = False) -> Inputs:
        """What the policy would be shown at those rows, or after their steps."""
        sources = np.maximum(at[:, None] - np.arange(frames)[::-1], starts[at, None])
        features, allowed = dataset.features[sources], masks[at]
        if has_stepped:
            features = np.hstack([features[:, 1:], dataset.next_features[at, None]])
            allowed = masks[np.minimum(at + 1, size - 1)] | dataset.ends[at, None]
        features = features.reshape(len(at), frames * dataset.features.shape[1])
        return Inputs(features, np.zeros((len(at), 0), np.uint8), allowed, features[:, :0].copy())

    for start, stop in pairwise(
        size * env // params.num_envs for env in range(params.num_envs + 1)
    ):
        if not len(part := rows[start:stop]):
            continue
        rollout = Rollout.blank(stacks(part[:1]), dataset.decisions.shape[1], len(part))
        rollout.inputs.put((slice(-1), 0), stacks(part))
        rollout.inputs.put(-1, stacks(part[-1:], has_stepped=True))
        rollout.decisions[:, 0] = dataset.decisions[part]
        rollout.rewards[:, 0], rollout.real[:, 0] = dataset.rewards[part], real[part]
        rollout.terminated[:, 0] = dataset.terminated[part]
        rollout.truncated[:, 0] = (dataset.ends & ~dataset.terminated)[part]
        tally(rollout, sums, params.gamma, params.clip_rewards or math.inf)
        rollout.truncated[~rollout.real] = False
        yield rollout._replace(final_inputs=stacks(part[has_final[part]], has_stepped=True))
