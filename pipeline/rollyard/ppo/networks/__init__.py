"""The networks that PPO trains: the built-in ones, and ways to plug in a user's."""
