"""Reading a table on its own columns, and the policy that speaks its language."""

import numpy as np
import pandas as pd
import pytest

import rollyard
from rollyard import InputError
from rollyard.api.checking import check
from rollyard.config.columns import Columns
from rollyard.config.layers import command_line_layer, keyword_layer
from rollyard.config.loading import resolve
from rollyard.data.tables.logs import read_logs
from rollyard.tasks.logs.parts import is_held_out
from tests.datasets import logged
from tests.known_envs import Mixer
from tests.trials import train

VISITS = """\
patient,day,ward,weight,dose,chance,outcome
Ann,1,East,61.5,low,0.5,1
Ann,2,east ,,high,0.25,-2.5
Bo,5,West,80,none,1,0
"""
COLUMNS = {"observation": ["ward", "weight"], "action": "dose", "reward": "outcome"}
COLUMNS |= {"probability": "chance", "episode": "patient", "step": "day"}


@pytest.fixture
def read(tmp_path):
    def read(text=VISITS, encoding="utf-8", **columns):
        (file := tmp_path / "visits.csv").write_text(text, encoding)
        return read_logs([str(file)], Columns(**COLUMNS | columns))

    return read


def contents(logs):
    return logs.steps.digest(), logs.probabilities.tolist(), logs.keys.tolist()


def test_text_empty_cells_and_episodes(read):
    logs = read()
    ward, weight = logs.layout.observations
    assert (ward.categories, weight.fill) == (("East", "West"), 70.75)
    assert logs.layout.actions[0].categories == ("high", "low", "none")
    ann = logs.only(logs.lengths == 2)
    assert ann.steps.features.tolist() == [[1, 0, 61.5, 0], [1, 0, 70.75, 1]]
    assert (ann.steps.raw_actions.tolist(), ann.probabilities.tolist()) == ([[1], [0]], [0.5, 0.25])
    assert (ann.steps.terminated.tolist(), ann.returns.tolist()) == ([False, True], [-1.5])
    assert not read(ends="truncated").steps.terminated.any()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "Visits of March\n\n" + text.replace(",", " , ").replace("\n", "\r\n"),
        lambda text: text.upper().replace("EAST ", "East."),
        lambda text: text.replace(" ,,", ",N/A,"),
        lambda text: (
            text.replace(",1,E", ",2026-03-31,E")
            .replace(",2,", ",2026-04-01,")
            .replace(",5,", ",2025-01-01,")
        ),
        lambda text: text.replace("Ann,2", " ann,2").replace("-2.5", "\N{MINUS SIGN}2.5"),
    ],
    ids=["reversed", "decimal commas", "title", "capitals", "N/A", "dates", "spelling"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(read, change):
    assert contents(read(change(VISITS), "utf-16")) == contents(read())


def test_parquet_and_several_files_read_as_one_csv(read, tmp_path):
    expected, table = contents(read()), pd.read_csv(tmp_path / "visits.csv")
    (folder := tmp_path / "months").mkdir()
    table[:1].astype({"weight": np.float32}).to_parquet(folder / "b.parquet")
    table[1:].to_csv(folder / "a.csv", index=False)
    assert contents(read_logs([str(folder)], Columns(**COLUMNS))) == expected


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (",0.25,", ",0,", r"line 3: chance is '0', and must be above 0 and at most 1"),
        (",0.25,", ",25,", r"line 3: chance is '25', and must be above 0 and at most 1"),
        (",0.25,", ",25%,", r"line 3: chance is '25%'"),
        ("Ann,2", "Ann,1", r"line 3: its episode already has this step, in .*line 2"),
        ("Ann,2", ",2", r"line 3: patient is empty"),
        ("Ann,2", "Ann,monday", r"line 3: day is 'monday', and must be a number"),
        (",80,", ",80 kg,", r"line 4: weight is '80 kg', in a column that seems to hold numbers"),
        (",80,", ",1e99,", r"line 4: weight is 1e\+99, and must be a finite number"),
        (
            ",80,",
            ',"1,080",',
            r"line 4: weight is 1,080, whose comma may mark decimals or thousands",
        ),
        ("high", "", r"line 3: dose is empty"),
        ("-2.5", "", r"line 3: outcome is empty.*columns.empty_reward"),
        ("-2.5", "bad", r"line 3: outcome is 'bad', and must be a finite number"),
        ("weight", "wieght", r"no column weight.*Did you mean wieght"),
    ],
)
def test_bad_input_names_its_row(read, old, new, error):
    with pytest.raises(InputError, match=error):
        read(VISITS.replace(old, new))


