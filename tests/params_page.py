"""Writes docs/params.md from the algorithms' specs: python -m tests.params_page"""

import json
from pathlib import Path

from rollyard.config.registry import ALGORITHMS, spec_for
from rollyard.config.schema import Experiment

PAGE = Path(__file__).parents[1] / "docs/params.md"
HEADING = """\
# Params of each algorithm

`make docs` writes this page from the algorithms' specs.
[Meanings of params](hyperparameters.md) and
[Language models](language-models.md#what-the-params-mean) say what each key means.
A default with a † may [follow the env](defaults.md). A preset changes some defaults for a
known env, and a run's `experiment.yaml` shows what it used.

A key that is *live* can change during training, by a `schedule` or in a population. The last column
has the values that a sweep without a `search.space` tries beside the starting one. Such a sweep
also tries `lr` from a tenth to ten times its value.
"""
# Each name that a schema has for a bound, and whether the bound itself is left out.
LOWER = {"minimum": False, "exclusiveMinimum": True, "ge": False, "gt": True}
UPPER = {"maximum": False, "exclusiveMaximum": True, "le": False, "lt": True}
NO_LIMIT = 10**15


def written(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def tightest(schema, names, sign):
    """The bound as text, and whether it is itself left out. None if there is none."""
    bounds = [(sign * schema[name], is_open) for name, is_open in names.items() if name in schema]
    bound, is_open = max(bounds, default=(NO_LIMIT, False))
    return None if abs(bound) == NO_LIMIT else (f"{sign * bound:,.12g}", is_open)


def range_of(schema):
    low, high = tightest(schema, LOWER, 1), tightest(schema, UPPER, -1)
    if low and high and not (low[1] or high[1]):
        return f"from {low[0]} to {high[0]}"
    parts = [
        f"{words[bound[1]]} {bound[0]}"
        for bound, words in ((low, ("at least", "above")), (high, ("at most", "below")))
        if bound
    ]
    return " and ".join(parts)


def allowed(schema):
    if "anyOf" in schema:
        return ", or ".join(map(allowed, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(map(written, schema["enum"]))
    if schema["type"] == "array" and schema["items"].get("type") == "string":
        return "a text, or a list of them"
    if schema["type"] == "array":
        return f"a list of up to {schema['maxItems']}, each {allowed(schema['items'])}"
    if schema["type"] == "number":
        return range_of(schema) or "any number"
    if schema["type"] == "integer":
        limits = range_of(schema)
        return f"a whole number{',' if limits.startswith('a') else ''} {limits}".strip()
    return {"boolean": "`true`, `false`", "null": "`null`", "object": "keys and values"}[
        schema["type"]
    ]


def table_of(spec):
    usual, params = Experiment(env="A"), spec.params()
    outside = {"steps": spec.defaults.get("steps", usual.steps)}
    for key in ("hidden", "activation", "log_std_init"):
        if f"policy.{key}" in spec.uses:
            plain = getattr(usual.policy, key)
            outside[f"policy.{key}"] = spec.defaults.get("policy", {}).get(key, plain)

    def default(key, value):
        return written(value) + (" †" if key in spec.follow_the_env else "")

    rows = [(f"`{key}`", default(key, value), "", "", "") for key, value in outside.items()]
    schemas, searched = spec.params.model_json_schema()["properties"], spec.default_search(params)
    for name, value in params:
        live = "yes" if name in spec.live_params else ""
        tried = ", ".join(f"{each:g}" for each in searched.get(name, ()))
        key = f"params.{name}"
        rows.append((f"`{key}`", default(key, value), allowed(schemas[name]), live, tried))
    lines = ["| key | default | allowed | live | searched |", "|---|---|---|---|---|"]
    return "\n".join(lines + [f"| {' | '.join(row)} |" for row in rows])


def specs():
    return {**ALGORITHMS, "ppo for a language model": spec_for("ppo", {"model": "any"})}


def page():
    sections = (f"\n## {name}\n\n{table_of(spec)}\n" for name, spec in specs().items())
    return HEADING + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
