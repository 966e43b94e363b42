import csv
import io
import json
import math
import re

import numpy as np
import pytest

import rollyard
from rollyard import InputError
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.reports.report import Report
from rollyard.reports.trial_table import Importance, as_csv, importance, trial_rows
from rollyard.storage import journal
from rollyard.storage.run_folder import RunFolder
from rollyard.storage.trials import TrialRecord, ranked
from tests.e2e.command import Command
from tests.known_envs import Counter, Dial

HOSTILE = '<script>alert("x")</script> $a$ {{ 7 * 7 }}'


def record(number, **fields):
    return TrialRecord(f"{number:03}", "search", 0, number, **{"status": "finished"} | fields)


def test_finalists_rank_by_their_reruns_and_failures_rank_last():
    records = [
        record(0, status="failed", error="boom"),
        record(1, score=math.nan),
        record(2, status="pruned", score=99, env_steps=3),
        record(3, status="pruned", score=1, env_steps=6),
        record(4, score=1, rerun_score=0),
        record(5, score=3, curve_mean=1),
        record(6, score=3, curve_mean=2),
        record(7, score=9, rerun_score=4, is_finalist=True),
        record(8, score=5, rerun_score=5, is_finalist=True),
    ]
    assert [each.trial for each in ranked(records)] == [8, 7, 6, 5, 4, 1, 3, 2, 0]


def test_the_cause_of_a_failure_is_the_exceptions_own_line():
    error = (
        'The env failed:\nTraceback:\n  File "a.py", line 1\n    go()\nOSError: no\x1b key\nRetry.'
    )
    assert record(0, error=error).cause == "OSError: no  key"
    assert record(0, error="It diverged.\nLower it.").cause == "It diverged."


def test_text_stays_text_in_a_spreadsheet():
    values = ["=1+1", "@SUM(A1)", " -x", 'a,"b"\nc', -3.5, [64, 64]]
    records = [record(n, settings={"env_config.a": value}) for n, value in enumerate(values)]
    rows = list(csv.DictReader(io.StringIO(as_csv(trial_rows(records, ["env_config.a"])))))
    expected = ["'=1+1", "'@SUM(A1)", "' -x", 'a,"b"\nc', "-3.5", "[64, 64]"]
    assert [row["env_config.a"] for row in rows] == expected


def test_text_stays_text_in_the_report(stored):
    records = [record(0, settings={HOSTILE: HOSTILE}, error=HOSTILE)]
    run = stored(0, 1.0)
    page = Report(
        HOSTILE,
        [HOSTILE],
        warnings=[HOSTILE],
        groups={HOSTILE + r"$\nonsense$": [run]},
        trials=trial_rows(records, [HOSTILE]),
        trial_runs=[run],
        importance=Importance({HOSTILE: 1.0}, 0.5),
    ).as_html()
    assert "<script" not in page
    assert page.count("&lt;script&gt;alert(&#34;x&#34;)&lt;/script&gt; $a$ {{ 7 * 7 }}") == 8
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def test_importance_finds_the_setting_that_matters_and_none_in_noise():
    rng = np.random.default_rng(0)
    draws = [{"a": rng.random(), "b": rng.random(), "c": str(rng.integers(3))} for _ in range(40)]

    def shares(score):
        return importance(
            [record(n, settings=s, score=score(s)) for n, s in enumerate(draws)], "abc"
        )

    found = shares(lambda settings: -abs(settings["b"] - 0.5) + rng.normal(0, 0.02))
    assert next(iter(found.shares)) == "b"
    assert min(found.shares["b"], found.explained) > 0.6
    assert shares(lambda settings: rng.normal()).explained < 0.25
    assert shares(lambda settings: 500.0) == "All trials had the same score."
    assert importance([record(0)], "a") == "This takes at least 10 trials."


@pytest.fixture
def stored(tmp_path):
    """Writes the folder of a run that scored so; "failed" and "killed" end it otherwise."""

    def stored(seed, score, factory=None, **settings):
        settings = {"storage": str(tmp_path), "seed": seed} | settings
        run = RunFolder.create(
            resolve("CartPole-v1", keyword_layer(settings)).experiment, "", factory
        )
        points = ({"kind": "metrics", "step": n, "values": {"eval/return_mean": n}} for n in (1, 2))
        end = {"status": "FINISHED", "result": {"score": {"return_mean": score}}}
        end = {"status": score.upper(), "outcome": score} if isinstance(score, str) else end
        journal.append(run.journal_file, *points, {"kind": "end"} | end)
        return run

    return stored


def test_runs_are_grouped_by_their_settings_and_compared_with_the_first(stored, tmp_path):
    first = [stored(seed, 10.0 + seed, name="first") for seed in range(5)]
    for seed in range(5):
        stored(seed, 20.0 + seed + seed % 2, name="second", **{"params.lr": 0.5})
    few = [stored(0, 99.0, steps=5), stored(1, "failed", steps=5), stored(2, "killed", steps=5)]
    easier = stored(0, 500.0, max_episode_steps=7, env_config={"api_key": "hunter2hunter2"})
    folders = [first[0].path, tmp_path / "first", tmp_path / "second", *(r.path for r in few)]
    again = stored(0, 10.0)

    done = Command("compare", *folders, easier.path, again.path, "--json", cwd=tmp_path).finish()
    result = done.json()
    assert [(g["estimate"]["iqm"], g["estimate"]["seeds"]) for g in result["groups"]] == [
        (12, 5),
        (pytest.approx(22 + 2 / 3), 5),
        (None, 2),
        (500, 1),
    ]
    assert result["groups"][1]["settings"]["params.lr"] == 0.5
    assert result["verdicts"] == [
        "B is better than A.",
        "No verdict on C against A: too many runs failed.",
        "No verdict on D against A: their envs differ.",
    ]
    assert "not trained to its end" in result["warnings"][0]
    assert "has the settings and seed of" in result["warnings"][1]
    page = (tmp_path / "comparison.html").read_text()
    assert "B is better than A." in page
    assert "hunter2" not in page + json.dumps(result) + done.stderr


def test_envs_from_python_are_the_same_only_if_their_code_is(stored):
    runs = [stored(seed, 1.0, factory=make) for seed, make in enumerate((Dial, Dial, Counter))]
    result = rollyard.compare(*(run.path for run in runs))
    assert [group.estimate.seeds for group in result.groups] == [2, 1]
    assert result.verdicts == ["No verdict on B against A: their envs differ."]


def test_comparing_what_is_no_run_is_refused(stored, tmp_path):
    with pytest.raises(InputError, match="There is no run in"):
        rollyard.compare(tmp_path / "nowhere")
    with pytest.raises(InputError, match="at least one run that has trained to its end"):
        rollyard.compare(stored(0, "killed").path)
    with pytest.raises(InputError, match=r"must end in \.html"):
        rollyard.compare(tmp_path, report=tmp_path / "notes.txt")
