import numpy as np
import pytest

from rollyard.algorithms.rllib_builtin.replay import Replay, Steps


def stretch(first, length, terminated):
    """Step i sees i, and is paid i."""
    numbers, following = np.arange(first, first + length, dtype=np.float32), np.arange(length)[::-1]
    return Steps(
        numbers, numbers, numbers, numbers + 1, (following == 0) & terminated, following.clip(0, 1)
    )


def test_several_steps_as_one_stop_at_the_end_of_their_stretch_and_wrap_around():
    replay = Replay(6)
    replay.add(stretch(1, 4, terminated=True))
    replay.add(stretch(10, 4, terminated=False))  # over steps 1 and 2
    steps, lengths = replay.spans(np.array([2, 3, 4, 0]), 3, gamma=0.5)
    assert steps.features.tolist() == [3, 4, 10, 12]
    assert steps.rewards.tolist() == [3 + 4 / 2, 4, 10 + 11 / 2 + 12 / 4, 12 + 13 / 2]
    assert steps.next_features.tolist() == [5, 5, 13, 14]
    assert (steps.terminated.tolist(), lengths.tolist()) == (
        [True, True, False, False],
        [2, 1, 3, 2],
    )
    assert replay.newest(10**6)[0].tolist() == [3, 4, 10, 11, 12, 13]


def test_rows_are_drawn_by_their_errors_and_weighted_against_that():
    replay = Replay(10)
    replay.add(stretch(0, 2, terminated=False))
    replay.note_errors(np.arange(2), np.array([1, -(3 ** (1 / 0.6))]))
    rows, weights = replay.sample((1, 10_000), True, np.random.default_rng(0))
    assert rows.mean() == pytest.approx(0.75, abs=0.02)
    assert (weights[rows == 0].min(), weights[rows == 1].max()) == pytest.approx((1, 3**-0.4))
    rows, weights = replay.sample((1, 10_000), False, np.random.default_rng(0))
    assert (rows.mean(), weights.min()) == pytest.approx((0.5, 1), abs=0.02)


def test_an_episode_runs_on_into_its_next_rollout_unless_that_has_been_overwritten():
    replay = Replay(6)
    for episode, first in (("a", 1), ("b", 10), ("a", 3)):
        replay.extend_episode(episode, stretch(first, 2, terminated=False), has_ended=False)
    steps, lengths = replay.spans(np.array([0, 2]), 4, gamma=1)
    assert (steps.rewards.tolist(), lengths.tolist()) == ([1 + 2 + 3 + 4, 10 + 11], [4, 2])
    replay.extend_episode("c", stretch(20, 4, terminated=False), has_ended=True)
    replay.extend_episode("b", stretch(12, 1, terminated=False), has_ended=True)
    assert replay.spans(np.array([3]), 4, gamma=1)[0].rewards.tolist() == [23]
