"""Environment variables: those that turn telemetry off, and setting some for a block."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

# Ray and MLflow read these at import, so they must be set before it.
MLFLOW_NO_TELEMETRY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}

# Without the second, Transformers asks the Hub to convert a model that has no safetensors file.
HUB_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DISABLE_SAFETENSORS_CONVERSION": "1"}

# Despite its name this holds on Linux too: at 0 the node's address stays 127.0.0.1, and with it
# everything that Ray listens on.
LOOPBACK_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
NICENESS_VARIABLE = "RAY_worker_niceness"

# Set for a trial that has the machine to itself, where that has more than one core.
SPARE_CORE_VARIABLE = "ROLLYARD_SPARE_CORE"
# Added to each worker index, so that the trials on a machine have different ones.
FIRST_WORKER_VARIABLE = "ROLLYARD_FIRST_WORKER"

RAY_NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off Ray may still post one report to say so; this is no address to post to.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    LOOPBACK_VARIABLE: "0",
}


def expanded(values: Mapping[str, str]) -> dict[str, str]:
    """As Ray does for its workers: `${NAME}` is its value, or nothing if it is unset."""
    return {
        name: re.sub(r"\$\{[A-Z0-9_]+\}", "", os.path.expandvars(value))
        for name, value in values.items()
    }


@contextlib.contextmanager
def variables_set(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
