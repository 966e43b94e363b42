"""One folder for each family of algorithms. No family imports another."""
