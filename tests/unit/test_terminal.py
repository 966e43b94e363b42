import re

import pytest

from rollyard import Score
from rollyard.api.progress import RunProgress
from rollyard.cli.summary import score_text
from rollyard.config.loading import resolve
from rollyard.reports.wording import number


def play_run(show=True):
    with RunProgress(resolve("CartPole-v1").experiment, show) as progress:
        progress.listen({"kind": "notice", "text": "[red]as typed[/red] :smile:"})
        for step in range(100, 60_001, 100):
            values = {"speed/steps_per_second": 500.0, "train/return_mean": 123.456}
            progress.listen({"kind": "metrics", "step": step, "values": values})


def test_without_a_terminal_there_is_one_line_for_each_tenth(capsys):
    play_run()
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.splitlines()[0] == "Note: [red]as typed[/red] :smile:"
    assert output.err.splitlines()[6:] == [
        " 60%   60,000 steps  return 123.5  500 steps/s  1:20 left"
    ]


def test_a_terminal_gets_one_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    play_run()
    text = re.sub(r"\x1b\[[\d;?]*\w", "", capsys.readouterr().err)
    assert re.search(r"━.* 60% return 123\.5  500 steps/s  1:20 left", text)
    assert text.count("\n") <= 2


def test_without_progress_only_notices_are_shown(capsys):
    play_run(show=False)
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("value", "text"), [(17715.2, "17,715"), (-172.44, "-172.4"), (3e-7, "3e-07")]
)
def test_a_return_of_any_scale_is_readable(value, text):
    assert number(value) == text


def test_the_summary_says_when_a_score_means_little():
    def summary(*fields):
        return score_text(Score(*fields), Score(*fields).warnings)

    assert "Warning" not in summary(10, 5, (4, 6), 3, 1, 0, 4, (0.5, 1.5))
    text = summary(10, 5, (2, 8), 3, 1, 4, 4, (-1, 3))
    assert "not clearly better than acting at random" in text
    assert "4 episodes had not ended" in text
    assert "not clearly better than the baseline" in text
    assert "is worse than the baseline" in summary(10, 5, (4, 6), 3, 1, 0, 7, (-3, -1))
