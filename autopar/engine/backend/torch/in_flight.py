"""Starts and waits of collectives, as calls on the host, where Inductor can't move them.

With NCCL neither blocks the host: a start queues the collective on the group's stream, and a wait only makes the
compute stream wait for that one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...distributed.world import join
from ...ir.graph import Node
from ...ir.primitives.collective import AllGather, AllReduce, CollectivePermute, ReduceScatter, Start, Wait
from .device import TorchDevice
from .dtypes import torch_dtype
from .process_groups import process_group
from .profiler import communicating


class InFlight(NamedTuple):
    """What a start gives its wait. Holding both buffers keeps the allocator from reusing them meanwhile."""

    work: Any
    sent: torch.Tensor
    received: torch.Tensor


def starting(node: Node, device: TorchDevice) -> Callable[..., Sequence[Any]]:
    primitive, type = node.primitive, node.outputs[0].type
    assert isinstance(primitive, Start)
    collective, group = primitive.collective, process_group(primitive.group, device.torch)
    dtype = torch_dtype(type.dtype)

    def start(x: torch.Tensor) -> Sequence[InFlight]:
        if isinstance(collective, AllReduce):
            total = x.contiguous() if primitive.is_donated else x.clone(memory_format=torch.contiguous_format)
            return [InFlight(group.allreduce([total]) if type.size else None, total, total)]
        sent, received = x.contiguous(), torch.empty(type.shape, dtype=dtype, device=device.torch)
        if isinstance(collective, CollectivePermute):
            sizes = (
                [rows * dtype.itemsize for rows in each] for each in (collective.receive, collective.send)
            )
            work = group.alltoall_base(as_bytes(received), as_bytes(sent), *sizes)
        elif not type.size:  # on every rank of the group, since the parts are equal
            work = None
        elif isinstance(collective, ReduceScatter):
            work = group._reduce_scatter_base(received, sent)
        elif isinstance(collective, AllGather):
            work = group._allgather_base(as_bytes(received), as_bytes(sent))
        else:
            work = group.alltoall_base(as_bytes(received), as_bytes(sent), [], [])
        return [InFlight(work, sent, received)]

    return communicating(node, join().watched(primitive.group, start))


def waiting(node: Node) -> Callable[..., Sequence[torch.Tensor]]:
    assert isinstance(node.primitive, Wait)

    def wait(in_flight: InFlight, *held: torch.Tensor) -> Sequence[torch.Tensor]:
        if in_flight.work:
            in_flight.work.wait()
        return [in_flight.received]

    return communicating(node, join().watched(node.primitive.group, wait))


def as_bytes(array: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor. Every transport can carry bytes."""
    return array.as_strided([array.numel()], [1]).view(torch.uint8)
