"""The compiled engine: the built-in MLP on a CPU, in numba."""
