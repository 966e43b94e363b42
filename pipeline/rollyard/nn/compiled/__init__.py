"""An MLP's forward and backward pass in numba."""
