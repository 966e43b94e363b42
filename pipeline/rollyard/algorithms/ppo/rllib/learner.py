"""The RLlib Learner around `Updater`."""

from typing import Any

import ray
import torch
from ray.rllib.core import COMPONENT_OPTIMIZER, DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rollyard.algorithms.ppo.engine import Coefficients
from rollyard.algorithms.ppo.update import Updater
from rollyard.core.errors import RunError
from rollyard.nn.devices import Learners, require_gpu
from rollyard.nn.network import Snapshot


class PPOLearner(TorchLearner):
    def build(self) -> None:
        require_gpu(bool(self.config.num_gpus_per_learner))
        super().build()
        network = self.module[DEFAULT_MODULE_ID].network.to(self.device)
        network.flatten()
        learners = Learners(max(1, self.config.num_learners))
        config = self.config
        self.updater = Updater(
            network, config._params, config._run_seed, learners, config._algorithm
        )

    def _make_modules_ddp_if_necessary(self) -> None:
        """No module is wrapped: the engine averages the flat gradient itself."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """No optimizer is needed: the updater keeps Adam's state in a form both engines share."""

    def update(
        self, *, training_data: Any, coefficients: Coefficients, env_steps: int, **kwargs: Any
    ) -> tuple[dict[str, float], Snapshot] | RunError | None:
        """The diagnostics and the new weights, in one reply. Only the first learner answers."""
        # The list of one is unpacked on the way to a remote learner, and not to a local one.
        (rollout,) = training_data.batches or [training_data.batch]
        try:
            report = self.updater.update(rollout, coefficients, env_steps)
        except RunError as error:
            return error  # raised, it would be buried in a remote learner's log
        if self.updater.learners.size > 1 and torch.distributed.get_rank():
            return None
        return report, self.updater.network.snapshot()

    def facts(self) -> dict[str, str]:
        """The engine, device and node that are actually in use."""
        facts = {
            "engine": self.updater.engine_name,
            "device": str(self.updater.network.weights.device),
            "node": ray.util.get_node_ip_address(),
        }
        if self.updater.network.weights.is_cuda:  # to every trial, its own card is cuda:0
            facts["gpu"] = f"{torch.cuda.get_device_name()}, card {ray.get_gpu_ids()}"
        return facts

    def compute_loss_for_module(self, **kwargs: Any) -> None:
        raise TypeError("PPOLearner.update takes whole rollouts; its loss is in torch_engine.py.")

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(
            components, not_components=not_components, **kwargs
        )
        if COMPONENT_OPTIMIZER in state:
            state["trainer"] = self.updater.get_state()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "trainer" in state:
            self.updater.set_state(state["trainer"])
