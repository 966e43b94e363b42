"""Training several agents: independent PPO and DQN, MAPPO, VDN, QMIX, MADDPG and self-play."""
