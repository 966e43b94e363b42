"""Long runs whose figures stand in docs/performance.md. Run each with `python -m`.

A benchmark that misses a goal names it and exits 1.
"""
