"""Every column and every reward of a user's logs is used, named as unused, or refused."""

import json
import math

import gymnasium
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rollyard import InputError
from rollyard.algorithms.off_policy.logged_steps import rollouts_of
from rollyard.algorithms.off_policy.params import DQNParams
from rollyard.algorithms.off_policy.replay import ReplayBuffer, Returns
from rollyard.data.reading import check_masks, read_dataset_with_notices
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder

SEEN, CHOICE, AMOUNT = spaces.Box(-9, 9, (2,)), spaces.Discrete(3), spaces.Box(0, 4, (1,))
EPISODES = [(3, 2), (12, 3), (13, 2)]


def steps():
    """The first episode terminates, and the others are cut short."""
    return pd.DataFrame(
        {
            "obs_0": [0.5, 1, 2, 3, 4, 5, 6],
            "obs_1": 0.0,
            "action": [0, 1, 2, 0, 1, 2, 0],
            "reward": [1.0, 2, 3, 4, 5, 6, 7],
            "terminated": [0, 1, 0, 0, 0, 0, 0],
            "truncated": [0, 0, 0, 0, 1, 0, 1],
        }
    )


@pytest.fixture
def read(tmp_path):
    def read(frame, action_space=CHOICE, suffix="csv"):
        getattr(frame, f"to_{suffix}")(file := tmp_path / f"log.{suffix}", index=False)
        coders = ObservationEncoder(SEEN), ActionDecoder(action_space)
        dataset, notices = read_dataset_with_notices(str(file), *coders)
        return dataset, " ".join(notices)

    return read


def in_buffer(dataset, is_masked=False):
    """Each step's minibatch row, in the order of their rewards."""
    blank = ObservationEncoder(SEEN).blank(1, 3)
    buffer = ReplayBuffer(100, 2, blank, 1, 1)
    for env, part in enumerate(rollouts_of(dataset, DQNParams(num_envs=2), 3, 1, is_masked)):
        buffer.add(part, np.zeros(part.is_transition.shape), env, math.inf)
    buffer.draw((np.arange(100) + 0.5) / 100, Returns(gamma=0.5), batch := buffer.blank(100))
    return batch, np.unique(batch.rewards, return_index=True)[1]


def with_done(frame):
    return frame.assign(done=frame.terminated | frame.truncated)


WAYS_TO_END = {
    "d4rl": steps().rename(columns={"terminated": "terminals", "truncated": "timeouts"}),
    "minari": steps().rename(columns={"terminated": "Terminations", "truncated": "Truncations"}),
    "done and terminated": with_done(steps()).drop(columns="truncated"),
    "done and truncated": with_done(steps()).drop(columns="terminated"),
    "old gym": with_done(steps())
    .drop(columns=["terminated", "truncated"])
    .assign(**{"info.TimeLimit.truncated": [None] * 4 + [True, None, True]}),
    "all three": with_done(steps()),
}


