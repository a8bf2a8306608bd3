"""The time of a reshard step on the busiest rank, on links that may differ within and between hosts.

A collective takes one latency plus its bytes over the link's rate. This is the alpha-beta model, with the volumes of
ring algorithms (Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication Operations in MPICH",
2005).
"""

import functools
import math

import numpy as np

from ...ir.factors import Transfer
from ...ir.types import TensorType
from ...sharding.cluster import Cluster, Link
from ...sharding.reshard import ReshardKind, ReshardStep
from ...sharding.sharding import Mesh, Sharding


def step_seconds(step: ReshardStep, whole: TensorType, cluster: Cluster) -> float:
    if step.kind is ReshardKind.SLICE:
        return 0.0
    before, after = step.shard_bytes(whole)
    memory_rate = cluster.device.memory_gb_per_second * 1e9
    if step.kind is ReshardKind.TO_PARTIAL:
        return after / memory_rate
    # Shards that aren't contiguous along the leading axis are copied, to pack and to unpack them.
    copied = before * _is_strided(step.target, step, whole) + after * _is_strided(step.source, step, whole)
    copied *= cluster.packs_shards
    latency, byte = _link(step.source.mesh, step.axes, step.kind is ReshardKind.ALL_TO_ALL, cluster)
    if step.kind is not ReshardKind.ALL_TO_ALL:
        hops = (step.ranks - 1) * (2 if step.kind is ReshardKind.ALL_REDUCE else 1)
        latency += hops * 1e-6 * _slowest_link(step.source.mesh, step.axes, cluster).hop_microseconds
    return latency + byte * step.kind.bytes_sent(step.ranks, before, after) + 2 * copied / memory_rate


def transfer_seconds(transfer: Transfer, mesh: Mesh, axes: tuple[int, ...], cluster: Cluster) -> float:
    """The time of all calls of a node's own collective."""
    if transfer.kind == "all-to-all":
        latency, byte = _link(mesh, axes, True, cluster)
    else:  # All ranks of a permute wait for its slowest link.
        link = _slowest_link(mesh, axes, cluster)
        latency, byte = 1e-6 * link.latency_microseconds, 1e-9 / link.gb_per_second
    return transfer.calls * (latency + byte * transfer.nbytes)


@functools.lru_cache(maxsize=1 << 10)
def _link(mesh: Mesh, axes: tuple[int, ...], is_all_to_all: bool, cluster: Cluster) -> tuple[float, float]:
    """A collective's latency, and its seconds per byte sent.

    A group that spans hosts is hierarchical, so that each byte crosses between two hosts only once.
    """
    near, far = cluster.link, cluster.network or cluster.link
    ranks, hosts = mesh.extent(axes), _hosts_spanned(mesh, axes, cluster.devices_per_host)
    crossing = (hosts - 1) / (ranks - 1) * (ranks / hosts if is_all_to_all else 1)
    latency = (far if hosts > 1 else near).latency_microseconds * 1e-6
    return latency, (crossing / far.gb_per_second + (1 - crossing) / near.gb_per_second) / 1e9


@functools.lru_cache(maxsize=1 << 10)
def _slowest_link(mesh: Mesh, axes: tuple[int, ...], cluster: Cluster) -> Link:
    spans_hosts = _hosts_spanned(mesh, axes, cluster.devices_per_host) > 1
    return (spans_hosts and cluster.network) or cluster.link


@functools.lru_cache(maxsize=1 << 10)
def _hosts_spanned(mesh: Mesh, axes: tuple[int, ...], devices_per_host: int | None) -> int:
    """The number of hosts that the most scattered group spans. Neighbouring ranks share a host."""
    hosts = np.arange(mesh.size).reshape(mesh.shape) // (devices_per_host or mesh.size)
    groups = np.moveaxis(hosts, axes, range(len(axes))).reshape(mesh.extent(axes), -1)
    return 1 + int(np.count_nonzero(np.diff(np.sort(groups, axis=0), axis=0), axis=0).max())


def _is_strided(sharding: Sharding, step: ReshardStep, whole: TensorType) -> bool:
    return math.prod(whole.shape[: sharding.dimension(step.axes[0]) or 0]) > 1
