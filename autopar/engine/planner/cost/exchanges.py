"""The time of a node that communicates inside its partition rule, as ring attention does."""

from typing import NamedTuple

from ...ir.factors import Transfer
from ...ir.graph import Node
from ...sharding.cluster import Cluster
from ...sharding.pairs import exchange_of, paired_axes
from ...sharding.strategies import Strategy
from .collectives import transfer_seconds


class ExchangeSeconds(NamedTuple):
    """What a node's Exchange adds to the time of its kernel."""

    compute: float = 0.0
    waits: tuple[tuple[Transfer, float], ...] = ()
    """Each Transfer, with the part of its time that the kernel doesn't hide."""

    @property
    def total(self) -> float:
        return self.compute + sum(seconds for _, seconds in self.waits)


def exchange_seconds(
    node: Node, strategy: Strategy, kernel_seconds: float, cluster: Cluster
) -> ExchangeSeconds:
    if not (exchange := exchange_of(node, strategy)):
        return ExchangeSeconds()
    device, mesh, axes = cluster.device, strategy.inputs[0].mesh, paired_axes(node, strategy)
    compute = 1e-9 * exchange.copied_bytes / device.memory_gb_per_second
    compute += 1e-6 * exchange.kernels * (device.launch_microseconds or 0)
    times = [(each, transfer_seconds(each, mesh, axes, cluster)) for each in exchange.transfers]
    overlapping = sum(seconds for each, seconds in times if each.overlaps)
    # Like an all-gather, these only move data.
    hidden = min(cluster.overlap.all_gather, kernel_seconds / overlapping) if overlapping else 0.0
    waits = tuple((each, seconds * (1 - hidden * each.overlaps)) for each, seconds in times)
    return ExchangeSeconds(compute, waits)
