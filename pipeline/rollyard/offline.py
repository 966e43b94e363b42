"""Variables that keep Ray and MLflow from contacting anything on their own account.

Both libraries read them at import, so they must be set before it.
"""

MLFLOW_OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}

# Despite its name this holds on Linux too: at 0 the node's address stays 127.0.0.1, and with it
# everything that Ray listens on.
LOOPBACK_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

RAY_OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off Ray may still post one report to say so; this is no address to post to.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    LOOPBACK_VARIABLE: "0",
}
