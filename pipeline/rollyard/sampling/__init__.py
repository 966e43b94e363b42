"""Acting in envs to gather experience, for any family of algorithms."""
