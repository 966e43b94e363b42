"""Reading users' logs, and recording a policy's."""

import gymnasium
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from gymnasium import spaces
from pyarrow import parquet

import rollyard
from rollyard import InputError
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve, to_yaml
from rollyard.data import reading
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from tests.unit.test_onnx import untrained

SEEN, ACTED = spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=-1)
LOG = """\
episode,step,obs_0,obs_1,action,reward,terminated,truncated
7,0,0.5,-1200.5,-1,1.5,false,false
7,1,0.25,2,1,-2,true,false
8,0,3,4,0,4,false,false
8,1,5,6,0,8,false,true
"""
HEADER, *ROWS = LOG.splitlines()


def read(path, observation_space=SEEN, action_space=ACTED):
    coders = ObservationEncoder(observation_space), ActionDecoder(action_space)
    return reading.read_dataset(str(path), *coders)


def saved(folder, text, encoding="utf-8", name="log.csv"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder


def assert_is_the_log(dataset):
    assert dataset.features.tolist() == [[0.5, -1200.5], [0.25, 2], [3, 4], [5, 6]]
    assert dataset.raw_actions.tolist() == [[0], [2], [1], [1]]
    assert dataset.next_features[[0, 2]].tolist() == [[0.25, 2], [5, 6]]
    assert dataset.terminated.tolist() == [False, True, False, False]
    assert dataset.with_next().tolist() == [0, 1, 2]
    assert dataset.episodes() == [(-0.5, 2), (12, 2)]


GERMAN = LOG.replace(",", ";").replace(".", ",")
AS_PEOPLE_SAVE_IT = {
    "clean": LOG,
    "windows": "\ufeff" + LOG.replace("\n", "\r\n"),
    "semicolons and decimal commas": f"sep=;\n{GERMAN}",
    "tabs": LOG.replace(",", "\t"),
    "padded": LOG.replace(",", " , ").replace("\n", ",,\n\n"),
    "titled": f"Läufe vom März\n\n{LOG}",
    "headings": LOG.replace("obs_0,obs_1,action,reward", "Obs 0,observation[1],ACTION,Rewards"),
    "spreadsheet": LOG.replace("true", "TRUE").replace("-1200.5", '"-1.2005E+03"'),
    "end flags alone": "\n".join(line.split(",", 2)[2] for line in LOG.splitlines()),
    "tuples of one": LOG.replace(",-1,", ',"(-1,)",').replace("2,1,-2", '2,"(1,)",-2'),
    "an unused array": "\n".join([f"{HEADER},obs_image", *(f"{row},[0 ... 0]" for row in ROWS)]),
    "floats": LOG.replace("false", "0.0").replace("true", "1").replace(",-1,", ",-1.0,"),
    "typographic minus": LOG.replace("-", "\N{MINUS SIGN}"),
    "named episodes": LOG.replace("\n7,", "\nMonday,").replace("\n8,", "\nFriday,"),
    "two files joined": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "shuffled": "\n".join([HEADER, ROWS[1], ROWS[3], ROWS[2], ROWS[0]]),
    "short rows": LOG.replace("truncated", "truncated,note"),
    "a space before a quote": LOG.replace(",1.5,", ', "1.5",'),
    "other columns": "\n".join([f",note,{HEADER}", *(f'0,"a,\nb",{row}' for row in ROWS)]),
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_csv_file_as_people_save_it_reads_as_a_clean_one(form, encoding, tmp_path):
    text = AS_PEOPLE_SAVE_IT[form]
    assert_is_the_log(
        read(saved(tmp_path, text.lstrip("\ufeff" * (encoding != "utf-8")), encoding))
    )


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16-le", "utf-32", "shift-jis"])
def test_a_csv_file_may_have_any_usual_encoding(encoding, tmp_path):
    title = "三月の記録" if encoding == "shift-jis" else "Läufe vom März"
    assert_is_the_log(read(saved(tmp_path, f"{title}\n{LOG}", encoding)))


def test_parquet_may_hold_lists_and_a_folder_many_files(tmp_path):
    frame = pd.read_csv(saved(tmp_path, LOG) / "log.csv")
    frame["obs"] = frame[["obs_0", "obs_1"]].to_numpy().tolist()
    frame = frame.drop(columns=["obs_0", "obs_1", "step"]).assign(episode=0, tags=[[], ["a"]] * 2)
    (folder := tmp_path / "logs/later").mkdir(parents=True)
    frame[:2].to_parquet(folder.parent / "a.parquet")
    frame[2:].astype({"episode": "category"}).to_parquet(folder / "b.PARQUET")
    for name in ("_SUCCESS", "~$a.csv", "notes.xlsx"):
        (folder / name).write_text("not data")
    assert_is_the_log(read(folder.parent))
    assert reading.files_of(str(folder.parent))[1] == [folder / "notes.xlsx"]


def test_nested_spaces_have_a_column_for_each_number(tmp_path):
    seen = spaces.Dict(place=spaces.Box(0, 9, (2, 2)), kind=spaces.Discrete(3, start=1))
    acted = spaces.Tuple([spaces.Box(0, 10, (1,)), spaces.MultiDiscrete([2, 3])])
    row = {"episode": 0, "obs": {"kind": 2, "place": [[1, 2], [3, 4]]}, "reward": 1}
    row |= {"action.0": 10.001, "action.1": [1, 2], "terminated": True}
    parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "log.parquet")
    dataset, encoder = read(tmp_path, seen, acted), ObservationEncoder(seen)
    encoder.write(row["obs"], (expected := encoder.blank(1, 0)).at(0))
    assert dataset.features.tolist() == expected.features.tolist()
    assert dataset.raw_actions.tolist() == [[1, 2, 1]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25", "n/a", "line 3: obs_0 is 'n/a', and must be a finite number"),
        ("0.25", "1e39", "line 3: obs_0 is '1e39'"),
        (",-2,", ",,", "line 3: reward is empty"),
        ("4,0,4", "4,2,4", "line 4: action is '2', and must be a whole number from -1 to 1"),
        ("4,0,4", "4,0.5,4", "line 4: action is '0.5'"),
        ("-2,true", "-2,maybe", "line 3: terminated is 'maybe', and must be true or false"),
        ("8,1,", "8,2,", "line 5: step 2 comes after its episode's step 0 in line 4"),
        ("8,1,", "8,0,", "line 5: step 0 comes after its episode's step 0"),
        ("1.5,false", "1.5,true", "line 3: its episode has ended in line 2"),
        ("8,1,", ",1,", "line 5: episode is empty"),
        ("0.25", "0,25", "line 3: there are 9 cells under 8 names"),
        ("0.25", '"n/\na"', "line 3: obs_0 is"),
        ("obs_1", "speed", "lacks the columns obs_1, which this env needs. It has episode"),
        ("terminated,truncated", "done,note", "lacks the column terminated.*time limit"),
        ("truncated", "obs_2", "has the column obs_2, which this env's spaces have no place for"),
        ("truncated", "next_obs_0", "lacks the columns next_obs_1"),
        ("truncated", "reward", "has 2 columns named reward"),
        (",-2,", ',"[1 4]",', r"line 3: reward is '\[1 4\]'"),
        (HEADER, f"{ROWS[0]}\n{HEADER}", "line 1: this row stands above the names"),
        (LOG, "obs,action,reward,terminated\n[1 ... 2],0,0,0", 'line 2: obs holds "..."'),
        ("-1200.5", "(1200.5)", r"line 2: obs_1 is '\(1200.5\)', and must be a finite number"),
        ("-1200.5", '"-1,200.5"', "line 2: obs_1 is -1,200.5, whose comma may mark"),
        ("0.25", '"0,25"', "line 3: obs_0 is 0,25, whose comma may mark"),
        (HEADER, f"{HEADER}\n,,m,m/s,,EUR,(0/1),", r"line 2: terminated is '\(0/1\)'"),
        (LOG, "[1 2],[0],-1.0,False\nobs,action,reward,terminated", "line 1: this row stands"),
        (HEADER, "", "has no line that names its columns"),
        (LOG, HEADER, "has no rows"),
        (LOG, f'{HEADER}\n0,0,"1,200",0,0,0,0,0', "line 2: obs_0 is 1,200, whose comma may mark"),
    ],
)
def test_a_bad_row_or_column_is_named(old, new, message, tmp_path):
    with pytest.raises(InputError, match=f"^dataset: {tmp_path}.*{message}"):
        read(saved(tmp_path, LOG.replace(old, new)))


