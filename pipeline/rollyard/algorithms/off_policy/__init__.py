"""DQN, Rainbow, DDPG, TD3 and SAC: one trainer and one replay buffer, with a loss for each."""
