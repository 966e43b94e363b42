"""PPO, A2C and REINFORCE on [time, env] arrays. Start reading at trainer.py."""
