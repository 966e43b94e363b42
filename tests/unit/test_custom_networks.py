import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollyard
from rollyard import InputError
from rollyard.config.schema import PolicySettings
from rollyard.environment.spaces.fields import image_layout
from rollyard.environment.spaces.inputs import History
from rollyard.nn.building import build_network
from rollyard.nn.custom import structured
from rollyard.nn.network import InputTensors
from tests.known_envs import Dial
from tests.tasks import Echo
from tests.unit.test_learning_tasks import ANSWERS, QUICK, replay, saved
from tests.workbench import Workbench

LOOKUP = {"custom": "tests.networks:Lookup", "custom_config": {"width": 8}}


def test_a_custom_module_learns_and_keeps_its_frozen_parts(tmp_path):
    bench = Workbench(lambda: Echo(*ANSWERS["nested"]), policy=LOOKUP, **QUICK)
    custom = bench.network.custom
    table, mix = custom.table.weight.clone(), custom.mix.weight.clone()
    bench.train(8000)
    assert not torch.equal(custom.table.weight, table)
    assert torch.equal(custom.mix.weight, mix)
    assert replay(saved(bench, tmp_path), Echo(*ANSWERS["nested"])) > 0.9


def test_whatever_a_module_drew_at_its_start_is_the_same_once_saved(tmp_path):
    bench = Workbench(Dial, seed=3, policy={"custom": "tests.networks:Fourier"}, **QUICK)
    bench.train(1000)
    inputs = bench.envs.inputs.at(slice(1))
    outputs, _ = bench.network.outputs(bench.network.embed(InputTensors.of(inputs))[0])
    assert saved(bench, tmp_path).act(inputs.features[0]) == pytest.approx(15 + 5 * outputs.item())


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((19, 19, 48), (1, 19, 19, 48)),
        ((48, 19, 19), (48, 19, 19, 1)),
        ((3, 20, 30), (3, 20, 30, 1)),
        ((4, 20, 30, 3), (4, 20, 30, 3)),
        ((7, 7, 3), None),
    ],
)
def test_the_axes_of_an_image_are_told_apart(shape, layout):
    assert image_layout(spaces.Box(0, 255, shape, np.uint8)) == layout


def test_a_snapshot_carries_all_that_a_custom_module_holds():
    space, settings = spaces.Discrete(3), PolicySettings(**LOOKUP)
    before = torch.get_rng_state()
    first, again, other = (build_network(space, space, settings, seed) for seed in (0, 0, 1))
    assert torch.equal(before, torch.get_rng_state())
    torch.testing.assert_close(first.state_dict(), again.state_dict())
    assert not torch.equal(first.custom.offset, other.custom.offset)
    other.load_snapshot(first.snapshot())
    torch.testing.assert_close(first.state_dict(), other.state_dict())


@pytest.mark.parametrize("frames", [1, 2])
def test_a_custom_module_is_given_the_observations_own_structure(frames):
    space = spaces.Dict(
        grid=spaces.Box(-9, 9, (2, 3)),
        parts=spaces.Tuple([spaces.MultiDiscrete([3, 2], start=[5, 0]), spaces.Text(4)]),
        view=spaces.Box(0, 255, (16, 17, 3), np.uint8),
    )
    space.seed(0)
    network = build_network(space, spaces.Discrete(2), PolicySettings(frames=frames), 0)
    latest, observation = network.encoder.blank(1, 2), space.sample()
    network.encoder.write(observation, latest.at(0))
    given = structured(network, InputTensors.of(History(latest, frames, 0).inputs))
    for tensor, expected in [
        (given["grid"], observation["grid"]),
        (given["parts"][0], observation["parts"][0] - [5, 0]),
        (given["view"], observation["view"] / 255),
    ]:
        stacked = expected if frames == 1 else np.stack([expected] * frames)
        np.testing.assert_allclose(tensor, stacked[None], rtol=1e-6)
        assert (tensor.shape, tensor.is_contiguous()) == (stacked[None].shape, True)
    assert (given["parts"][0].dtype, given["parts"][1]) == (torch.int64, None)


FILES = {
    "nets/__init__.py": "",
    "nets/trunk.py": """
from torch import nn
from .blocks import block
import widths

class Trunk(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.block = block(observation_space.shape[0], widths.WIDTH)

    def forward(self, observations):
        import gain
        return gain.GAIN * self.block(observations)
""",
    "nets/blocks.py": "from torch import nn\nblock = nn.Linear",
    "nets/unused.py": "raise RuntimeError",
    "gain.py": "GAIN = 0.5",
    "widths.py": "WIDTH = 12",
}


def test_a_custom_networks_source_travels_with_its_policy(tmp_path, monkeypatch):
    project, folder = tmp_path / "project", tmp_path / "policy"
    (project / "nets").mkdir(parents=True)
    for name, text in FILES.items():
        (project / name).write_text(text)
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", list(sys.path))
    bench = Workbench(Dial, policy={"custom": f"{project}/nets/trunk.py:Trunk"}, **QUICK)
    bench.train(1000)
    expected = saved(bench, folder).act([1000.5]).tolist()
    files = {str(file.relative_to(folder / "source")) for file in folder.rglob("*.py")}
    assert files == FILES.keys() - {"nets/unused.py"}

    monkeypatch.setattr(sys.modules["widths"], "WIDTH", 99)  # the user's copy has moved on
    assert rollyard.load_policy(folder).act([1000.5]).tolist() == expected
    assert sys.modules["widths"].WIDTH == 99
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    script = "import sys; sys.modules.update(ray=None, numba=None); import rollyard\n"
    script += "print(rollyard.load_policy('policy').act([1000.5]).tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == expected


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"custom": "tests.networks:TwoOutputs"}, "must return one tensor.*not tuple"),
        ({"custom": "tests.networks:Lookup"}, r"(?s)networks.py.*no attribute 'n'"),
        ({"custom": "tests.networks:Lookpu"}, "policy.custom: .*Did you mean Lookup"),
        ({"custom": "tests.networks:Squeezed"}, r"batch of 1, .* not \(2,\)"),
        ({"custom": "tests.networks:Noisy"}, "gives other outputs"),
        ({"custom": "tests.networks:Fourier", "custom_config": {"seeded": False}}, "other outputs"),
        ({"custom": "tests.networks:Pretrained"}, r"(?s)FileNotFoundError.*no data files"),
        ({"custom": "decimal:Decimal"}, "gave a Decimal"),
        ({"custom": "Lookup"}, "as file.py:Name"),
    ],
)
def test_a_network_that_does_not_fit_is_bad_input(policy, message):
    with pytest.raises(InputError, match=message):
        Workbench(Dial, policy=policy).policy()


@pytest.mark.parametrize(
    "shape", [(16, 16), (84, 84, 1), (4, 84, 84), (210, 160, 3), (16, 900, 3), (4, 32, 32, 3)]
)
def test_the_default_cnn_fits_any_image_and_stays_small(shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    network = build_network(space, spaces.Discrete(2), PolicySettings(), 0)
    embedding, _ = network.embed(InputTensors.of(network.encoder.blank(2, 2)))
    assert embedding.shape == (2, 512 if sorted(shape)[-2] >= 64 else 128)
    assert len(network.weights) < 5e6


def test_convolutions_that_leave_nothing_are_refused():
    space, settings = (
        spaces.Box(0, 255, (20, 20), np.uint8),
        PolicySettings(convolutions=[[8, 21, 1]]),
    )
    with pytest.raises(InputError, match="leave nothing of observation, which is 20 x 20"):
        build_network(space, spaces.Discrete(2), settings, 0)
