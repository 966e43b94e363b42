"""A run's folder: its journal, checkpoints and provenance, and its copy in a bucket."""
