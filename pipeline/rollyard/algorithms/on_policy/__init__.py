"""PPO, A2C, REINFORCE and TRPO on [time, env] arrays. Start reading at learner.py."""
