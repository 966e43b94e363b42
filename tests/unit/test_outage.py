from types import SimpleNamespace

from rollyard.storage import journal
from rollyard.tracking import writer
from tests.trials import scratch_run


def test_a_slow_catch_up_retries_for_half_a_minute_from_its_first_failure(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(writer, "time", clock)
    run = scratch_run()
    journal.append(run.journal_file, {"kind": "end"})
    outage, retries = writer.Outage(run, "http://127.0.0.1:1"), []
    for seconds in (100.0, 129.0, 131.0):
        clock.monotonic = lambda seconds=seconds: seconds
        retries.append(outage.is_worth_another_try(ConnectionError()))
    assert retries == [True, True, False]
