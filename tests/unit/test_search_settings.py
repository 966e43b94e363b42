import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollyard import InputError
from rollyard.api.checking import check
from rollyard.cluster.resources import Node, cannot_fit, trials_that_fit
from rollyard.config.changes import UNSET, changed, scheduled_settings
from rollyard.config.layers import command_line_layer
from rollyard.config.loading import from_yaml, resolve, to_yaml
from rollyard.config.schema import Resources
from rollyard.config.search import search_of, with_search
from rollyard.config.space import Dimension
from tests.e2e.command import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "sweep.yaml").write_text(f"env: CartPole-v1\n{text}")
        return with_search(resolve(tmp_path / "sweep.yaml", command_line_layer(overrides)))

    return load


def space_text(*lines):
    return "search:\n  space:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("method", ["optuna", "random", "grid", "pbt", "pb2"])
def test_the_default_space_holds_the_start_and_only_valid_settings(load, method):
    experiment = load("params: {gamma: 0.97}", f"search.method={method.upper()}").experiment
    search, space = search_of(from_yaml(to_yaml(experiment), "stored"))
    assert search.trials == {"grid": 24, "pbt": 8, "pb2": 8}.get(method, 40)
    assert space.holds_start
    assert changed(experiment, space.settings_at(space.start), "") == experiment
    for corner in (0, 1):
        settings = space.settings_at(dict.fromkeys(space.axes, corner))
        assert changed(experiment, settings, "").params.lr == settings["params.lr"] != 1e-3


def test_exponents_are_numbers_in_ranges_and_choices(load):
    text = space_text(
        "params.lr: {log_uniform: [3e-4, '1e-2']}",
        "params.rollout_steps: {int_uniform: [1e1, 1e2]}",
        "env_config.size: {choice: [1e6, 3e-4]}",
    )
    space = search_of(load(text).experiment)[1]
    low, high = (list(space.settings_at(dict.fromkeys(space.axes, at)).values()) for at in (0, 1))
    assert (low, high) == ([3e-4, 10, 1_000_000], [1e-2, 100, 3e-4])
    assert [type(value) for value in low] == [float, int, int]


def test_the_command_line_replaces_adds_and_removes_keys(load):
    experiment = load(
        space_text("params.lr: {uniform: [0.1, 0.2]}", "params: {clip: {choice: [0.1]}}"),
        "search.space.params.lr={choice: [0.5]}",
        "search.space.params.clip=null",
        "search.space.policy.hidden={choice: [[8], [8, 8]]}",
    ).experiment
    assert experiment.search["space"] == {
        "params.lr": {"choice": [0.5]},
        "policy.hidden": {"choice": [[8], [8, 8]]},
    }


def test_choices_are_read_as_their_setting_is(load):
    text = space_text("params.normalize_rewards: {choice: [on, off, true]}")
    assert load(text, "search.method=grid").experiment.search["trials"] == 2


def test_a_long_population_gets_longer_rounds(load):
    assert load("steps: 2e8", "search.method=pbt").experiment.evaluation.every == 2e6


def test_a_searched_network_is_found_from_the_file(load, tmp_path):
    search = load(space_text("policy.custom: {choice: [null, net.py:Net]}")).experiment.search
    assert search["space"]["policy.custom"]["choice"] == [None, f"{tmp_path}/net.py:Net"]


def test_a_searched_env_is_scored_as_it_started(load):
    text = "env_config: {a: 1}\n" + space_text("env_config.a: {choice: [2]}")
    trial = changed(load(text).experiment, {"env_config.a": 2, "env_config.b.c": 3}, "")
    assert (trial.env_config, trial.evaluation.env_config) == ({"a": 2, "b": {"c": 3}}, {"a": 1})


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("search: {num_samples: 3}", "sweep.yaml:2: unknown key search.num_samples.*search.trials"),
        ("search: {method: optnua}", "Did you mean optuna"),
        ("search: {trials: 1e9}", "search.trials: must be less than or equal to 10000"),
        ("search: {metric: reward}", "unknown key search.metric"),
        ("stop: {reward: 5}", "unknown key stop"),
        ("steps: null", "steps: expected a whole number"),
        ("search: {space: [params.lr]}", "search.space: expected lines such as"),
        (space_text("lr: {choice: [1]}"), "sweep.yaml:4: .*Did you mean params.lr"),
        (space_text("params.learning_rate: {choice: [1]}"), "Did you mean params.lr"),
        (space_text("seed: {choice: [1, 2]}"), "only keys under params, policy, env_config"),
        (space_text("params.lr: [1, 2]"), "expected one of"),
        (space_text("params.lr: {loguniform: [1, 2]}"), "Did you mean log_uniform"),
        (space_text("params.lr: {log_uniform: [0, 1]}"), "LOW above 0"),
        (space_text("params.lr: {uniform: [2, 1]}"), "first number must be below the second"),
        (space_text("params.lr: {uniform: [1, .inf]}"), "two finite numbers"),
        (space_text("params.lr: {choice: []}"), "a list of 1 to"),
        (space_text("params.gamma: {uniform: [0.9, 1.1]}"), "sweep.yaml:4: .*gamma: must be less"),
        (space_text("params.epochs: {uniform: [1, 9]}"), "Use int_uniform"),
        (space_text("params.epochs: {int_uniform: [1, 2.5]}"), "whole numbers"),
        (space_text("params.lr: {uniform: [1, 2]}") + "  method: grid", "a grid needs a choice"),
        (space_text("env_config.a: {int_uniform: [1, 1e12]}") + "  method: grid", "past the limit"),
        (space_text("policy.frames: {choice: [1, 2]}") + "  method: pbt", "can change during"),
        ("search: {method: pbt, trials: 1}", "at least 2"),
        ("search: {method: pbt}\nevaluation: {every: 10}", "from 2 to 100 rounds"),
        ("schedule: {10: {params.lr: 0.1}}", "would undo what the search sets"),
        ("schedule: {10: {params.num_envs: 2}}", "params.num_envs cannot change during training"),
        ("schedule: {10: {params.lr: -1}}", "schedule.10: params.lr: must be greater than 0"),
    ],
)
def test_a_search_that_cannot_run_is_refused_with_its_mend(load, text, says):
    with pytest.raises(InputError, match=says):
        load(text)


