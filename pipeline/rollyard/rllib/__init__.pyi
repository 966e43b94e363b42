from .algorithm import PPO as PPO
from .config import PPOConfig as PPOConfig
