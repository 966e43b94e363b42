"""The stages of a sweep, and how trials are chosen, pruned and copied. No Ray."""
