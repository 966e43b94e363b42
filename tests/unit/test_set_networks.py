"""The encoders of sets: order and padding change nothing, and all implementations agree."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.environment.batch.base import Reading
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.marking import Marks
from rollyard.nn.network import InputTensors
from rollyard.policy.onnx_export import export_onnx
from tests.random_spaces import leaf_spaces
from tests.sets import ITEM, ITEMS
from tests.unit.test_onnx import untrained
from tests.workbench import Workbench

INDEX, DIAL = spaces.Discrete(9), spaces.Box(-1.0, 1.0, (2,))
GRAPH = spaces.Graph(ITEM, spaces.Discrete(3))
LARGER = spaces.Dict(a=spaces.Discrete(3), dial=DIAL, item=INDEX, z=spaces.MultiBinary(2))
encoders = st.sampled_from(["pool", "attention"])


def picking(observations, actions=INDEX, picks="observation", sets=None, masked=False, **network):
    both = Marks(sets or {}, picks).on(observations, actions)
    policy = untrained(*both, masked, **{"hidden": [8]} | network)
    return policy.with_sampling(False)


def chances(policy, observation):
    return policy.probabilities(observation, sample=True)


@settings(max_examples=20)
@given(leaf_spaces, st.booleans(), encoders, st.integers(1, 40))
def test_shuffling_the_items_shuffles_the_action_alike(item, is_dict, encoder, count):
    item = spaces.Dict(own=item, other=ITEM) if is_dict else item
    item.seed(count)
    policy = picking(spaces.Sequence(item), set_encoder=encoder)
    items, order = (
        [item.sample() for _ in range(count)],
        np.random.default_rng(0).permutation(count),
    )
    shuffled = chances(policy, [items[place] for place in order])
    assert shuffled == pytest.approx(chances(policy, items)[order], abs=1e-5)
    assert (len(shuffled), shuffled.sum()) == (count, pytest.approx(1))


@settings(max_examples=10)
@given(encoders, st.integers(2, 12), st.integers(0, 30))
def test_renaming_a_graphs_nodes_renames_the_action_alike(encoder, nodes, edges):
    policy, rng = picking(GRAPH, set_encoder=encoder), np.random.default_rng(edges)
    features, kinds = rng.normal(size=(nodes, 2)), rng.integers(3, size=edges)
    links, order = rng.integers(nodes, size=(edges, 2)), rng.permutation(nodes)
    expected = chances(policy, (features, kinds, links))
    renamed = {
        "nodes": features[order],
        "edges": kinds[::-1],
        "edge_links": order.argsort()[links[::-1]],
    }
    assert chances(policy, renamed) == pytest.approx(expected[order], abs=1e-5)
    if edges:
        assert np.abs(chances(policy, (features, (kinds + 1) % 3, links)) - expected).max() > 0


@settings(max_examples=15)
@given(encoders, st.integers(1, 9), st.integers(9, 200))
def test_padding_changes_nothing(encoder, count, room):
    rng, rows = np.random.default_rng(room), spaces.Box(-np.inf, np.inf, (9, 2))
    items, places = rng.normal(size=(count, 2)), rng.permutation(room)[:count]
    expected = chances(picking(ITEMS, set_encoder=encoder), items)
    padded, flags = np.zeros((room, 2)), np.isin(np.arange(room), places)
    padded[places] = items
    assert chances(picking(rows, set_encoder=encoder), padded)[places] == pytest.approx(
        expected, abs=1e-5
    )
    padded[~flags] = np.nan
    space = spaces.Dict(rows=rows, here=spaces.MultiBinary(9))
    policy = picking(space, picks="rows", sets={"rows": "here"}, set_encoder=encoder)
    assert chances(policy, {"rows": padded, "here": flags})[places] == pytest.approx(
        expected, abs=1e-5
    )
    # In a batch, the longest row pads the others.
    batch = [items, rng.normal(size=(room, 2)), np.zeros((0, 2))]
    policy = picking(ITEMS, set_encoder=encoder)
    assert policy.act_batch(batch).tolist() == [policy.act(each) for each in batch]


class Noise(gymnasium.Env):
    """Two sets, which may be empty, beside a field of numbers."""

    def __init__(self, actions, most):
        self.observation_space = spaces.Dict(a=spaces.Sequence(spaces.Discrete(3)), b=ITEMS, c=DIAL)
        self.action_space, self.most = actions, most

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        rng = self.np_random
        items = rng.normal(3, 2, (rng.integers(10), 2))
        seen = {"a": rng.integers(3, size=rng.integers(self.most)), "b": items, "c": rng.random(2)}
        return seen, rng.normal(), rng.random() < 0.1, rng.random() < 0.1, {}


@settings(max_examples=12)
@given(
    st.sampled_from([(INDEX, "b"), (LARGER, {"item": "b"}), (DIAL, None)]),
    st.lists(st.integers(1, 20), max_size=2),
    st.sampled_from(["tanh", "relu"]),
    st.sampled_from([1, 5, 1500]),
    st.integers(1, 2),
)
def test_both_engines_and_the_exported_policy_agree(action, hidden, activation, most, frames):
    config, marks = {"actions": action[0], "most": most}, Marks(picks=action[1])
    source = EnvSource(Noise, config, reading=Reading(marks=marks))
    policy = {"hidden": hidden, "activation": activation, "frames": frames}
    params = {
        "num_envs": 3,
        "rollout_steps": 8,
        "minibatch_size": 12,
        "epochs": 2,
        "entropy_coef": 0.1,
    }
    benches = [
        Workbench(source, policy=policy, engine=each, **params) for each in ("compiled", "torch")
    ]
    for bench in benches:
        bench.network.weights += 0.1 * torch.randn(
            len(bench.network.weights), generator=torch.manual_seed(0)
        )
    compiled, by_torch = (bench.train(24)[0] for bench in benches)
    assert compiled == pytest.approx(by_torch, rel=2e-3, abs=1e-4, nan_ok=True)
    gradients = [bench.updater.adam.first_moment.numpy() for bench in benches]
    np.testing.assert_allclose(*gradients, atol=2e-3 * np.abs(gradients[1]).max())
    network, inputs = benches[1].network, benches[1].collector.inputs
    expected, _ = network.outputs(network.embed(InputTensors.of(inputs))[0])
    np.testing.assert_allclose(
        benches[1].policy()._network(inputs)[0], expected.detach(), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["pool", "attention"])
def test_onnx_takes_any_number_of_items(encoder, tmp_path):
    rows, here = spaces.Box(-9, 9, (4, 3)), spaces.MultiBinary(4)
    space = spaces.Dict(c=DIAL, cars=rows, here=here, jobs=ITEMS, zeros=rows)
    sets = {"cars": "here", "zeros": None}
    policy = picking(space, LARGER, {"item": "jobs"}, sets, True, set_encoder=encoder)
    inputs, _ = export_onnx(policy, tmp_path / "policy.onnx")
    assert inputs["observation.jobs"] == ("float32", ("items", 2))
    space.seed(0)
    seen = space.sample() | {"jobs": np.float32(np.random.default_rng(0).normal(size=(1000, 2)))}
    feed = {f"observation.{name}": seen[name][None] for name in ("c", "cars", "jobs", "zeros")}
    feed |= {
        "observation.cars.present": seen["here"][None] > 0,
        "action_mask": np.ones((1, 1007), bool),
    }
    feed["observation.jobs.present"] = np.ones((1, 1000), bool)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    item, dial = session.run(["action.item", "action.dial"], feed)
    expected = policy.act(seen, action_mask=np.ones(1007))
    assert (item[0], dial[0]) == (expected["item"], pytest.approx(expected["dial"], abs=1e-4))
    for empty in ("cars", "jobs"):  # the mask stays as long as it was
        feed |= {name: part[:, :0] for name, part in feed.items() if empty in name}
        seen |= {name: seen[name][:0] for name in {"cars": ["cars", "here"]}.get(empty, [empty])}
        item, dial = session.run(["action.item", "action.dial"], feed)
        expected = policy.act(seen, action_mask=np.ones(1007))
        assert (item[0], dial[0]) == (expected["item"], pytest.approx(expected["dial"], abs=1e-4))


@pytest.mark.slow
def test_onnx_takes_a_graph(tmp_path):
    policy = picking(GRAPH)
    export_onnx(policy, tmp_path / "policy.onnx")
    GRAPH.seed(0)
    graph = GRAPH.sample(num_nodes=50, num_edges=200)
    feed = {f"observation.{name}": part[None] for name, part in graph._asdict().items()}
    feed["observation.edge_links"] = feed["observation.edge_links"].astype(np.int64)
    for name, count in {"nodes": 50, "edges": 200}.items():
        feed[f"observation.{name}.present"] = np.ones((1, count), bool)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["action"], feed)[0].tolist() == [policy.act(graph)]
