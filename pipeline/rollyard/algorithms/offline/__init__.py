"""Learning from logs alone: behaviour cloning, MARWIL, IQL and CQL."""
