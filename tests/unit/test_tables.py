"""The algorithms that keep a table, against answers worked by hand and against each other."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rollyard import InputError
from rollyard.algorithms.tabular.maths import action_values, epsilon_greedy, policy_values
from rollyard.algorithms.tabular.transition_table import read_model
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.core.records import Progress
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.states import states_of


class Gamble(gymnasium.Env):
    """In state 1, take 1 and stay, or toss for 3 and the end. State 2 is that end."""

    observation_space, action_space = spaces.Discrete(2, start=1), spaces.Discrete(2)

    def __init__(self, toss=((0.5, 2, 3.0, True), (0.5, 1, 0.0, False))):
        self.P = {1: {0: [(1.0, 1, 1.0, False)], 1: list(toss)}}


def learned(env, name, **settings):
    experiment = resolve(env, keyword_layer({"algorithm": name} | settings)).experiment
    with contextlib.closing(experiment.spec.build_trainer(experiment, None)) as trainer:
        progress = Progress(0, {})
        while progress.env_steps < experiment.steps and not progress.is_optimal:
            step = min(progress.env_steps + experiment.point_spacing, experiment.steps)
            progress = trainer.train_until(step)
        return trainer


def table_of(env, name, **settings):
    return learned(env, name, **settings).export_policy()._network.tensors["values"]


def test_a_backup_and_a_policys_values_worked_by_hand():
    model = read_model(Gamble())
    assert action_values(model, np.array([4.0, 100.0]), 0.5).tolist() == [[3, 2.5], [0, 0]]
    assert policy_values(model, np.array([0, 0]), 0.9) == pytest.approx([10, 0])
    assert policy_values(model, np.array([1, 0]), 0.5) == pytest.approx([2, 0])


@pytest.mark.parametrize(
    ("toss", "message"),
    [
        ([(0.5, 1, 0, False)], r"P\[1\]\[1\] are \[0.5\]. They must add up to 1"),
        ([(1, 9, 0, False)], "its next states in Discrete"),
        ([(1, 1)], r"P\[1\]\[1\] cannot be read"),
    ],
)
def test_a_bad_entry_of_the_table_is_named(toss, message):
    with pytest.raises(InputError, match=message):
        read_model(Gamble(toss))


def test_both_planners_find_the_known_optimum_of_the_frozen_lake():
    first, second = (table_of("FrozenLake-v1", f"{name}_iteration") for name in ("value", "policy"))
    np.testing.assert_allclose(first, second, atol=1e-6)
    assert first[0].max() == pytest.approx(0.5420, abs=1e-4)


def test_a_planner_that_runs_out_of_steps_says_so():
    assert "unconverged" in learned("FrozenLake-v1", "value_iteration", steps=5).env_report.notices


@pytest.mark.slow
def test_q_learning_finds_the_optimum_along_the_cliff_and_sarsa_keeps_away_from_it():
    settings = {"steps": 150_000, "max_episode_steps": 100, "params": {"epsilon": 0.2}}
    optimum = table_of("CliffWalking-v1", "value_iteration", max_episode_steps=100)
    bold, careful = (
        table_of("CliffWalking-v1", name, **settings) for name in ("q_learning", "sarsa")
    )
    edge, start, up, right = 28, 36, 0, 1
    assert optimum[start].max() == pytest.approx(-(1 - 0.99**13) / 0.01)
    assert bold[start].max() == pytest.approx(optimum[start].max(), abs=0.01)
    assert (bold[edge].argmax(), careful[edge].argmax()) == (right, up)


class Idle(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, 1.0, False, False, {}


@pytest.mark.parametrize("name", ["q_learning", "sarsa"])
def test_a_time_limit_is_no_end_of_the_task(name):
    settings = {"steps": 5000, "max_episode_steps": 3, "params.gamma": 0.8}
    assert table_of(f"{__name__}:Idle", name, **settings) == pytest.approx(np.full((2, 2), 5))


def test_exploring_keeps_to_the_mask_and_ties_are_broken_evenly():
    values, masks = (
        np.tile([9.0, 1, 1, 0], (6000, 1)),
        np.tile([False, True, True, True], (6000, 1)),
    )
    uniforms = np.random.default_rng(0).random(len(values))
    actions = [
        epsilon_greedy(*row, 0.3, u) for *row, u in zip(values, masks, uniforms, strict=True)
    ]
    assert np.bincount(actions) / 6000 == pytest.approx([0, 0.45, 0.45, 0.1], abs=0.02)
    assert min(actions) == 1


def test_every_observation_has_a_state_of_its_own():
    parts = spaces.Discrete(3, start=-1), spaces.Box(2, 4, (2,), int), spaces.MultiBinary(1)
    encoder = ObservationEncoder(spaces.Tuple(parts))
    inputs, states = encoder.blank(54, 0), states_of(encoder)
    for row, (a, b, c, d) in enumerate(np.ndindex(3, 3, 3, 2)):
        encoder.write((a - 1, [b + 2, c + 2], [d]), inputs.at(row))
    assert sorted(states.numbers(inputs.features)) == list(range(states.size)) == list(range(54))
