"""Trying an env before it is trained on."""
