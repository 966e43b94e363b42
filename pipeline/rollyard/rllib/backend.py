"""How RLlib's learner actors find each other, so that they listen on no other interface."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
from ray.rllib.core.learner import learner_group
from ray.train.torch.config import TorchConfig, _TorchBackend

from rollyard.training import rendezvous


class _Backend(_TorchBackend):
    share_cuda_visible_devices = False  # as in RLlib's own: each learner sees its GPU alone

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        address, size = worker_group.execute_single(0, rendezvous.listen), len(worker_group)
        has_gpu = worker_group.get_resources_per_worker().get("GPU", 0) > 0
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, rendezvous.join, address, rank, size, has_gpu
                )
                for rank in range(size)
            ]
        )


class _Config(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


@contextlib.contextmanager
def own_rendezvous() -> Iterator[None]:
    """For a `LearnerGroup` that is built in the block. RLlib has no setting for its backend."""
    with mock.patch.object(learner_group, "_get_backend_config", return_value=_Config()):
        yield
