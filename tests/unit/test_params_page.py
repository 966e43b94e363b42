"""The ranges in docs/params.md."""

import pytest

from tests.params_page import allowed


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "number", "minimum": 0, "gt": 0, "maximum": 2, "lt": 2}, "above 0 and below 2"),
        ({"type": "number", "exclusiveMinimum": 0, "ge": 0.25, "le": 8}, "from 0.25 to 8"),
        ({"type": "integer", "minimum": 3, "maximum": 10**15}, "a whole number, at least 3"),
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, "any number, or `null`"),
    ],
)
def test_a_range_has_only_its_tightest_bounds(schema, text):
    assert allowed(schema) == text
