import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given

from rollyard import InputError
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import ObservationError
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import describe, rebuild
from tests.random_spaces import nested_spaces


def encode(space, observation):
    encoder = ObservationEncoder(space)
    row = encoder.blank(1, 0).at(0)
    row.features[:] = np.nan
    quick = row.map(np.copy)
    for field in encoder.fields:  # first, so that its refusals are the ones tested
        field.writer(quick)(observation)
    encoder.write(observation, row)
    np.testing.assert_equal(quick, row)
    return row.features


def decode(space, *raw_actions):
    decoder = ActionDecoder(space)
    return decoder.to_actions(decoder.to_values(np.array(raw_actions, float)))


@given(nested_spaces)
def test_an_observation_encodes_as_gymnasium_flattens_it(space):
    space.seed(0)
    observation = space.sample()
    expected = spaces.flatten(space, observation).astype(np.float32)
    np.testing.assert_array_equal(encode(space, observation), expected)


@given(nested_spaces)
def test_any_decision_becomes_a_member_of_the_space(space):
    decoder = ActionDecoder(space)
    raw_actions = decoder.random_decisions(
        np.random.default_rng(0), np.ones((8, decoder.num_options), bool)
    )
    raw_actions[:, len(decoder.choices) :] *= 3
    assert all(action in space for action in decode(space, *raw_actions))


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
    with pytest.raises(InputError, match=r"\['queue'\] is a OneOf space"):
        adapter(spaces.Dict(queue=spaces.OneOf([spaces.Discrete(2)])))
    with pytest.raises(InputError, match="limit"):
        adapter(spaces.Discrete(10**12))


@given(nested_spaces)
def test_a_vector_envs_batch_is_encoded_and_decoded_as_each_row_would_be(space):
    encoder, decoder, batched = (
        ObservationEncoder(space),
        ActionDecoder(space),
        batch_space(space, 3),
    )
    batched.seed(0)
    observations, inputs = batched.sample(), encoder.blank(3, 0)
    encoder.write_batch(observations, inputs, np.arange(3))
    expected = [encode(space, each) for each in iterate(batched, observations)]
    np.testing.assert_array_equal(inputs.features, expected)

    masks = np.ones((3, decoder.num_options), bool)
    values = decoder.to_values(decoder.random_decisions(np.random.default_rng(0), masks))
    actions = decoder.to_batched_action(values)
    assert actions in batched
    np.testing.assert_equal(list(iterate(batched, actions)), decoder.to_actions(values))


@given(nested_spaces)
def test_any_member_of_an_action_space_can_be_reached(space):
    space.seed(0)
    decoder, action = ActionDecoder(space), space.sample()
    decision = (decoder.values_of(action) - decoder.scaling.offset) / decoder.scaling.scale
    (decoded,) = decode(space, decision)
    np.testing.assert_allclose(spaces.flatten(space, decoded), spaces.flatten(space, action), 1e-6)


def test_text_is_left_out_of_an_observation_and_refused_anywhere_else():
    space = spaces.Dict(goal=spaces.Text(9), mode=spaces.Discrete(2))
    for kept in (space, rebuild(describe(space))):
        assert encode(kept, {"goal": "go left", "mode": 1}).tolist() == [0, 1]
    with pytest.raises(InputError, match=r"action\['goal'\] is a Text space"):
        ActionDecoder(space)
    with pytest.raises(InputError, match="observation is a Text space"):
        ObservationEncoder(spaces.Text(9))


def test_a_saved_space_keeps_its_open_ends_and_numpy_keys():
    space = spaces.Dict({np.int64(7): spaces.Box(0, np.inf, (1,), np.int16)})
    rebuilt = rebuild(json.loads(json.dumps(describe(space))))
    assert decode(rebuilt, [2]) == decode(space, [2]) == [{7: 3}]
    with pytest.raises(InputError, match="must be text or integers"):
        ActionDecoder(spaces.Dict({(0, 1): spaces.Discrete(2)}))
