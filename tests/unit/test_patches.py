import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.config.schema import PolicySettings
from rollyard.core.errors import InputError
from rollyard.nn.building import build_network
from rollyard.nn.compiled.patches import convolve_distinct_patches
from tests.trials import checked, experiment_of

shapes = st.sampled_from([(32, 32), (33, 35), (36, 32, 3), (3, 34, 34), (2, 32, 40, 2)])
first_layers = st.sampled_from([[3, 8, 4], [4, 4, 2], [2, 3, 2], [3, 3, 1], [2, 2, 4], [2, 6, 3]])
later_layers = st.lists(st.sampled_from([[5, 3, 2], [2, 2, 1], [3, 1, 1]]), max_size=2)


def sprites(shape, frames, convolutions, rows, noise=0.0):
    """A CNN, and images with a few stray pixels on a background."""
    policy = PolicySettings(frames=frames, convolutions=convolutions)
    network = build_network(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2), policy, 0)
    network.pixel_mean += 30
    rng, size = np.random.default_rng(rows), (rows, frames * np.prod(shape))
    is_stray = rng.random(size) < noise + 2 / size[1]
    pixels = np.where(is_stray, rng.integers(256, size=size), 77).astype(np.uint8)
    return network.vision[0], network.images(torch.from_numpy(pixels))[0]


def with_gradients(vision, outputs):
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    parameters = [each for layer in vision.convolutions for each in layer.parameters()]
    return [outputs, *torch.autograd.grad((outputs * weights).sum(), parameters)]


@settings(max_examples=40)
@given(shapes, st.integers(1, 3), first_layers, later_layers, st.integers(2, 9))
def test_distinct_patches_give_torchs_outputs_and_gradients(shape, frames, first, later, rows):
    vision, image = sprites(shape, frames, [first, *later], rows)
    ours = with_gradients(vision, convolve_distinct_patches(vision, image))
    for found, expected in zip(ours, with_gradients(vision, vision.convolve(image)), strict=True):
        assert found.shape == expected.shape
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-6


def test_a_busy_image_is_left_to_torch():
    vision, image = sprites((32, 32), 1, [[4, 4, 2]], 4, noise=0.5)
    expected, vision.shortcut = vision(image), convolve_distinct_patches
    assert convolve_distinct_patches(vision, image) is None
    assert torch.equal(vision(image), expected)


@pytest.mark.parametrize("shortcut", [None, convolve_distinct_patches])
def test_bfloat16_changes_only_the_rounding(shortcut):
    vision, image = sprites((32, 32), 2, [[8, 4, 2], [8, 3, 2]], 4)
    vision.shortcut = shortcut
    exact, vision.in_bfloat16 = with_gradients(vision, vision(image)), True
    for rounded, expected in zip(with_gradients(vision, vision(image)), exact, strict=True):
        assert rounded.dtype == torch.float32
        assert 0 < (rounded - expected).norm() < 0.1 * expected.norm()


def test_mixed_precision_without_a_cnn_is_refused():
    with pytest.raises(InputError, match="for the built-in CNN"):
        checked(experiment_of("CartPole-v1", **{"params.mixed_precision": True}))