def test_an_empty_reward_is_zero_or_leaves_out_its_episode_if_told(read):
    text = VISITS.replace("-2.5", "")
    assert sorted(read(text, empty_reward="zero").returns) == [0, 1]
    skipped = read(text, empty_reward="skip")
    assert skipped.lengths.tolist() == [1]
    assert any("1 of the 2 episodes lack a reward" in text for text in skipped.notices)


def test_numbers_as_actions_are_categories_if_they_are_few_and_repeat(read):
    def action(doses, **columns):
        rows = "".join(f"{n},1,a,1,{dose},,0\n" for n, dose in enumerate(doses))
        return read(VISITS.splitlines(True)[0] + rows, **columns).layout.actions[0]

    assert action([10, 8, 8.0, 12] * 4).categories == (8, 10, 12)
    wide = action(range(30))
    assert (wide.categories, wide.low, wide.high, wide.is_whole) == (None, 0, 29, True)
    assert action(range(30), categorical="dose").categories == tuple(range(30))
    assert action([0.5, 1] * 9, continuous="dose").categories is None
    assert action(["yes", "no"] * 9).categories == ("no", "yes")


def test_masks_as_a_list_or_as_flags(read):
    cells = ["open,may", '"low, none",no', "high|LOW,yes", "*,1"]
    text = "".join(
        f"{line},{more}\n" for line, more in zip(VISITS.splitlines(), cells, strict=True)
    )
    for mask, expected in (
        ("open", [[0, 1, 1], [1, 1, 0]]),
        ({"high": "may"}, [[0, 1, 1], [1, 1, 1]]),
    ):
        logs = read(text, mask=mask)
        assert logs.only(logs.lengths == 2).steps.masks.tolist() == expected
    with pytest.raises(InputError, match="line 2: the mask forbids this row's action"):
        read(text, mask={"low": "may"})
    with pytest.raises(InputError, match=r"line 3: the mask lists 'loww'.* means 'low'"):
        read(text.replace("LOW", "loww"), mask="open")


def test_equal_rows_are_split_at_random_and_stay_where_they_are_when_more_are_added(tmp_path):
    def held_out(count):
        pd.DataFrame({"obs": 1, "action": 0, "reward": [1] * count}).to_csv(tmp_path / "a.csv")
        logs = read_logs([str(tmp_path)], Columns())
        return set(logs.keys[is_held_out(logs)].tolist())

    assert 220 < len(held_out(1000)) < 280
    assert held_out(1000) < held_out(2000)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("algorithm=ppo", "ppo needs an env.*bc, marwil, cql, iql"),
        ("evaluation.episodes=5", "evaluation.episodes: logs with no env have no use for this"),
        ("policy.frames=2", "policy.frames: logs with no env have no use for this"),
        ("columns.observation=[a,b] columns.reward=b", "b is not known before the decision"),
        ("env=CartPole-v1 algorithm=bc columns.reward=b", "columns: this is for logs with no env"),
        ("columns.rewrad=b", "Did you mean columns.reward"),
    ],
)
def test_settings_that_logs_cannot_use_are_refused(arguments, error):
    with pytest.raises(InputError, match=error):
        resolve("visits.csv", command_line_layer(arguments.split()))


