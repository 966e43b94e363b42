"""GAIL and AIRL: PPO on the reward of a discriminator that knows the demonstrations."""