def test_what_cannot_be_read_says_why(tmp_path, monkeypatch):
    for path, message in (("nowhere", "does not exist"), (tmp_path, "no .parquet or .csv file")):
        with pytest.raises(InputError, match=message):
            read(path)
    with pytest.raises(InputError, match=r"torn\.parquet cannot be read"):
        read(saved(tmp_path, "PAR1", name="torn.parquet") / "torn.parquet")
    newer = pa.table({"episode": [0]}, metadata={"rollyard_dataset_version": "2"})
    parquet.write_table(newer, tmp_path / "newer.parquet")
    with pytest.raises(InputError, match="newer Rollyard"):
        read(tmp_path / "newer.parquet")
    monkeypatch.setattr(reading, "MAX_STEPS", 3)
    with pytest.raises(InputError, match="past the limit of 3 steps"):
        read(saved(tmp_path, LOG) / "log.csv")


def test_returns_stop_at_a_termination_and_lean_on_the_critic_elsewhere(tmp_path):
    sums, discounts, last = read(saved(tmp_path, LOG)).to_go(0.5)
    assert (sums.tolist(), last.tolist()) == ([0.5, -2, 8, 8], [1, 1, 3, 3])
    assert discounts.tolist() == [0, 0, 0.25, 0.5]
    ahead = ["next_obs_0,next_obs_1", "0.25,2", ",", "5,6", "7,8"]
    dataset = read(
        saved(tmp_path, "\n".join(map(",".join, zip([HEADER, *ROWS], ahead, strict=True))))
    )
    sums, discounts, _ = dataset.to_go(0.5)
    assert (sums.tolist(), discounts.tolist()) == ([0.5, -2, 8, 8], [0, 0, 0.25, 0.5])
    assert dataset.next_features[3].tolist() == [7, 8]


