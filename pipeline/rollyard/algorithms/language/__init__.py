"""Training language models: supervised, from preferences, and by reinforcement learning."""
