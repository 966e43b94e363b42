import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rollyard import InputError, RunError
from rollyard.environment.batch.base import Reading
from rollyard.environment.checks.quick import quick_check
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.fields import ObservationError
from rollyard.environment.spaces.masks import require_an_option, write_mask
from tests.tasks import Shelves
from tests.workbench import Workbench

MIXED = spaces.Dict(
    force=spaces.Box(0, 1, (1,)), gears=spaces.MultiDiscrete([2, 3]), lamp=spaces.Discrete(2)
)


def flags(space, mask):
    decoder = ActionDecoder(space)
    masks = np.zeros((1, decoder.num_options), bool)
    write_mask(decoder, mask, masks[0], "the mask")
    require_an_option(decoder, masks, "the mask")
    return masks[0].astype(int).tolist()


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 0, 1, 1, 1, 1],
        np.float32([1, 0, 0, 1, 1, 1, 1]),
        [[True, False], [False, True, True], [True, True]],
        {"gears": (np.int8([1, 0]), np.int8([0, 1, 1])), "lamp": [1, 1], "force": None},
        {"gears": [1, 0, 0, 1, 1]},
    ],
    ids=str,
)
def test_a_mask_may_be_flat_or_nested_like_the_actions(mask):
    assert flags(MIXED, mask) == [1, 0, 0, 1, 1, 1, 1]


def test_a_tuple_of_actions_takes_a_tuple_of_masks():
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, ()), spaces.MultiBinary(1)])
    assert flags(space, ([0, 1], None, [1, 0])) == flags(space, (0, 1, 1, 0)) == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0, 2], "must hold 7 flags"),
        ({"gear": [1, 0, 0, 1, 1]}, r"has the keys \['gear'\]"),
        ({"lamp": [1]}, r"the mask\['lamp'\] must hold 2 flags"),
        ([0, -np.inf, 0, 0, 0, 0, 0], "holds -inf"),
        ([1, 1, 0, 0, 0, 1, 1], r"allows nothing for action\['gears'\]\[1\]"),
    ],
)
def test_what_is_no_mask_is_named(mask, message):
    with pytest.raises(ObservationError, match=message):
        flags(MIXED, mask)


@pytest.mark.parametrize("convention", ["observation", "info", "method"])
def test_a_mask_that_allows_nothing_is_the_envs_error(convention):
    with pytest.raises(RunError, match=r"step 12, .*action_mask.* allows nothing for action\."):
        Workbench(Shelves, {"convention": convention, "empty_at": 12}).collect()


def test_acting_without_the_mask_is_refused():
    bench = Workbench(Shelves, {"convention": "info"})
    bench.collect()
    policy = bench.policy()
    assert {policy.act([0], action_mask=[0, 1, 0, 0, 1], sample=True) for _ in range(50)} == {0, 3}
    assert policy.act({"observation": [0], "action_mask": [0, 0, 0, 1, 0]}) == 2
    with pytest.raises(InputError, match="action_mask is missing"):
        policy.act([0])
    with pytest.raises(InputError, match="allows nothing"):
        policy.act([0], action_mask=[0] * 5)


def test_masks_can_be_switched_off():
    with pytest.raises(RunError, match="is closed"):
        Workbench(EnvSource(Shelves, reading=Reading(masks=False))).collect()


def test_a_part_of_a_nested_mask_may_be_flat_and_no_key_is_ignored():
    space = spaces.Dict(a=spaces.Discrete(2), b=MIXED)
    assert flags(space, {"b": [1, 0, 0, 1, 1, 0, 1]}) == [1, 1, 1, 0, 0, 1, 1, 0, 1]
    with pytest.raises(ObservationError, match=r"the mask\['b'\] has the keys \['lump'\]"):
        flags(space, {"b": {"lump": [0, 1]}})


def test_the_mask_is_that_of_the_env_which_a_wrapper_holds_now():
    class Levels(gymnasium.Wrapper):
        def reset(self, **options):
            self.env = Shelves("method")
            return self.env.reset(**options)

    assert Workbench(lambda: Levels(Shelves("method")), num_envs=2).collect().terminated.sum() == 50


def test_a_vector_env_may_give_a_tuple_with_each_envs_mask():
    class Many(gymnasium.vector.SyncVectorEnv):
        def action_masks(self):
            return self.call("action_masks")

    bench = Workbench(lambda: Many([lambda: Shelves("method")] * 5), num_envs=5)
    rollout = bench.collect()
    assert set(rollout.inputs.masks[:-1][rollout.is_transition].sum(axis=1)) == {3}


def test_a_wrapper_that_hides_the_mask_gets_a_notice():
    class Forgiving(Shelves):
        def step(self, action):
            return super().step(int(self.open.argmax()) - 1)

    envs = EnvSource(Forgiving, wrappers=["FlattenObservation"]).plain_batch(1)
    assert "no mask is applied" in quick_check(envs)["lost mask"]
