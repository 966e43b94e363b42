"""Tables for the report: the overlap, and where a policy differs from what was done."""

from typing import Any

import numpy as np

from rollyard.data.tables.logs import Logs
from rollyard.environment.spaces.layout import Column, Layout
from rollyard.reports.wording import number
from rollyard.tasks.logs.overlap import Overlap

Rows = list[dict[str, Any]]
_GROUPS, _MOST_ROWS, _MOST_ACTIONS = 8, 20_000, 30
_CHANCES = {"half or more": 0.5, "20% to 50%": 0.2, "5% to 20%": 0.05, "below 5%": 0.0}


def differs(overlap: Overlap) -> np.ndarray:
    """An amount differs if it is further from the logged one than the kernel's half width."""
    return np.asarray(overlap.agreement < 0.5)


def overlap_rows(overlap: Overlap) -> Rows:
    counts, is_left = {}, overlap.is_supported.copy()
    for label, least in _CHANCES.items():
        counts[label] = is_left & (overlap.chances >= least)
        is_left &= ~counts[label]
    counts["next to none: not supported"] = ~overlap.is_supported
    return [
        {"the old policy's chance": label, "decisions": f"{rows.mean():.1%}"}
        for label, rows in counts.items()
    ]


def action_rows(logs: Logs, actions: np.ndarray) -> Rows:
    layout, rows = logs.layout, Rows()
    both = [_values(layout, each).T for each in (logs.steps.raw_actions, actions)]
    for column, logged, own in zip(layout.actions, *both, strict=True):
        if column.categories is None:
            rows.append({"action": column.name, "logged": _spread(logged), "policy": _spread(own)})
        for index, category in enumerate(column.categories or ()):
            shares = {"logged": (logged == index).mean(), "policy": (own == index).mean()}
            rows.append(
                {"action": f"{column.name} {category}"} | {k: f"{v:.1%}" for k, v in shares.items()}
            )
    return rows[:_MOST_ACTIONS]


def difference_rows(logs: Logs, actions: np.ndarray, overlap: Overlap) -> Rows:
    """The leaves of a small decision tree that predicts the policy's action."""
    from sklearn.tree import DecisionTreeRegressor  # slow to import

    layout, some = logs.layout, slice(_MOST_ROWS)
    features, own = logs.steps.features[some].copy(), _values(layout, actions[some])
    logged, is_other = _values(layout, logs.steps.raw_actions[some]), differs(overlap)[some]
    for first, column in zip(_first_features(layout), layout.observations, strict=False):
        if column.fill is not None:  # an empty cell counts as the lowest, and not as the median
            features[features[:, first + 1] > 0, first] = features[:, first].min() - 1
    model = DecisionTreeRegressor(
        max_leaf_nodes=_GROUPS, min_samples_leaf=0.02, max_depth=4, random_state=0
    )
    model.fit(features, layout.decoder.encoded(np.nan_to_num(actions[some])))
    leaves, tree, rows = model.apply(features), model.tree_, Rows()

    def visit(node: int, bounds: dict[int, tuple[float, float]]) -> None:
        """`bounds` are those of the features that lead to this node."""
        if tree.children_left[node] < 0:
            conditions = [_condition(layout, feature, *each) for feature, each in bounds.items()]
            inside = leaves == node
            rows.append(
                {
                    "where": "; ".join(conditions) or "anywhere",
                    "decisions": f"{inside.mean():.0%}",
                    "mostly logged": _typical(layout, logged[inside]),
                    "the policy mostly": _typical(layout, own[inside]),
                    "differs in": f"{is_other[inside].mean():.0%}",
                }
            )
            return
        feature, threshold = int(tree.feature[node]), float(tree.threshold[node])
        low, high = bounds.get(feature, (-np.inf, np.inf))
        visit(tree.children_left[node], bounds | {feature: (low, threshold)})
        visit(tree.children_right[node], bounds | {feature: (threshold, high)})

    visit(0, {})
    return rows


def _values(layout: Layout, raw_actions: np.ndarray) -> np.ndarray:
    """As `Layout.action_values`, also for a rule's amounts past the bounds."""
    values = layout.decoder.scaling.offset + layout.decoder.scaling.scale * raw_actions
    choices = len(layout.decoder.choices)
    return np.hstack([raw_actions[:, :choices], values[:, choices:]])


def _first_features(layout: Layout) -> np.ndarray:
    return np.cumsum([0, *(column.width for column in layout.observations)])


def _condition(layout: Layout, feature: int, low: float, high: float) -> str:
    firsts = _first_features(layout)
    index = int(np.searchsorted(firsts, feature, side="right")) - 1
    column, feature = layout.observations[index], feature - int(firsts[index])
    is_above = low > -np.inf
    if column.categories is None and feature == 0:
        if is_above:
            return f"{column.name} > {number(low)}" + (
                f" and ≤ {number(high)}" if high < np.inf else ""
            )
        return f"{column.name} ≤ {number(high)}" + ("" if column.fill is None else " or empty")
    category = column.categories[feature] if column.categories else None
    return (
        f"{column.name} is {'' if is_above else 'not '}{'empty' if category is None else category}"
    )


def _typical(layout: Layout, values: np.ndarray) -> str:
    def of(column: Column, own: np.ndarray) -> str:
        if column.categories is None:
            return number(float(np.median(own)))
        known = own[~np.isnan(own)].astype(np.int64)
        return str(column.categories[np.bincount(known).argmax()]) if len(known) else "another"

    return ", ".join(of(*each) for each in zip(layout.actions, values.T, strict=True))


def _spread(values: np.ndarray) -> str:
    low, middle, high = map(number, np.quantile(values, [0.05, 0.5, 0.95]).tolist())
    return f"median {middle}; nine in ten from {low} to {high}"
