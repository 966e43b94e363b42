"""Loading environments, and turning their spaces and steps into arrays."""
