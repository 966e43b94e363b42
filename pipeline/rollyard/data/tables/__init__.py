"""Logs with no env: a table on its own columns, or what `rollyard serve` has written."""
