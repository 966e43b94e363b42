"""A language model's data: its files, their rows, and the examples in those rows."""
