"""The task of logs with no env: learn from a table, and estimate the policy's return from it."""
