"""Launching trials through Ray Tune. A training run is a sweep of one trial."""
