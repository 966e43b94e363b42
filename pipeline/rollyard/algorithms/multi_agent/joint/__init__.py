"""VDN, QMIX and MADDPG, which learn from a replay buffer of all agents' steps together."""
