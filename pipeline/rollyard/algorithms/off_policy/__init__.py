"""DQN, Rainbow, DDPG, TD3 and SAC: one learner and one replay buffer, with a loss for each."""
