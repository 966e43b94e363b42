"""Algorithms whose policy is a table of action values. No Ray."""
