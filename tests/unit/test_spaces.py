import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

from rollyard import InputError
from rollyard.environment.actions import ActionDecoder
from rollyard.environment.observations import ObservationEncoder, ObservationError
from rollyard.environment.spaces import describe, rebuild
from tests.random_spaces import nested_spaces


def encode(space, observation):
    encoder = ObservationEncoder(space)
    row = np.full(encoder.size, np.nan, np.float32)
    encoder.write(observation, row)
    return row


def decode(space, *decisions):
    decoder = ActionDecoder(space)
    return decoder.to_actions(decoder.to_values(np.array(decisions, float)))


@given(nested_spaces)
def test_an_observation_encodes_as_gymnasium_flattens_it(space):
    space.seed(0)
    observation = space.sample()
    expected = spaces.flatten(space, observation).astype(np.float32)
    np.testing.assert_array_equal(encode(space, observation), expected)


@given(nested_spaces)
def test_any_decision_becomes_a_member_of_the_space(space):
    decoder = ActionDecoder(space)
    decisions = decoder.random_decisions(np.random.default_rng(0), 8)
    decisions[:, len(decoder.choices) :] *= 3
    assert all(action in space for action in decode(space, *decisions))


@given(nested_spaces)
def test_a_space_survives_strict_json(space):
    rebuilt = rebuild(json.loads(json.dumps(describe(space), allow_nan=False)))
    assert rebuilt == space
    assert describe(rebuilt) == describe(space)


def test_each_dimension_is_scaled_and_clipped_by_its_own_bounds():
    space = spaces.Box(np.float32([0, -np.inf, 10]), np.float32([5, np.inf, np.inf]))
    actions = decode(space, [-1, -1, -1], [0, 0, 0], [1, 1, 1], [7, 7, -7])
    np.testing.assert_array_equal(actions, [[0, -1, 10], [2.5, 0, 11], [5, 1, 12], [5, 7, 10]])


def test_the_largest_float_counts_as_no_bound():
    largest = np.finfo(np.float32).max
    assert decode(spaces.Box(-largest, largest, (1,)), [0.5])[0] == 0.5


def test_choices_come_first_and_start_where_the_space_does():
    space = spaces.Dict(force=spaces.Box(0, 4, ()), gear=spaces.Discrete(3, start=-1))
    assert decode(space, [0, 0.5], [2, -1]) == [{"force": 3, "gear": -1}, {"force": 0, "gear": 1}]


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"grid": np.zeros((3, 2)), "mode": 0}, r"\['grid'\] has shape \(3, 2\).*\(2, 3\)"),
        ({"grid": 0.0, "mode": 0}, r"\['grid'\] has shape \(\)"),
        ({"grid": np.zeros((2, 3)), "mode": -1}, r"\['mode'\] holds -1"),
        ({"grid": np.zeros((2, 3)), "mode": None}, r"\['mode'\] is not numeric"),
        ({"mode": 0}, r"\['grid'\] is missing"),
    ],
)
def test_a_malformed_observation_names_its_field(observation, message):
    with pytest.raises(ObservationError, match=message):
        encode(spaces.Dict(grid=spaces.Box(0, 1, (2, 3)), mode=spaces.Discrete(2)), observation)


@pytest.mark.parametrize("adapter", [ObservationEncoder, ActionDecoder])
def test_a_space_with_no_array_form_or_past_the_limit_is_refused(adapter):
    with pytest.raises(InputError, match=r"\['queue'\] is a Sequence space"):
        adapter(spaces.Dict(queue=spaces.Sequence(spaces.Discrete(2))))
    with pytest.raises(InputError, match="limit"):
        adapter(spaces.Discrete(10**12))
