"""All that is RLlib's: Rollyard's PPO for any RLlib or Tune script, and RLlib's own algorithms."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from rollyard.rllib.algorithm import PPO as PPO
    from rollyard.rllib.config import PPOConfig as PPOConfig

# On first use, since finding the specs in `builtin` must not import RLlib.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"algorithm": ["PPO"], "config": ["PPOConfig"]}
)