def shop(rows=1500):
    """The east likes calls and the west likes mail, unless the age is unknown."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"region": rng.choice(["east", "west"], rows), "may_call": True})
    table["age"] = np.where(rng.random(rows) < 0.3, np.nan, rng.integers(20, 80, rows))
    table["offer"] = rng.choice(["call", "mail", "wait"], rows, p=[0.2, 0.2, 0.6])
    best = np.where(table.age.isna(), "wait", np.where(table.region == "east", "call", "mail"))
    return table.assign(profit=5.0 * (table.offer == best), sold=table.offer == best)


SHOP = {"observation": ["region", "age"], "action": "offer", "reward": "profit"}


def test_check_says_what_the_logs_cover_and_finds_a_leak(tmp_path):
    (table := shop()).to_csv(file := tmp_path / "shop.csv", index=False)
    columns = SHOP | {"observation": ["region", "age", "sold"]}
    survey = check(resolve(file, keyword_layer({"columns": columns})))
    found = survey.details["logs"]
    assert found["action_shares"]["offer"] == pytest.approx(dict(table.offer.value_counts(True)))
    assert (found["outcome_columns"], sum(found["episodes"].values())) == (["sold"], 1500)
    plain = check(resolve(file, keyword_layer({"columns": SHOP})))
    assert plain.details["logs"]["explored"] == pytest.approx(0.4, abs=0.04)
    assert "sold seems to hold the outcome" in survey.notices["outcome in sold"]
    table.assign(age=table.offer, probability=0.4).to_csv(file, index=False)
    subjects = check(resolve(file, keyword_layer({"columns": SHOP}))).notices.keys()
    assert subjects & {"action in age", "action in region", "explored"} == {"action in age"}
    table.assign(offer=table.region).to_csv(file, index=False)
    assert (
        "hardly ever" in check(resolve(file, keyword_layer({"columns": SHOP}))).notices["explored"]
    )


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    shop().to_csv(file := tmp_path_factory.mktemp("shop") / "shop.csv", index=False)
    columns = SHOP | {"mask": {"call": "may_call"}}
    result, _ = train(file, columns=columns, steps=60_000, evaluation={"every": 60_000})
    return rollyard.load_policy(result)


def test_the_policy_speaks_the_tables_language(policy):
    rows = [
        {"region": "east", "age": 30, "may_call": True, "name": "Ann"},
        {"Region": " West", "age": "30", "may_call": "yes"},
        {"region": "east", "age": None, "may_call": 1},
    ]
    assert (
        list(map(policy.act, rows)) == policy.act_batch(rows).tolist() == ["call", "mail", "wait"]
    )
    table = pd.DataFrame([rows[0], rows[2]], index=[7, 3])
    assert policy.act_batch(table).tolist() == ["call", "wait"]
    assert policy.act(table.iloc[0]) == policy.act(["east", 30], action_mask=[1, 1, 1]) == "call"
    assert policy.act(rows[0] | {"may_call": False}, action_mask=[1, 1, 1]) != "call"
    with pytest.raises(InputError, match=r"may_call is missing\. This policy acts under masks"):
        policy.act(["east", 30])
    assert (policy.actions, policy.probabilities(rows[1]).tolist()) == (
        ["call", "mail", "wait"],
        [0, 1, 0],
    )
    sampled = policy.probabilities(rows[0], [0, 1, 1], sample=True)
    assert (sampled[0], sampled.sum(), sampled.max() < 1) == (0, pytest.approx(1), True)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (
            {"region": "eastt"},
            "region is 'eastt', which the policy's logs never had. Did you mean east",
        ),
        ({"region": None}, "region is empty, which it never was"),
        ({"age": "old"}, "age is 'old', and must be one number"),
        ({"age": float("inf")}, "age is inf, and must be a finite number"),
        ({"may_call": "maybe"}, "must have true or false for each of the 3 options"),
    ],
)
def test_a_row_that_the_policy_cannot_read_names_its_field(policy, change, error):
    good = {"region": "east", "age": 30, "may_call": True}
    with pytest.raises(InputError, match=error):
        policy.act(good | change)
    with pytest.raises(InputError, match=f"In row 1 of the batch: .*{error}"):
        policy.act_batch(pd.DataFrame([good, good | change]))
    with pytest.raises(InputError, match="age is missing"):
        policy.act({"region": "east"})


def test_the_names_of_record_need_no_columns_and_several_actions_come_by_name(tmp_path):
    logged(Mixer("both"), 30).to_parquet(tmp_path / "log.parquet")
    result, notices = train(tmp_path, steps=40_000, evaluation={"every": 40_000})
    action = rollyard.load_policy(result).act(np.float32([1000]))
    assert (list(action), action["action.0_0"]) == (["action.0_0", "action.1_0", "action.1_1"], 6)
    assert 2 < min(action["action.1_0"], action["action.1_1"]) <= 5
    assert len(notices) == 1
    assert "no column counts the steps" in notices[0]


def test_a_rare_category_that_is_like_a_common_one_gets_a_notice(read):
    rows = "".join(f"P{n},1,East,1,low,1,0\n" for n in range(30)) + "Q,1,<b>East</b>,1,low,1,0"
    assert "line 35: ward is '<b>East</b>', which is read as a" in "".join(
        read(VISITS + rows).notices
    )


def test_na_among_categories_gets_a_notice(tmp_path):
    (file := tmp_path / "regions.csv").write_text("region,offer,paid\n" + "NA,a,1\nEU,b,0\n" * 30)
    columns = {"observation": ["region"], "action": ["offer"], "reward": "paid"}
    (notice,) = [
        text for text in read_logs([str(file)], Columns(**columns)).notices if "NA" in text
    ]
    assert "in region, 'NA' is read as an empty cell" in notice
