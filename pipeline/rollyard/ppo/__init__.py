"""Proximal policy optimisation on [time, env] arrays. Start reading at trainer.py."""