def policy_for(name, folder, **settings):
    env = gymnasium.make(name)
    policy = untrained(env.observation_space, env.action_space)
    policy.save(folder)
    (folder / "experiment.yaml").write_text(
        to_yaml(resolve(name, keyword_layer(settings)).experiment)
    )
    return env, policy


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_recording_has_whole_episodes_of_the_policy_and_reads_back(name, tmp_path):
    env, policy = policy_for(name, tmp_path / "policy", **{"params.num_envs": 2})
    made = rollyard.record(tmp_path / "policy", output=tmp_path / "data", episodes=5)
    frame, dataset = (
        pd.read_parquet(tmp_path / "data"),
        read(made.file, env.observation_space, env.action_space),
    )
    assert (made.episodes, made.steps) == (frame.episode.nunique(), len(frame))
    assert made.return_mean == pytest.approx(np.mean([each for each, _ in dataset.episodes()]))
    assert (frame.terminated ^ frame.truncated).tolist() == dataset.ends.tolist()
    assert frame.truncated.sum() == (5 if name == "Pendulum-v1" else 0)
    observations = frame.filter(regex="^obs").to_numpy()
    assert len(np.unique(observations[frame.step == 0], axis=0)) > 3
    np.testing.assert_allclose(np.ravel([*map(policy.act, observations)]), frame.action, atol=1e-5)
    within = np.flatnonzero(~dataset.ends)
    np.testing.assert_array_equal(dataset.next_features[within], dataset.features[within + 1])
    if name == "CartPole-v1":  # the last observation is the fallen pole, and no new episode's
        assert (frame.next_obs_2[frame.terminated].abs() > 0.2).all()


def test_recording_repeats_with_its_seed_and_overwrites_nothing(tmp_path):
    policy_for("CartPole-v1", tmp_path)

    def recorded(name, **options):
        made = rollyard.record(tmp_path, output=tmp_path / name, episodes=3, **options)
        return made.file.read_bytes()

    first = recorded("a", sample=True)
    assert first == recorded("b", sample=True)
    assert len({first, recorded("c"), recorded("d", sample=True, seed=1)}) == 3
    with pytest.raises(InputError, match=r"exists\. Name another folder"):
        recorded("a")
    with pytest.raises(InputError, match="past a dataset's limit"):
        rollyard.record(tmp_path, output=tmp_path / "e", episodes=10**9)
    assert (tmp_path / "a/episodes.parquet").read_bytes() == first
    assert list((tmp_path / "e").iterdir()) == []


@pytest.mark.parametrize(
    "cell",
    [np.array, list, tuple, lambda row: [np.float32(x) for x in row], lambda x: np.array([x])],
)
def test_arrays_in_cells_read_as_pandas_saves_them(cell, tmp_path):
    frame = pd.read_csv(saved(tmp_path, LOG) / "log.csv")
    frame["obs"] = [cell(row) for row in frame[["obs_0", "obs_1"]].to_numpy().tolist()]
    frame.drop(columns=["obs_0", "obs_1"]).to_csv(tmp_path / "log.csv")
    assert_is_the_log(read(tmp_path))


def test_a_tuple_of_one_is_its_element(tmp_path):
    saved(tmp_path, 'obs,action,reward,terminated\n"(5,)","(1,)","(5,)",0\n"(6,)","(0,)","(-2,)",1')
    dataset = read(tmp_path, spaces.Box(0, 9, (1,)))
    assert (dataset.features.tolist(), dataset.rewards.tolist()) == ([[5], [6]], [5, -2])


def test_no_row_is_left_out_without_a_word(tmp_path):
    header = "episode,obs_0,obs_1,action,reward,terminated"
    coders = ObservationEncoder(SEEN), ActionDecoder(ACTED)
    saved(tmp_path, f"{header}\na,1.,1.,1.,7.,false\na,2,2,1,8,true")
    dataset, notices = reading.read_dataset_with_notices(str(tmp_path), *coders)
    assert (dataset.rewards.tolist(), notices) == ([7, 8], [])


def test_without_an_episode_column_no_two_episodes_are_joined(tmp_path):
    rows = "a,1,0,0,1,0\nb,5,0,0,1,0\na,2,0,0,1,1\nb,6,0,0,1,1"
    with pytest.raises(InputError, match="line 3: session_id changes within an episode"):
        read(saved(tmp_path, f"session_id,obs_0,obs_1,action,reward,terminated\n{rows}"))
    header = "obs_0,obs_1,next_obs_0,next_obs_1,action,reward,terminated"
    saved(tmp_path, f"{header}\n1,0,2,0,0,1,0\n2,0,3,0,0,1,0\n7,0,8,0,0,1,0")
    assert read(tmp_path).episodes() == [(2, 2), (1, 1)]
