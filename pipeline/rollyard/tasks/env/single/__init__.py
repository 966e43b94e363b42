"""One agent in a Gymnasium env: checking the env, and playing and scoring a policy in it."""
