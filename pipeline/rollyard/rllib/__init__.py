"""Rollyard's PPO as an RLlib algorithm, for use in any RLlib or Tune script."""

from rollyard.rllib.algorithm import PPO
from rollyard.rllib.config import PPOConfig

__all__ = ["PPO", "PPOConfig"]
