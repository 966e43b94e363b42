"""All that is RLlib's: Rollyard's PPO for any RLlib or Tune script, and RLlib's own algorithms."""

import lazy_loader

# On first use, since finding the specs in `builtin` must not import RLlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
