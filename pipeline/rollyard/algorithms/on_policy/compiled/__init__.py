"""The compiled engine: PPO with the built-in MLP on a CPU, in numba."""
