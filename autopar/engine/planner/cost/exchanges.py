"""The time of a node that communicates inside its partition rule, as ring attention does."""

from typing import NamedTuple

from ...ir.factors import Transfer
from ...ir.graph import Node
from ...sharding.cluster import Cluster
from ...sharding.pairs import exchange_of, paired_axes
from ...sharding.sharding import Mesh
from ...sharding.strategies import Strategy
from .collectives import _hosts_spanned, _link


class ExchangeSeconds(NamedTuple):
    """What a node's Exchange adds to the time of its kernel."""

    compute: float = 0.0
    waits: tuple[tuple[Transfer, float], ...] = ()
    """Each Transfer, with the part of its time that the kernel doesn't hide."""

    @property
    def total(self) -> float:
        return self.compute + sum(seconds for _, seconds in self.waits)


def exchange_seconds(node: Node, strategy: Strategy, kernel_seconds: float, cluster: Cluster) -> ExchangeSeconds:
    if not (exchange := exchange_of(node, strategy)):
        return ExchangeSeconds()
    device, mesh, axes = cluster.device, strategy.inputs[0].mesh, paired_axes(node, strategy)
    compute = exchange.copied_bytes / device.memory_gb_per_second * 1e-9
    compute += exchange.kernels * (device.launch_microseconds or 0) * 1e-6
    times = [(each, each.calls * _seconds(each, mesh, axes, cluster)) for each in exchange.transfers]
    overlapping = sum(seconds for each, seconds in times if each.overlaps)
    # A CPU's core moves the data itself.
    hidden = min(1.0, kernel_seconds / overlapping) if overlapping and device.kernels == "gpu" else 0.0
    return ExchangeSeconds(compute, tuple((each, time * (1 - hidden * each.overlaps)) for each, time in times))


def _seconds(transfer: Transfer, mesh: Mesh, axes: tuple[int, ...], cluster: Cluster) -> float:
    if transfer.kind == "all-to-all":
        latency, byte = _link(mesh, axes, True, cluster)
        return latency + byte * transfer.nbytes
    # All ranks of a permute wait for its slowest link.
    spans_hosts = _hosts_spanned(mesh, axes, cluster.devices_per_host) > 1
    link = (spans_hosts and cluster.network) or cluster.link
    return link.latency_microseconds * 1e-6 + transfer.nbytes / link.gb_per_second * 1e-9