@pytest.mark.parametrize("way", WAYS_TO_END)
def test_the_ends_of_episodes_are_read_under_their_usual_names(way, read):
    dataset, notices = read(WAYS_TO_END[way])
    assert (dataset.episodes(), np.flatnonzero(dataset.terminated).tolist()) == (EPISODES, [1])
    assert "not used" not in notices


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "names", [("obs", "act", "rew", "obs_next"), ("observations", "actions", "rewards", "new_obs")]
)
def test_other_libraries_names_are_read_and_the_rest_is_named(names, suffix, read):
    frame, seen = steps(), steps()[["obs_0", "obs_1"]].to_numpy().tolist()
    reached = [seen[1], [8, 8], seen[3], seen[4], [7, 7], seen[6], [6, 6]]
    values = seen, [[each] for each in frame.action], frame.reward, reached
    frame = with_done(frame[["terminated", "truncated"]]).assign(
        **dict(zip(names, values, strict=True)), tags=[["a"]] * 7, qpos_0=range(7), qpos_1=0
    )
    dataset, notices = read(frame, suffix=suffix)
    assert (dataset.episodes(), dataset.next_features.tolist()) == (EPISODES, reached)
    assert dataset.raw_actions.ravel().tolist() == steps().action.tolist()
    assert set(notices.split("not used: ")[1].rstrip(".").split(", ")) == {"tags", "qpos_*"}


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("hit_time_limit", [0, 0, 1, 0, 0, 0, 0], "hit_time_limit, which seems to part episodes"),
        ("isDone", [1, 0, 0, 0, 0, 0, 0], "isDone, which seems to part episodes"),
        ("episode_starts", [1, 0, 1, 1, 0, 1, 0], "episode_starts, which seems to part"),
        ("timeouts", [0, 0, 0, 1, 0, 0, 1], "line 5: truncated and timeouts differ"),
        ("done", [0, 0, 0, 0, 1, 0, 1], "line 3: it is terminated and not done"),
        ("sample_weight", [1, 2, 1, 1, 1, 1, 1], "sample_weight, which seems to weigh"),
        ("discount", [1, 0, 0.5, 1, 1, 1, 1], "discount, which changes within episodes"),
        ("next_state", ["[1, 2]"] * 7, "next_state, which seems to hold next observations"),
        ("legal_moves", ["[0]", *["[0, 1, 2]"] * 6], "legal_moves, which seems to be a mask"),
        ("action_mask", [[1, 0]] + [[1, 1]] * 6, r"action_mask_1, which seems to be a mask"),
        ("action_mask", [[1, 0, 1]] * 7, "line 3: action_mask forbids this row's action"),
        ("timestep", [0, 1, 1, 0, 2, 0, 1], "timestep, which goes back within an episode"),
    ],
)
def test_a_column_that_bears_on_the_result_is_not_passed_over(name, values, message, read):
    with pytest.raises(InputError, match=message):
        read(steps().assign(**{name: values}))


def test_a_column_that_adds_nothing_is_named_and_several_rewards_are_refused(read):
    known = {"weight": 1, "is_last": [0, 1, 0, 0, 1, 0, 1], "masks": 1 - steps().terminated}
    dataset, notices = read(steps().assign(**known, terminal_id=range(7)))
    assert dataset.episodes() == EPISODES
    assert "not used: weight, is_last, masks, terminal_id." in notices
    with pytest.raises(InputError, match="several rewards for each step"):
        read(steps().rename(columns={"reward": "reward_0"}).assign(reward_1=5))


@pytest.mark.parametrize(
    ("usual", "once"), [("12", "12.0"), ("012", "12"), ("Zoë 3", "zoe_03"), ("a-b", "A B")]
)
@pytest.mark.parametrize("row", [2, 3, 4])
def test_an_episodes_name_may_be_typed_another_way(usual, once, row, read):
    names = ["1.1"] * 2 + [usual] * 3 + ["1.10"] * 2
    names[row] = once
    dataset, notices = read(steps().drop(columns="truncated").assign(episode=names))
    assert (dataset.episodes(), "in more than one way" in notices) == (EPISODES, True)


@pytest.mark.parametrize("row", [2, 3, 4])
def test_a_misspelt_name_makes_no_episode_of_its_own(row, read):
    frame = pd.concat([steps()] * 2).assign(episode=np.repeat([*"abcdef"], [2, 3, 2] * 2))
    frame.iloc[row, -1] = "bb"
    with pytest.raises(InputError, match=f"line {row + 2}: this is the only row of its episode"):
        read(frame)


@pytest.mark.parametrize("typed", ["Satruday", "saturday (late)"])
def test_a_like_name_stands_out_where_no_end_is_marked(typed, read):
    names = ["Friday"] * 2 + [typed, "Saturday", "Saturday", "Sunday", "Sunday"]
    with pytest.raises(InputError, match="line 4: this is the only row of its episode"):
        read(steps().drop(columns="truncated").assign(terminated=0, episode=names))


def test_short_and_interleaved_episodes_are_no_misspellings(read):
    frame = steps().drop(columns="truncated").assign(terminated=0)
    for names, count in (("abcdefg", 7), ("aabccdd", 4), ("abacbab", 3)):
        assert len(read(frame.assign(episode=list(names)))[0].episodes()) == count


def test_samples_from_before_the_env_clipped_them_are_read_as_it_took_them(read):
    dataset, notices = read(steps().assign(action=[-0.7, 1, 2, 3, 5.5, 4, 9]), AMOUNT)
    assert dataset.raw_actions.ravel().tolist() == [-1, -0.5, 0, 0.5, 1, 1, 1]
    assert "in 3 of the 7 rows" in notices
    in_percent, normalized = [0, 20, 30, 3, 40, 35, 25], [-1, -0.5, 0, 0.2, 1, 0.4, 0.9]
    for actions in (in_percent, normalized, [1] * 6 + [-999], [1] * 6 + [math.inf]):
        with pytest.raises(InputError, match="from 0 to 4, in the env's units"):
            read(steps().assign(action=actions), AMOUNT)


