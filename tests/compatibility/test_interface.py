"""Programs written against any release keep working."""

import json
from pathlib import Path

import pytest

from tests.compatibility.interface import interface

STORED = Path(__file__).parents[1] / "stored"
# CHANGELOG.md has the upgrade step for each.
DELETED = {(name, "params.rllib") for name in ("dqn", "sac", "bc", "marwil", "cql", "iql")}


@pytest.fixture(params=["0.1.0", "0.2.0"])
def released(request):
    return json.loads((STORED / f"interface-{request.param}.json").read_text())


def test_every_name_flag_and_setting_is_still_there(released):
    now = interface()
    for section in ("members", "commands", "settings"):
        for name, entries in released[section].items():
            for entry in entries:
                if section == "commands":
                    assert any(set(entry) <= set(flags) for flags in now[section][name]), entry
                elif (name, entry) not in DELETED:
                    assert entry in now[section][name], (name, entry)


def test_every_call_that_was_valid_still_is(released):
    for name, before in released["signatures"].items():
        now = interface()["signatures"][name]
        positional = [each for each in before if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, name
        assert [each for each in before if each not in now] == [], name
        added = [each for each in now if each not in before]
        assert all(is_optional or kind.startswith("VAR") for _, kind, is_optional in added), name
