"""`act_batch` gives what `act` gives, for a batch in any of its forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings

from rollyard import InputError
from rollyard.config.schema import PolicySettings
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.nn.building import build_network
from rollyard.policy.exporting import export_actor
from rollyard.tracking.model_loader import PolicyModel
from tests.random_spaces import nested_spaces

BOX, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(4, start=-1)
FIELDS = spaces.Dict(age=spaces.Box(0, 99, ()), ward=spaces.Discrete(3), scan=BOX)


def policy_for(observation_space, action_space, masked=False, **policy):
    network = build_network(observation_space, action_space, PolicySettings(**policy), seed=0)
    network.weights.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    return export_actor(network, 0, masked, "ppo")


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def one_by_one(policy, observations):
    actions = []
    for observation in observations:
        policy.reset()
        actions.append(policy.act(observation))
    return actions


@settings(max_examples=40)
@given(nested_spaces, nested_spaces)
def test_a_batch_gets_the_actions_of_its_rows(observation_space, action_space):
    policy, observations = (
        policy_for(observation_space, action_space),
        samples(observation_space, 5),
    )
    expected, decoder = one_by_one(policy, observations), ActionDecoder(action_space)
    actions = policy.act_batch(observations)
    np.testing.assert_allclose(
        [*map(decoder.values_of, actions)], [*map(decoder.values_of, expected)], atol=1e-3
    )
    assert all(action in action_space for action in actions if not np.isscalar(action))


def test_every_form_of_a_batch_of_fields_gives_the_same_actions():
    policy, rows = policy_for(FIELDS, CHOICE), samples(FIELDS, 2500)
    columns = concatenate(FIELDS, rows, create_empty_array(FIELDS, len(rows)))
    table = pd.DataFrame({name: column.tolist() for name, column in columns.items()})
    expected = one_by_one(policy, rows)
    assert len(set(expected)) > 1
    # The columns' order, a further column and the index play no part.
    reordered = table[["ward", "scan", "age"]].assign(note="x").set_axis(table.index[::-1])
    for batch in (rows, iter(rows), columns, table, reordered):
        assert policy.act_batch(batch).tolist() == expected


@pytest.mark.parametrize("policy", [{"frames": 3}, {"memory": "gru"}])
def test_each_row_starts_an_episode_and_the_one_in_flight_goes_on(policy):
    policy, rows = policy_for(BOX, BOX, **policy), samples(BOX, 4)
    assert policy.has_memory
    np.testing.assert_allclose(policy.act_batch(rows), one_by_one(policy, rows), atol=1e-5)
    policy.reset()
    undisturbed = [policy.act(row) for row in rows]
    policy.reset()
    for row, action in zip(rows, undisturbed, strict=True):
        policy.act_batch(rows[::-1])
        assert data_equivalence(policy.act(row), action, exact=True)


def test_masks_hold_wherever_they_are_given():
    masks, rows = np.eye(4, dtype=np.int8), np.zeros((4, 3))
    policy = policy_for(BOX, CHOICE, masked=True)
    assert policy.act_batch(rows, masks).tolist() == [-1, 0, 1, 2]
    assert policy.act_batch(rows, masks.tolist(), sample=True).tolist() == [-1, 0, 1, 2]
    space = spaces.Dict(scan=BOX, action_mask=spaces.MultiBinary(4))
    observing, columns = (
        policy_for(space, CHOICE, masked=True),
        {"scan": rows, "action_mask": masks},
    )
    records = [{"scan": row, "action_mask": mask} for row, mask in zip(rows, masks, strict=True)]
    for batch in (columns, records):
        assert observing.act_batch(batch).tolist() == [-1, 0, 1, 2]


@pytest.mark.parametrize("frames", [1, 2])
def test_a_table_of_fields_may_come_beside_its_masks(frames):
    model = PolicyModel(policy_for(FIELDS, CHOICE, masked=True, frames=frames))
    given = {"observation": pd.DataFrame(samples(FIELDS, 4)), "action_mask": np.eye(4)}
    assert model.predict(given).tolist() == [-1, 0, 1, 2]


def test_observations_may_come_under_their_name_alone():
    policy, rows = policy_for(BOX, CHOICE), np.array(samples(BOX, 50))
    assert policy.act_batch({"observation": rows}).tolist() == one_by_one(policy, rows)


def test_sampling_repeats_with_a_seed():
    policy, rows = policy_for(BOX, CHOICE), np.zeros((200, 3))
    drawn = []
    for seed in (1, 1, 2):
        policy.reset(seed)
        drawn.append(policy.act_batch(rows, sample=True).tolist())
    assert drawn[0] == drawn[1] != drawn[2]


def test_an_empty_batch_gets_no_actions():
    assert policy_for(BOX, BOX).act_batch(np.zeros((0, 3))).shape == (0, 3)


ROWS, MASKS = np.zeros((2000, 3)), np.ones((2000, 4))


def with_row(array, row, value):
    changed = array.copy()
    changed[row] = value
    return changed


@pytest.mark.parametrize(
    ("observations", "masks", "message"),
    [
        (with_row(ROWS, 1500, np.nan), MASKS, r"row 1,500 .* observation\[0\] is nan"),
        (ROWS, with_row(MASKS, 1999, 0), "row 1,999 .* allows nothing"),
        (ROWS, with_row(MASKS, 7, 0.5), "row 7 .* holds 0.5"),
        (ROWS, MASKS[1:], "2,000 observations and 1,999 action masks"),
        (ROWS, None, "action_mask is missing"),
        (ROWS[:, :2], MASKS, r"row 0 .* has shape \(2,\)"),
        ([[0, 0, 0], [0, 0]], MASKS[:2], r"row 1 .* has shape \(2,\)"),
        ({"observation": ROWS, "action_mask": MASKS[:5]}, None, "2,000 observations and 5"),
        (0.5, None, "For one observation, use `act`"),
        (ROWS[0], MASKS[0], "one flat list of numbers. For one observation, use `act`"),
    ],
)
def test_a_faulty_batch_is_refused_with_its_row(observations, masks, message):
    with pytest.raises(InputError, match=message):
        policy_for(BOX, CHOICE, masked=True).act_batch(observations, masks)
