"""A dataset as rollouts, to fill the replay buffer before training."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from rollyard.algorithms.off_policy.params import ReplayParams
from rollyard.data.dataset import OfflineDataset
from rollyard.environment.spaces.inputs import Inputs
from rollyard.sampling.collector import tally
from rollyard.sampling.rollout import Rollout


def rollouts_of(
    dataset: OfflineDataset, params: ReplayParams, options: int, frames: int, is_masked: bool
) -> Iterator[Rollout]:
    """An equal part of the dataset for each env's ring.

    Where the env has masks and the logs have none, only the logged action counts as allowed.
    """
    size = len(dataset.rewards)
    rows, masks = np.arange(size), np.ones((size, options), bool)
    if is_masked:
        masks = dataset.masks if dataset.masks.size else np.arange(options) == dataset.raw_actions
    ends, terminated = dataset.breaks(), dataset.has_no_future()
    starts = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
    has_final = ends & (params.her | ~terminated)

    def stacks(at: np.ndarray, has_stepped: bool = False) -> Inputs:
        """What the policy would be shown at those rows, or after their steps."""
        sources = np.maximum(at[:, None] - np.arange(frames)[::-1], starts[at, None])
        features, allowed = dataset.features[sources], masks[at]
        if has_stepped:
            features = np.hstack([features[:, 1:], dataset.next_features[at, None]])
            later = masks[np.minimum(at + 1, size - 1)] | ends[at, None]
            allowed = np.where(dataset.has_next[at, None], later, allowed)
        features = features.reshape(len(at), frames * dataset.features.shape[1])
        none = features[:, :0].copy()
        return Inputs(features, none.astype(np.uint8), allowed, none, none)

    # A ring that starts inside an episode first gets the rows that hold its older frames, and
    # draws none of those. It would draw an episode's first row, so it then takes all that episode.
    cuts = [size * env // params.num_envs for env in range(params.num_envs)]
    cuts = [int(starts[cut]) if cut - starts[cut] < frames else cut for cut in cuts]
    for start, stop in pairwise([*cuts, size]):
        if start == stop:
            continue
        part = rows[max(start - frames + 1, starts[start]) : stop]
        rollout = Rollout.blank(stacks(part[:1]), dataset.raw_actions.shape[1], len(part))
        rollout.inputs.put((slice(-1), 0), stacks(part))
        rollout.inputs.put(-1, stacks(part[-1:], has_stepped=True))
        rollout.raw_actions[:, 0] = dataset.raw_actions[part]
        rollout.rewards[:, 0] = dataset.rewards[part]
        rollout.terminated[:, 0] = terminated[part]
        rollout.truncated[:, 0] = (ends & ~terminated)[part]
        earlier = dataset.rewards[starts[start] : part[0]]
        limit = params.reward_limit
        discounted = earlier.clip(-limit, limit) @ params.gamma ** np.arange(len(earlier))[::-1]
        tally(rollout, np.array([[earlier.sum(), discounted, len(earlier)]]), params.gamma, limit)
        yield rollout._replace(final_inputs=stacks(part[has_final[part]], has_stepped=True))
