"""One trial: its loop of training, evaluating and saving, and its record."""
