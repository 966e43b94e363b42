"""Joining learners into torch's process group, which listens on the node's own address alone.

Left to torch, the rendezvous listens on every interface. A local Ray's node is 127.0.0.1.
"""

import socket

import ray
import torch.distributed

Address = tuple[str, int]

_listening: dict[Address, socket.socket] = {}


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
