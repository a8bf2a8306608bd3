"""A rank's step for the PyTorch back end, and the memory that it is predicted to need."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from msgspec import structs

from ...ir.tags import Part
from ...planner.cost.peak_memory import PeakMemory
from ...sharding.cluster import Cluster
from ...sharding.plan import ShardingPlan
from ...spmd.buckets import partition_in_buckets
from ...spmd.outline import Outline, outline
from ...spmd.overlap import Transport
from .attention import most_scores_bytes

_NCCL = Transport(least_bytes=4 << 20, most_bytes=128 << 20, alone_bytes=8 << 20)
_GLOO = Transport(least_bytes=512 << 10, most_bytes=32 << 20, alone_bytes=8 << 20, has_reduce_scatter=False)
"""Its reduce-scatter is an all-reduce, which sends twice the bytes."""


@dataclass(frozen=True, eq=False)
class TorchProgram:
    outline: Outline
    memory_bytes: int

    @property
    def parts(self) -> Collection[Part]:
        return self.outline.parts.keys()


def lower(
    plan: ShardingPlan, rank: int, first_rank: int, spare_bytes: int, device: torch.device
) -> TorchProgram:
    """Inductor assigns buffers only as it compiles, which is too slow for a search. So memory is predicted."""
    transport = _NCCL if device.type == "cuda" else _GLOO
    graph, bucket_bytes = partition_in_buckets(plan, rank, first_rank, spare_bytes, transport)
    predicted = PeakMemory(replace(plan, cluster=with_inductor_kernels(plan.cluster))).peak_bytes
    return TorchProgram(outline(graph), predicted + bucket_bytes + most_scores_bytes(graph, device))


def with_inductor_kernels(cluster: Cluster) -> Cluster:
    """The cluster with the kernel model that describes Inductor's fusion, whatever the device."""
    return structs.replace(cluster, device=structs.replace(cluster.device, kernels="gpu"))
