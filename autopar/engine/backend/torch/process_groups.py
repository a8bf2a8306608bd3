"""Process groups: NCCL's on GPUs and Gloo's on the CPU. MPI tells the members where to find each other.

They are no part of `torch.distributed`'s default world. So only its members take part in making a group, and a
script may set up that world for itself.
"""

import datetime
import functools
import os
import socket
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ...distributed import shutdown
from ...distributed.world import join

_NEVER = datetime.timedelta(days=20)
"""The watchdog ends a stalled job, since it can tell which rank is to blame."""
_ADDRESS_BYTES = 512


def group_name(ranks: tuple[int, ...], purpose: str = "collectives") -> str:
    """The name by which a functional collective finds its group. Every run has the same, so compiled code is reused."""
    return f"autopar {purpose} of {','.join(map(str, ranks))}"


@functools.cache
def process_group(ranks: tuple[int, ...], device: torch.device, purpose: str = "collectives") -> Any:
    """The group of these ranks, in this order. All of them must ask for it."""
    return join().wait(ranks, _create, ranks, device, group_name(ranks, purpose))


def _create(ranks: tuple[int, ...], device: torch.device, name: str) -> Any:
    world = join()
    is_one_host = len(set(world.hosts)) == 1
    if is_one_host:  # Then nothing listens on the network.
        for transport in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{transport}_SOCKET_IFNAME", socket.if_indextoname(1))
    position = ranks.index(world.rank)
    members = _store(world.group(ranks), is_one_host), position, len(ranks)
    group: Any = dist.ProcessGroup(*members)
    if device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout, options.group_name = _NEVER, name
        kind, transport = dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(*members, options)
    else:
        kind, transport = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(*members, _NEVER)
    group._set_default_backend(kind)
    group._register_backend(device, kind, transport)
    group._set_group_name(name)
    torch._C._distributed_c10d._register_process_group(name, group)
    shutdown.after_exit_barrier(group.abort)
    return group


def _store(communicator: Any, is_one_host: bool) -> dist.Store:
    """The key-value store through which a group's members connect. The first of them serves it."""
    address = np.zeros(_ADDRESS_BYTES, np.uint8)
    if communicator.rank == 0:
        host = "127.0.0.1" if is_one_host else socket.gethostname()
        listener = socket.create_server((host if is_one_host else "", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=_NEVER,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        address[:] = list(f"{host} {port}".encode().ljust(_ADDRESS_BYTES))
    communicator.Bcast(address)
    if communicator.rank == 0:
        return store
    host, port = address.tobytes().decode().split()
    return dist.TCPStore(host, int(port), timeout=_NEVER)
