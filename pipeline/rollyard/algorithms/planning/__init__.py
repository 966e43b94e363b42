"""AlphaZero and MuZero: a network learns what a tree search finds, and guides the next one."""
