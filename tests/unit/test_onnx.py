import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from rollyard import RunError
from rollyard.config.schema import PolicySettings
from rollyard.nn.building import build_network
from rollyard.policy.exporting import export_actor
from rollyard.policy.onnx_export import export_onnx
from tests.known_envs import Dial
from tests.tasks import Recall, Shelves
from tests.unit.test_learning_tasks import QUICK
from tests.workbench import Workbench


def exported(policy, folder):
    export_onnx(policy, folder / "new/policy.onnx")
    session = onnxruntime.InferenceSession(folder / "new/policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def untrained(observation_space, action_space, masked=False, **settings):
    network = build_network(observation_space, action_space, PolicySettings(**settings), 0)
    network.weights += 0.1 * torch.randn(len(network.weights), generator=torch.manual_seed(0))
    return export_actor(network, 0, masked)


def test_normalisation_scaling_and_clipping_are_in_the_graph_for_any_batch(tmp_path):
    bench = Workbench(Dial)
    bench.train(40_000)
    policy, run = bench.policy(), exported(bench.policy(), tmp_path)
    observations = np.float32([999.5, 1000, 1000.5, 990, 1010, -1e9, 1e9])[:, None]
    for batch in (observations, observations[:1]):
        actions = run({"observation": batch})["action"]
        np.testing.assert_allclose(actions, list(map(policy.act, batch)), atol=1e-4)
        assert all(action in policy.action_space for action in actions)
    assert run({"observation": observations})["action"][:3, 0] == pytest.approx([13, 15, 17], abs=1)
    assert b"rollyard/policy" not in (tmp_path / "new/policy.onnx").read_bytes()


@pytest.mark.parametrize(
    "policy",
    [{"memory": "lstm"}, {"memory": "transformer", "memory_steps": 5}, {"frames": 6}],
    ids=str,
)
def test_the_graph_recalls_through_its_state(policy, tmp_path):
    bench = Workbench(Recall, policy=policy, **QUICK)
    bench.train(8000)
    inputs, _ = export_onnx(bench.policy(), tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    envs = [Recall() for _ in range(7)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    state = np.zeros((7, *inputs["state"][1]), np.float32)
    for _ in range(6):
        feed = {"observation": np.stack(observations), "state": state}
        actions, state = session.run(["action", "next_state"], feed)
        observations = [env.step(action)[0] for env, action in zip(envs, actions, strict=True)]
    assert actions.tolist() == [env.cue for env in envs]
    assert set(actions) == {0, 1}


@pytest.mark.parametrize("convention", ["observation", "info"])
def test_the_graph_takes_only_legal_actions(convention, tmp_path):
    env = Shelves(convention)
    run = exported(untrained(env.observation_space, env.action_space, masked=True), tmp_path)
    time, masks = np.zeros((5, 1), np.float32), np.eye(5, dtype=bool)
    feed = {"observation": time, "action_mask": masks}
    if convention == "observation":
        feed = {"observation.time": time, "observation.action_mask": np.float32(masks)}
    assert run(feed)["action"].tolist() == [-1, 0, 1, 2, 3]


@pytest.mark.parametrize(
    "settings",
    [{"memory": "gru", "frames": 2}, {"custom": "tests.networks:Everything"}],
    ids=["cnn", "custom"],
)
def test_every_kind_of_field_goes_through_the_graph(settings, tmp_path):
    observations = spaces.Dict(
        view=spaces.Box(0, 255, (16, 18, 3), np.uint8),
        mode=spaces.Discrete(3, start=-1),
        dials=spaces.MultiDiscrete([[2, 3]], start=[[4, 0]]),
        heat=spaces.Box(-np.inf, np.inf, (), np.float64),
        lamps=spaces.MultiBinary(2),
    )
    actions = spaces.Dict(
        count=spaces.Box(0, 1000, (2,), np.int32),
        force=spaces.Box(np.float64([0, 3]), np.float64([np.inf, 4]), dtype=np.float64),
        gears=spaces.MultiDiscrete([2, 4], start=[-1, 3]),
        valves=spaces.MultiBinary((2, 2)),
    )
    policy = untrained(observations, actions, **settings)
    inputs, _ = export_onnx(policy, tmp_path / "policy.onnx")
    observations.seed(0)
    observation = observations.sample()
    feed = {name: np.zeros((1, *shape), dtype) for name, (dtype, shape) in inputs.items()}
    feed |= {f"observation.{key}": np.asarray(value)[None] for key, value in observation.items()}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for key, expected in policy.act(observation).items():
        ((action,),) = session.run([f"action.{key}"], feed)
        np.testing.assert_allclose(action, expected, atol=1e-4, strict=True)


def test_a_graph_that_acts_differently_is_not_written(tmp_path):
    policy = untrained(Dial.observation_space, Dial.action_space, custom="tests.networks:TwoFaced")
    with pytest.raises(RunError, match="differ from the policy's"):
        export_onnx(policy, tmp_path / "policy.onnx")
    assert list(tmp_path.iterdir()) == []


def test_a_sampling_policy_samples_in_the_graph_within_its_mask(tmp_path):
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(-10, 10, (1,))])
    policy = untrained(spaces.Box(-1, 1, (2,)), actions, masked=True, log_std_init=-2)
    policy._network.tensors["layers.2.bias"][:3] = [0, 1, 5]
    run = exported(policy.with_sampling(sampled=True), tmp_path)
    mask = np.tile([True, True, False], (20_000, 1))
    got = run({"observation": np.zeros((20_000, 2), np.float32), "action_mask": mask})
    odds = np.exp(got["scores"][0, :2])
    assert np.bincount(got["action.0"]) / 20_000 == pytest.approx(odds / odds.sum(), abs=0.02)
    deviation = 10 * np.exp(policy._network.tensors["log_std"][0])
    assert got["action.1"].std() == pytest.approx(deviation, rel=0.05)
