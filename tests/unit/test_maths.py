import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rollyard.algorithms.on_policy.advantages import explained_variance, generalized_advantages
from rollyard.algorithms.on_policy.engine import Coefficients
from rollyard.algorithms.on_policy.minibatches import (
    minibatch_bounds,
    sequence_starts,
    shuffled_rows,
)
from rollyard.algorithms.on_policy.torch_engine import ppo_loss
from rollyard.config.params import scheduled
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.nn.compiled.mlp import tanh
from rollyard.nn.compiled.sampling import ActionSampler, sample
from rollyard.nn.distribution import ActionDistribution
from rollyard.nn.network import InputTensors
from rollyard.nn.normalizers import RunningMoments
from rollyard.sampling.noise import draw_noise
from tests.known_envs import Endless
from tests.workbench import Workbench


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        # The errors are 1, 3 and 4; the second is 1 if its future does not count.
        (False, False, [1 + 0.25 * (3 + 0.25 * 4), 3 + 0.25 * 4, 4]),
        (False, True, [1 + 0.25 * 3, 3, 4]),
        (True, False, [1 + 0.25 * 1, 1, 4]),
        (True, True, [1 + 0.25 * 1, 1, 4]),
    ],
)
def test_advantages_worked_by_hand(terminated, truncated, expected):
    def column(values, dtype):
        return np.array(values, dtype).reshape(3, 1)

    advantages = generalized_advantages(
        column([1, 3, 4], float),
        column([1, 2, 3], np.float32),
        column([2, 4, 6], np.float32),
        column([0, terminated, 0], bool),
        column([0, truncated, 0], bool),
        0.5,
        0.5,
    )
    assert advantages.ravel().tolist() == expected


def test_the_clipped_loss_worked_by_hand():
    network = Workbench(Endless).network
    network.weights.zero_()  # both actions have probability one half, and the value is zero
    ratios, advantages = torch.tensor([2, 2, 0.5, 0.5, 1.1]), torch.tensor([1.0, -1, 1, -1, 1])
    inputs, starts = InputTensors.of(network.encoder.blank(5, 2)), np.ones(5, bool)
    raw_actions, log_probs, targets = torch.zeros(5, 1), (0.5 / ratios).log(), torch.full((5,), 3.0)
    coefficients = Coefficients(0, 0.2, 0.1, 0.5, math.inf, math.inf)
    loss, diagnostics = ppo_loss(
        network, inputs, starts, raw_actions, log_probs, advantages, targets, coefficients
    )
    policy_loss = -(1.2 - 2 + 0.5 - 0.8 + 1.1) / 5
    kl = (1.1 - math.log(1.1)) / 5
    assert diagnostics.tolist() == pytest.approx([policy_loss, 9, math.log(2), kl, 0.8], abs=1e-6)
    assert loss.item() == pytest.approx(policy_loss + 4.5 - 0.1 * math.log(2))


def test_the_distribution_agrees_with_torchs_and_samples_as_it_says():
    decoder = ActionDecoder(spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]))
    outputs = torch.tensor([[0.0, 1.0, -1.0, 0.3]]).expand(20_000, -1)
    ours = ActionDistribution(outputs, torch.tensor([-0.5]), [3], torch.ones(1, 3, dtype=bool))
    choice = torch.distributions.Categorical(logits=outputs[0, :3])
    normal = torch.distributions.Normal(0.3, math.exp(-0.5))
    noise = draw_noise(np.random.default_rng(0), decoder, 20_000)
    drawn, log_probs = torch.empty(20_000, 2), torch.empty(20_000)
    given = outputs.numpy().copy(), np.float32([[-0.5]]), np.ones((20_000, 3), bool), noise
    sample(ActionSampler.of(decoder, 20_000), 0, *given, drawn.numpy(), log_probs.numpy())
    expected = choice.log_prob(drawn[:, 0]) + normal.log_prob(drawn[:, 1])
    torch.testing.assert_close(ours.log_prob(drawn), expected)
    torch.testing.assert_close(log_probs, expected)
    torch.testing.assert_close(ours.mean_entropy(), choice.entropy() + normal.entropy())
    np.testing.assert_allclose(drawn[:, 0].long().bincount() / 20_000, choice.probs, atol=0.01)
    assert (drawn[:, 1].mean(), drawn[:, 1].std()) == pytest.approx((0.3, math.exp(-0.5)), abs=0.01)


