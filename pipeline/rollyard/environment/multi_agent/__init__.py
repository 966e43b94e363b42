"""Envs with several agents, which are called games here whether or not the agents compete."""
