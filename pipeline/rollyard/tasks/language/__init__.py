"""A language model, its data and its rewards."""
