"""Logged episodes as files, and as the arrays that offline algorithms learn from."""
