"""The RLlib Learner around the on-policy learner."""

from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rollyard.algorithms.on_policy.engine import Coefficients
from rollyard.algorithms.on_policy.learner import OnPolicyLearner
from rollyard.algorithms.on_policy.learner_group import Replica
from rollyard.nn.devices import Learners, training_device


class _ConfiguredLearner(OnPolicyLearner):
    """A learner that also follows RLlib's kind of schedule."""

    def __init__(self, network: Any, config: Any, learners: Learners) -> None:
        super().__init__(network, config._settings, learners)
        self._config = config

    def coefficients(self, env_steps: int) -> Coefficients:
        return super().coefficients(env_steps)._replace(**self._config._scheduled_at(env_steps))


class PPOLearner(TorchLearner):
    def build(self) -> None:
        training_device(bool(self.config.num_gpus_per_learner))
        super().build()
        network = self.module[DEFAULT_MODULE_ID].network.move_to(self.device)
        learners = Learners(max(1, self.config.num_learners), self.device)
        self.replica = Replica(_ConfiguredLearner(network, self.config, learners))

    @property
    def worker(self) -> "PPOLearner":
        """As a `Pool` expects of its actors."""
        return self

    def _make_modules_ddp_if_necessary(self) -> None:
        """No module is wrapped: the engine averages the flat gradient itself."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """No optimizer is needed: the updater keeps Adam's state in a form both engines share."""

    def compute_loss_for_module(self, **kwargs: Any) -> None:
        raise TypeError("PPO learns from whole rollouts. Its loss is in on_policy/torch_engine.py.")
