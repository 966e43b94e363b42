"""Many copies of an env, stepped together over arrays."""
