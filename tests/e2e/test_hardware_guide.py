"""docs/hardware.md, run as it is written: from a simulator to a C program that runs the plant."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
import yaml

from tests.e2e.command import ROOT, Command

pytestmark = pytest.mark.slow

GUIDE = (ROOT / "docs/hardware.md").read_text().partition("## Randomising")[0]


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", GUIDE)


def test_the_guide_ends_with_a_c_program_that_holds_the_temperature(tmp_path):
    for file in ("envs/heater.py", "tuning/heater.yaml"):
        (tmp_path / file).parent.mkdir()
        shutil.copy(ROOT / file, tmp_path / file)
    example = yaml.safe_load((ROOT / "tuning/heater.yaml").read_text())
    assert example | yaml.safe_load(blocks("yaml")[0]) == example
    (tmp_path / "main.c").write_text(blocks("c")[0])
    train, export, build, run = map(shlex.split, "".join(blocks("sh")).splitlines())

    result = Command(*train[1:], "--json", cwd=tmp_path).finish().json()
    assert result["objective"]["constraints"]["info.cost"] <= 10
    assert result["lead_over_baseline_ci95"][0] > 2
    assert len(result["scenarios"]) == 12
    report = (tmp_path / result["report"]).read_text()
    assert "The lead over the baseline in return" in report
    assert "info.cost, which must be &lt;= 10" in report

    written = json.loads(Command(*export[1:], "--json", cwd=tmp_path).finish().stdout)
    assert (written["c"]["is_checked"], written["warnings"]) == (True, [])
    assert (written["c"]["flash_bytes"], written["c"]["ram_bytes"]) == (7868, 360)
    assert subprocess.check_output(build, cwd=tmp_path, stderr=subprocess.STDOUT) == b""
    printed = subprocess.check_output(run, cwd=tmp_path, text=True)
    block, element = map(float, re.findall(r"\d+\.\d", printed))
    assert (block, element < 95) == (pytest.approx(55, abs=1.5), True)
