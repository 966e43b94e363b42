import compileall
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import rollyard
from rollyard.core.variables import HUB_NO_TELEMETRY, MLFLOW_NO_TELEMETRY, RAY_NO_TELEMETRY

gc.set_threshold(100_000)  # as in the helper processes of a run, and for the same reason

# Before any test module imports Ray or MLflow, which read these at import. RLlib writes under HOME.
HOME = tempfile.mkdtemp(prefix="rollyard-home")
os.environ.update(RAY_NO_TELEMETRY | MLFLOW_NO_TELEMETRY)
os.environ.update(HOME=HOME, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", SDL_VIDEODRIVER="dummy")
os.environ.update(HUB_NO_TELEMETRY, HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true")
os.environ["ROLLYARD_TRUST_FILE"] = f"{HOME}/trusted"
PLACES = ("MLFLOW_TRACKING_URI", "ROLLYARD_STORAGE", "RAY_ADDRESS")
for name in PLACES:
    os.environ.pop(name, None)
SHARING_A_SWEEP = ("e2e.test_dashboard", "e2e.test_resume", "e2e.test_tune")  # the fixture `tuned`
# A process can start Ray only once, so it must never come back to the contract tests. The short
# unit tests go last, so that all processes end at about the same time.
FOLDER_ORDER = {"contract": -1, "unit": 1}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """Left set, these would fail whichever tests this process happens to run next."""
    yield
    assert [name for name in PLACES if os.environ.pop(name, None)] == []


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Order the tests, and keep each file in one process."""
    items.sort(key=lambda item: FOLDER_ORDER.get(item.path.parent.name, 0))
    for item in items:
        group = f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group("tuned" if group in SHARING_A_SWEEP else group))


def pytest_configure():
    """Where Python is told to write no bytecode, each of many processes would compile it anew."""
    compileall.compile_dir(Path(rollyard.__file__).parent, quiet=2)


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)
