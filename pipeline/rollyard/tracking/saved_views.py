"""The dashboard's saved views, which a run's links name. A link alone cannot arrange a page."""

import json
from collections.abc import Sequence
from typing import Any

from rollyard.tracking.mlflow_events import clean_key

_MOST_COLUMNS = 15
_SECTION = "return"


def view_tag(run_id: str) -> str:
    """The name of the experiment's tag that holds the view."""
    return f"mlflow.sharedViewState.{run_id}"


def view_of_run(run_id: str, bounded: Sequence[str] = ()) -> str:
    """Each of the `bounded` measures gets a chart beside its bound."""
    parts = "eval/constraint", "train/constraint", "train/bound"
    costs = [[clean_key(f"{part}/{label}") for part in parts] for label in bounded]
    view = {"searchFilter": f"attributes.run_id = '{run_id}'", "runListHidden": True}
    return json.dumps(view | _leading_charts(["eval/return_mean", "train/return_mean"], *costs))


def view_of_trials(search_filter: str, metrics: Sequence[str], keys: Sequence[str]) -> str:
    """A list that is ordered by the first of `metrics`, with a column for each searched key."""
    view = {
        "searchFilter": search_filter,
        "orderByKey": f"metrics.`{metrics[0]}`",
        "orderByAsc": True,
        "selectedColumns": [
            *(f"metrics.`{name}`" for name in metrics),
            *(f"params.`{clean_key(key)}`" for key in keys[:_MOST_COLUMNS]),
        ],
    }
    return json.dumps(view | _leading_charts(["eval/return_mean"]))


def _leading_charts(*charts: list[str]) -> dict[str, Any]:
    """Charts as wide as the page. The dashboard adds its own for the other metrics below."""
    section = {"uuid": _SECTION, "name": "Return", "columns": 1, "cardHeight": 440}
    chart = {
        "type": "LINE",
        "metricSectionId": _SECTION,
        "runsCountToCompare": 100,
        "xAxisKey": "step",
        "yAxisKey": "metric",
        "yAxisExpressions": [],
        "lineSmoothness": 0,
        "scaleType": "linear",
        "xAxisScaleType": "linear",
        "range": {},
    }
    kept = {"deleted": False, "isGenerated": False}
    return {
        "compareRunSections": [section | kept | {"display": True, "isReordered": True}],
        "compareRunCharts": [
            chart
            | kept
            | {"uuid": f"leading{at}", "metricKey": keys[0], "selectedMetricKeys": keys}
            for at, keys in enumerate(charts)
        ],
        "isAccordionReordered": True,  # or the sections are sorted by name
    }
