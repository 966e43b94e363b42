"""The RLlib Learner around `Updater`, and calling several of them."""

from typing import Any, cast

import numpy as np
import ray
import torch
from ray.exceptions import RayActorError
from ray.rllib.core import COMPONENT_OPTIMIZER, DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rollyard.algorithms.ppo.engine import Coefficients
from rollyard.algorithms.ppo.rllib.shares import Share
from rollyard.algorithms.ppo.update import Updater
from rollyard.core.errors import ProcessLostError, RunError
from rollyard.nn.devices import Learners, training_device
from rollyard.nn.network import Snapshot
from rollyard.nn.placement import choose_engine


class PPOLearner(TorchLearner):
    def build(self) -> None:
        training_device(bool(self.config.num_gpus_per_learner))
        super().build()
        network = self.module[DEFAULT_MODULE_ID].network.move_to(self.device)
        learners = Learners(max(1, self.config.num_learners), self.device)
        config, params = self.config, self.config._params
        engine = choose_engine(params.engine, network, learners.size)
        self.updater = Updater(
            network,
            params,
            engine,
            config._run_seed,
            learners,
            config._algorithm,
            conjugate_gradient=config._conjugate_gradient,
        )

    def _make_modules_ddp_if_necessary(self) -> None:
        """No module is wrapped: the engine averages the flat gradient itself."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """No optimizer is needed: the updater keeps Adam's state in a form both engines share."""

    def update(
        self, share: Share, coefficients: Coefficients, env_steps: int
    ) -> tuple[dict[str, float], Snapshot] | RunError | None:
        """The diagnostics and the new weights, in one reply. Only the first learner answers.

        If any learner's share was lost, all leave the batch out, and none answers.
        """
        try:
            rollout = share.fetch()
            lost = self.updater.learners.total(np.array([rollout is None]))
            if rollout is None or lost.any():
                return None
            report = self.updater.update(rollout, coefficients, env_steps)
        except RunError as error:
            return error  # raised, it would be buried in a remote learner's log
        if self.updater.learners.size > 1 and torch.distributed.get_rank():
            return None
        return report, self.updater.network.snapshot()

    def facts(self) -> dict[str, str]:
        return self.updater.facts() | {"node": ray.util.get_node_ip_address()}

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


class LearnerCalls:
    """Updates through the learners of RLlib's group, without waiting for one that is stuck.

    The group waits for every answer. When a learner dies, the others would give theirs only after
    NCCL's timeout of 30 minutes.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._actors = group, []
        if group.is_remote:
            replies = group.foreach_learner(lambda _: ray.get_runtime_context().current_actor)
            self._actors = [reply.get() for reply in replies]

    def start(self, shares: list[Share], coefficients: Coefficients, env_steps: int) -> None:
        """Remote learners begin now. One in this process does all its work in `finish`."""
        self._arguments = shares[0], coefficients, env_steps
        self._calls = [
            actor.apply.remote(PPOLearner.update, share, coefficients, env_steps)
            for actor, share in zip(self._actors, shares, strict=False)
        ]

    def finish(self) -> tuple[dict[str, float], Snapshot] | None:
        """The first learner's diagnostics and new weights, unless a rollout was lost."""
        arguments, calls = self._arguments, self._calls
        del self._arguments, self._calls  # they would keep the rollouts alive
        if calls:
            reply = self._wait_for_all(calls)
        else:
            (result,) = self._group.foreach_learner(lambda learner: learner.update(*arguments))
            reply = result.get()
        if isinstance(reply, RunError):
            raise reply
        return cast(tuple[dict[str, float], Snapshot] | None, reply)

    def _wait_for_all(self, calls: list[Any]) -> Any:
        """The first learner's answer. As soon as any fails, the others are ended."""
        waiting = calls
        try:
            while waiting:
                (done,), waiting = ray.wait(waiting)
                if isinstance(answer := ray.get(done), RunError):
                    raise answer
        except Exception as error:
            for actor in self._actors:
                ray.kill(actor)
            if isinstance(error, RayActorError):
                raise ProcessLostError(f"A learner's process died: {error}") from error
            raise
        return ray.get(calls[0])
