"""Parts of Ray that cost seconds at every start, do nothing for a run, and have no switch.

These are private names of Ray's, and a test of a real sweep checks that they still exist.
"""

import contextlib
from collections.abc import Iterator
from unittest.mock import patch

UNUSED_PARTS = (
    "ray._private.node.Node.start_monitor",  # the autoscaler, with no node to add
    "ray._private.node.Node.start_api_server",  # without a dashboard, it only gathers usage data
    "ray.air._internal.usage.tag_callbacks",  # imports MLflow, also for usage data
)


@contextlib.contextmanager
def unused_parts_skipped() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for name in UNUSED_PARTS:
            patches.enter_context(patch(name, lambda *arguments, **keywords: None, create=True))
        yield
