"""The parts that a resume stands on."""

import random
import time

import pytest

import rollyard
from rollyard import InputError
from rollyard.tracking import journal
from rollyard.tracking.checkpoints import Checkpoints, packed
from rollyard.tracking.ownership import owned


def content(tmp_path, text):
    (folder := tmp_path / "content").mkdir(exist_ok=True)
    (folder / "state").write_text(text * 1000)
    return packed(folder)


def test_the_latest_two_and_the_best_are_kept_and_at_the_end_one_fewer(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    for number in range(1, 7):
        checkpoints.add(content(tmp_path, str(number)), is_best=number <= 2)
    assert [file.stem[16:] for file in checkpoints.files] == ["2_best", "5", "6"]
    checkpoints.keep(latest=1)
    assert [file.stem[16:] for file in checkpoints.files] == ["2_best", "6"]


def test_a_checkpoint_that_is_cut_or_garbled_gives_way_to_the_one_before(tmp_path):
    checkpoints, rng = Checkpoints(tmp_path / "checkpoints"), random.Random(0)
    checkpoints.add(before := content(tmp_path, "a"))
    whole = content(tmp_path, "b")
    cut = [whole[:length] for length in (0, len(whole) - 1, *rng.sample(range(len(whole)), 20))]
    for damaged in [*cut, bytes(len(whole)), whole.replace(b"bb", b"bc", 1)]:
        checkpoints.add(damaged)
        assert checkpoints.newest() == (before, ["checkpoint_000002.zip"])


def test_what_a_restored_run_repeats_is_left_out_metric_by_metric():
    def row(step, **values):
        return {"kind": "metrics", "step": step, "values": values}

    frontier = journal.Frontier([row(1, a=1), row(2, a=2)])
    again = [row(1, a=9), journal.notice("x"), row(2, a=9, final=5), row(3, a=3), row(3, a=9)]
    assert frontier.beyond(again) == [journal.notice("x"), row(2, final=5), row(3, a=3)]


def test_an_end_stands_until_a_resume_and_the_pause_costs_no_budget():
    began = time.time() - 1000
    events = [{"kind": "end", "time": began + 30}, {"kind": "resumed", "time": began + 990}]
    assert (journal.end_among(events[:1]), journal.end_among(events)) == (events[0], None)
    assert journal.seconds_spent(events, began) == pytest.approx(40, abs=5)


def test_a_folder_has_one_owner_at_a_time(tmp_path):
    with owned(tmp_path), pytest.raises(InputError, match="is still running"), owned(tmp_path):
        pass
    with owned(tmp_path) as lock:
        assert lock > 2


def test_resuming_where_there_is_no_run_says_so(tmp_path):
    with pytest.raises(InputError, match="There is no run in"):
        rollyard.resume(tmp_path / "nothing")
