"""Learners in other processes, joined into torch's process group.

Left to torch, their rendezvous would listen on every interface. Here it listens on the node's own
address alone, which for a local Ray is 127.0.0.1.
"""

import functools
import socket
from collections.abc import Callable
from typing import Any

import ray
import torch.distributed

from rollyard.config.schema import Resources
from rollyard.core.errors import ProcessLostError
from rollyard.nn.devices import Learners, training_device
from rollyard.training.pool import Pool

IF_LOST = "A learner's process died. It may have run out of memory, or its node has gone."
Address = tuple[str, int]
_listening: dict[Address, socket.socket] = {}


def start_learners(
    make_replica: Callable[[torch.device, Learners], Any], resources: Resources
) -> Pool:
    """A pool whose workers each have the `replica` that `make_replica` gives."""
    count, first_bundle = resources.learners, 1 + resources.env_runners
    members = [functools.partial(_Member, rank, count) for rank in range(count)]
    pool = Pool.start(members, IF_LOST, first_bundle, resources.cpus, resources.gpus)
    try:
        address = pool.on_all("listen")[0]
        pool.on_all("join", address, make_replica, bool(resources.gpus))
    except BaseException:
        pool.kill()
        raise
    return pool


def listen() -> Address:
    """Call this in the first learner, and give its result to every learner's `join`."""
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.create_server((host, 0), family=family)
    _listening[address := (host, server.getsockname()[1])] = server
    return address


def join(address: Address, rank: int, size: int, has_gpu: bool) -> None:
    descriptor = _listening.pop(address).detach() if rank == 0 else None
    store = torch.distributed.TCPStore(
        *address,
        size,
        rank == 0,
        timeout=torch.distributed.default_pg_timeout,
        master_listen_fd=descriptor,
    )
    backend = "nccl" if has_gpu else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size)


class _Member:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def listen(self) -> Address | None:
        return None if self._rank else listen()

    def join(self, address: Address, make_replica: Callable[..., Any], has_gpu: bool) -> None:
        device = training_device(has_gpu)
        try:
            join(address, self._rank, self._size, has_gpu)
        except torch.distributed.DistError as error:
            raise ProcessLostError(f"The learners could not connect: {error}") from error
        self.replica = make_replica(device, Learners(self._size, device))