@given(st.lists(st.integers(1, 50), min_size=2, max_size=6), st.sampled_from([0, 1e6]))
def test_running_moments_equal_those_of_all_the_rows(sizes, centre):
    rng = np.random.default_rng(sizes)
    parts = [rng.normal(centre + shift, 2, (size, 3)) for shift, size in enumerate(sizes)]
    moments = RunningMoments.empty(3)
    for part in parts:
        moments.add(part)
    rows = np.concatenate(parts)
    np.testing.assert_allclose(moments.mean, rows.mean(0))
    np.testing.assert_allclose(moments.std(), rows.std(0))
    np.testing.assert_allclose(moments.root_mean_square(), np.sqrt(np.square(rows).mean(0)))


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("share", [0.001, 0.02, 0.2])
def test_a_feature_that_is_mostly_zero_is_scaled_by_its_other_values(unit, share):
    rng = np.random.default_rng(0)
    dense = unit * rng.standard_normal(100_000)
    rare = unit * rng.choice([-1, 1], len(dense)) * (rng.random(len(dense)) < share)
    moments = RunningMoments.empty(2)
    for part in np.array_split(np.stack([dense, rare], axis=1), 7):
        moments.add(part)
    np.testing.assert_allclose(moments.scale(), [dense.std(), unit / math.sqrt(2)], rtol=0.01)


def test_the_moments_of_a_wide_table_are_those_of_each_column():
    rng = np.random.default_rng(0)
    rows = rng.normal(np.arange(1300), 2, (40, 1300)) * (rng.random((40, 1300)) < 0.7)
    moments = RunningMoments.of(rows)
    assert moments.count == 40
    np.testing.assert_allclose(moments.mean, rows.mean(0), atol=1e-9)
    np.testing.assert_allclose(moments.variance, rows.var(0))
    np.testing.assert_allclose(moments.zero_share, (rows == 0).mean(0))


def test_what_never_varied_is_not_blown_up():
    moments = RunningMoments.empty(2)
    for _ in range(3):
        moments.add(np.tile(np.float32([0.1, 0]), (7, 1)))
    assert moments.std().tolist() == moments.scale().tolist() == [1, 1]
    assert moments.root_mean_square().tolist() == pytest.approx([0.1, 1])


@given(st.integers(1, 500), st.integers(1, 600))
def test_minibatches_cover_the_batch_evenly(rows, size):
    sizes = np.diff(minibatch_bounds(rows, size))
    assert (sizes.sum(), len(sizes)) == (rows, math.ceil(rows / size))
    assert sizes.max() <= min(size, sizes.min() + 1)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("constant", [2, 2, 2, 2]), ("linear", [2, 4 / 3, 0, 0]), ("cosine", [2, 1.5, 0, 0])],
)
def test_schedules(shape, expected):
    assert [scheduled(2, shape, at) for at in (0, 1 / 3, 1, 1.5)] == pytest.approx(expected)


def test_explained_variance():
    assert (explained_variance(0, 4), explained_variance(1, 4)) == (1, 0.75)
    assert math.isnan(explained_variance(1, 0))


def test_the_compiled_tanh_is_within_a_millionth():
    points = np.float32([*np.linspace(-12, 12, 4001), 1e-20, 1e30, -np.inf])
    np.testing.assert_allclose([tanh(x) for x in points], np.tanh(points), atol=1e-6, rtol=0)
    assert math.isnan(tanh(np.float32("nan")))


def test_shuffling_keeps_sequences_whole_and_leaves_out_resets():
    lengths = np.array([[4, 5, 6, 7, 1, 2], [1, 2, 0, 1, 2, 3]]).T
    starts = sequence_starts(lengths, longest=3)
    orders = {
        tuple(shuffled_rows(np.random.default_rng(seed), lengths > 0, starts)) for seed in range(20)
    }
    assert len(orders) > 10
    for order in map(np.array, orders):
        sequences = np.split(order, starts.ravel()[order].nonzero()[0][1:])
        assert sorted(map(list, sequences)) == [[0, 2, 4], [1, 3], [6], [7, 9, 11], [8, 10]]
