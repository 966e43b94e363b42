"""Learning in an env: what one agent and several share, and a folder for each."""
