"""The task of several agents in an env: who is trained, who plays whom, and the score."""
