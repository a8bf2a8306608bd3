"""The CPU implementation of the Backend interface."""

import functools

import numpy as np

from ...distributed.launch import LAUNCH
from ...distributed.resources import own_memory
from ...distributed.transfers import Message, finish, start_receiving, start_sending
from ...distributed.world import join
from ...ir.types import TensorType
from ...options import DeviceChoice
from ...sharding.cluster import Cluster
from ...sharding.plan import ShardingPlan
from ...spmd.buckets import partition_in_buckets
from ...spmd.overlap import Transport
from ..base import Backend, Channels, Wait
from .allocator import allocate
from .collectives.mpi import bind_in_graph
from .collectives.progress_thread import progress_thread
from .executable import CpuExecutable
from .lowering import CpuProgram, lower
from .lowering.orders import image_orders

_SPANS_HOSTS = LAUNCH.on_this_host < LAUNCH.ranks
_PIPELINE_TAG = 1000

MPI = Transport(least_bytes=256 << 10, most_bytes=512 << 10, alone_bytes=256 << 10)
"""Between hosts, this much takes far longer than its latency."""


class CpuBackend(Backend):
    name = "the CPU"
    is_host = prefetches = True
    overlaps = _SPANS_HOSTS
    default_cluster = Cluster()

    def memory_limit(self) -> int:
        return own_memory()

    def lower(self, plan: ShardingPlan, rank: int, first_rank: int = 0, spare_bytes: int = 0) -> CpuProgram:
        # On one host the cores move the data, so there is nothing to overlap.
        hosts = join().hosts[first_rank:][: plan.mesh.size] if spare_bytes and _SPANS_HOSTS else ()
        spare_bytes *= len(set(hosts)) > 1
        graph, _ = partition_in_buckets(plan, rank, first_rank, spare_bytes, MPI, image_orders(plan.graph))
        return lower(graph)

    def load(self, program: CpuProgram, channels: Channels | None = None) -> CpuExecutable:
        return CpuExecutable(program, bind_in_graph, channels=channels)

    def empty(self, type: TensorType) -> np.ndarray:
        return allocate(type)

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def to_host(self, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return array

    def send(self, array: np.ndarray, peer: int) -> Wait:
        return _progressing(start_sending(array, peer, _PIPELINE_TAG))

    def receive(self, array: np.ndarray, peer: int) -> Wait:
        return _progressing(start_receiving(array, peer, _PIPELINE_TAG))


def _progressing(message: Message) -> Wait:
    """A wait for the message. Between hosts MPI progresses only in its own calls, so the progress thread polls."""
    if not _SPANS_HOSTS:
        return functools.partial(finish, [message])
    for request in message.requests:
        progress_thread().add(id(request), request)

    def wait() -> None:
        for request in message.requests:
            progress_thread().finish(id(request), (message.peer,))

    return wait


def create(device: DeviceChoice) -> CpuBackend:
    return CpuBackend()