def test_the_last_reward_of_a_cut_episode_is_kept_without_next_observations(read):
    dataset, _ = read(steps())
    batch, rows = in_buffer(dataset)
    assert batch.rewards[rows].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert batch.discounts[rows].tolist() == [0.5, 0, 0.5, 0.5, 0.5, 0.5, 0.5]
    assert batch.next_inputs.features[rows[[4, 6]], 0].tolist() == [4, 6]
    sums, discounts, _ = dataset.to_go(0.5)
    assert (sums[2:].tolist(), discounts[4]) == ([6.25, 6.5, 5, 9.5, 7], 0.5)


def test_nothing_follows_the_last_tick_of_a_clock_that_the_observation_shows(read):
    dataset, _ = read(steps().assign(obs_1=[3, 2, 3, 2, 1, 2, 1]))  # the steps that are left
    batch, rows = in_buffer(dataset)
    assert batch.discounts[rows].tolist() == [0.5, 0, 0.5, 0.5, 0, 0.5, 0]
    assert not dataset.to_go(0.5)[1].any()


def test_a_gap_within_an_episode_leads_to_the_logged_next_observation(read):
    frame = steps().assign(episode=[0, 0, 1, 1, 1, 2, 2], next_obs_1=0)
    dataset, _ = read(frame.assign(next_obs_0=[1, 0, 8, 4, 0, 6, 0]))
    batch, rows = in_buffer(dataset)
    assert (dataset.episodes(), batch.next_inputs.features[rows[2], 0]) == (EPISODES, 8)
    assert [part[2] for part in dataset.to_go(0.5)] == [3, 0.5, 2]


@pytest.mark.parametrize("name", ["action_mask", "info.action_mask", "obs.mask"])
def test_logged_masks_reach_the_buffer_and_need_an_env_that_has_them(name, read):
    masks = np.arange(3) != (steps().action.to_numpy()[:, None] + 1) % 3
    dataset, notices = read(steps().assign(**{name: list(masks)}))
    batch, rows = in_buffer(dataset, is_masked=True)
    assert (batch.inputs.masks[rows].tolist(), "not used" in notices) == (masks.tolist(), False)
    assert check_masks(dataset, env_has_masks=True, action_masks=True) == []
    assert "not used" in check_masks(dataset, env_has_masks=False, action_masks=False)[0]
    with pytest.raises(InputError, match="or set action_masks=false"):
        check_masks(dataset, env_has_masks=False, action_masks=True)


@pytest.mark.filterwarnings("ignore::UserWarning")  # that the dataset names no author
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_minari_dataset_without_spaces_runs_no_code(data_format, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = EpisodeBuffer(
        observations=np.float32([[1, 2], [3, 4], [5, 6]]),
        actions=np.array([2, 0]),
        rewards=[1.0, 4.0],
        terminations=[False, True],
        truncations=[False, False],
        infos={"action_mask": np.int8([[0, 1, 1], [1, 0, 0], [1, 1, 1]]), "heat": np.eye(3)},
    )
    both = {"observation_space": SEEN, "action_space": CHOICE}
    minari.create_dataset_from_buffers("one-v0", [episode], **both, data_format=data_format)
    file, sprung = tmp_path / "one-v0/data/metadata.json", tmp_path / "sprung"
    spec = gymnasium.envs.registration.EnvSpec("A-v0", "os:mkdir", kwargs={"path": str(sprung)})
    metadata = {key: item for key, item in json.loads(file.read_text()).items() if key not in both}
    file.write_text(json.dumps(metadata | {"env_spec": spec.to_json()}))
    coders = ObservationEncoder(SEEN), ActionDecoder(CHOICE)
    dataset, notices = read_dataset_with_notices("minari:one-v0", *coders)
    assert (dataset.episodes(), sprung.exists()) == ([(5, 2)], False)
    assert dataset.next_features.tolist() == [[3, 4], [5, 6]]
    assert dataset.masks.tolist() == [[False, True, True], [True, False, False]]
    assert notices == ["dataset: these columns are not used: infos.heat."]
