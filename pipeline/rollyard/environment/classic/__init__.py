"""Gymnasium's classic-control tasks on the compiled interface."""
