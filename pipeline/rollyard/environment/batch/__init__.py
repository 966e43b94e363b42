"""Many copies of an env, stepped together over arrays."""

# The checkpoints of release 0.1.0 pickle it under this path.
from rollyard.environment.batch.base import Reading

__all__ = ["Reading"]
