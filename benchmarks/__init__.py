"""Long runs whose figures stand in docs/performance.md. Run each with `python -m`."""