def test_train_ignores_a_search_block(tmp_path):
    (tmp_path / "a.yaml").write_text("env: CartPole-v1\nsearch: {method: unheard of}")
    assert resolve(tmp_path / "a.yaml").experiment.steps == 100_000


def test_a_grid_has_each_point_once_and_the_start_among_them(load):
    text = space_text("params.epochs: {int_uniform: [3, 5]}", "params.clip: {choice: [0.1, 0.2]}")
    for epochs, trials in ((4, 6), (9, 7)):
        resolved = load(text, "search.method=grid", f"params.epochs={epochs}")
        search, space = search_of(resolved.experiment)
        values = [tuple(space.settings_at(at).values()) for at in (space.start, *space.grid())]
        assert values[0] == (epochs, 0.2)
        assert search.trials == len(values) == len(set(values)) == trials
    assert "6 points, and 4 are drawn" in load(text, "search={method: grid, trials: 4}").notices[0]


@given(
    st.sampled_from(["uniform", "log_uniform", "int_uniform"]),
    st.integers(1, 1000),
    st.integers(1, 10**6),
    st.sampled_from([1, 1e-9, 1e6]),
    st.floats(-2, 3),
    st.sampled_from([UNSET, None, "text", 0, 7, 7.123456789, 10**30]),
)
def test_any_coordinate_gives_a_legal_value(kind, low, width, scale, coordinate, start):
    scale = 1 if kind == "int_uniform" else scale
    ends = [low * scale, (low + width) * scale]
    dimension = Dimension("env_config.a", kind, ends, start)
    assert dimension.value_at(dimension.start_coordinate) is start
    if coordinate != dimension.start_coordinate:
        value = dimension.value_at(coordinate)
        assert type(value) is (int if kind == "int_uniform" else float)
        assert ends[0] <= value <= ends[1]


def test_a_range_is_drawn_evenly_on_its_own_scale():
    def values(kind, ends):
        return [Dimension("a", kind, ends, UNSET).value_at(at) for at in np.arange(0.5, 600) / 600]

    assert np.bincount(values("int_uniform", [0, 2])).tolist() == [200, 200, 200]
    assert np.median(values("log_uniform", [1e-5, 1e-1])) == pytest.approx(1e-3, 0.01)
    assert len(set(values("uniform", [0.999, 0.9999]))) >= 200


def test_a_schedule_adds_up_and_may_come_from_the_command_line():
    overrides = ["schedule={2e3: {params.clip: 0.1}}", "schedule.1000.params.lr=0.5"]
    experiment = resolve("CartPole-v1", command_line_layer(overrides)).experiment
    assert [scheduled_settings(experiment, step) for step in (999, 1000, 2000)] == [
        {},
        {"params.lr": 0.5},
        {"params.lr": 0.5, "params.clip": 0.1},
    ]


@pytest.mark.parametrize(
    ("resources", "nodes", "fit"),
    [
        ({"gpus": 0.5}, [Node(8, 1)], 2),
        ({"gpus": 0.15}, [Node(64, 8)], 48),
        ({"gpus": 0.1}, [Node(64, 1)], 10),
        ({"gpus": 0.15}, [Node(4, 8), Node(64)], 4),
        ({"gpus": 1, "env_runners": 6}, [Node(1, 1), Node(3), Node(3)], 1),
        ({"cpus": 3}, [Node(2), Node(2)], 0),
        ({"env_runners": 2}, [Node(2)], 0),
    ],
)
def test_trials_are_counted_card_by_card_and_node_by_node(resources, nodes, fit):
    assert trials_that_fit(Resources(**resources), nodes) == fit


def test_what_does_not_fit_is_named_beside_what_there_is():
    assert str(cannot_fit(Resources(env_runners=2), [Node(2)])) == (
        "resources: a trial needs 3 CPUs: 1 CPU for itself, and 1 for each of 2 env runners. "
        "Available: 2 CPUs. Lower resources.env_runners."
    )


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("evaluation.env_config={lead_time: 2}", "evaluation.env_config: .* The two must agree"),
        ("schedule.9.env_config.lead_tim=2", "schedule.9: env_config.lead_tim: the env takes no"),
        ("search.space.env_config.day={choice: [1]}", "search.space: env_config.day: the env"),
    ],
)
def test_every_form_of_the_env_is_tried_before_training(override, says):
    with pytest.raises(InputError, match=says):
        check(resolve(f"{ROOT}/envs/inventory.py:Inventory", command_line_layer([override])))
