"""Starting Ray, and checking that a trial fits it."""
