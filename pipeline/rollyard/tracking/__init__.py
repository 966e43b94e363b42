"""The record of a run, and MLflow's view of it."""
