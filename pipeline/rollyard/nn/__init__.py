"""Networks, distributions and the optimiser, for any family of algorithms."""
