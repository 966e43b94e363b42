"""Rollyard's PPO as an RLlib algorithm, for use in any RLlib or Tune script."""

from rollyard.algorithms.ppo.rllib.config import PPOConfig
from rollyard.algorithms.ppo.trainer import PPO

__all__ = ["PPO", "PPOConfig"]
