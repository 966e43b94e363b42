"""Rollyard's PPO as an RLlib algorithm, for use in any RLlib or Tune script."""

from rollyard.algorithms.ppo.rllib.algorithm import PPO
from rollyard.algorithms.ppo.rllib.config import PPOConfig

__all__ = ["PPO", "PPOConfig"]
