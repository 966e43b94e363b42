"""MLflow's view of a run. All calls to MLflow are here."""
