"""Observations, actions and masks of any space as flat arrays."""
