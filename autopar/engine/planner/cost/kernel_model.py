"""The kernel model: all that the planner knows of how a back end runs a graph."""

from collections.abc import Hashable
from typing import Protocol

from ...ir.graph import Graph, Node, Value
from ...registry import load
from ...sharding.cluster import Device
from ...sharding.strategies import Strategy
from .fusion_model import FusionModel
from .roofline import GpuKernelModel


class KernelModel(Protocol):
    """The predicted kernels of one graph on one kind of device. Making one compiles nothing."""

    @property
    def fusion(self) -> FusionModel:
        """Which nodes share a kernel, and which values are stored."""

    def cost_key(self, node: Node) -> Hashable | None:
        """A key that is equal for nodes with equal `seconds` under every strategy. None for a free node."""

    def seconds(self, node: Node, strategy: Strategy) -> float:
        """The node's part of its kernel's time, for one run on the busiest rank."""

    def scratch_bytes(self, node: Node, strategy: Strategy) -> int:
        """The memory that the node needs only while it runs."""

    def reordered_operands(self, node: Node, strategy: Strategy) -> tuple[int, ...]:
        """The indices of the operands that the node reads in an order of its own.

        An input or a state among them gets one reordered copy, which all such consumers share.
        """

    def reshard_overhead(self, value: Value) -> tuple[float, float]:
        """The seconds of staging copies that a reshard adds, per byte of the shard before it and after it."""

    def is_sent_from_copy(self, value: Value) -> bool:
        """Whether a collective needs a staging copy of this value, which no kernel computes."""


def kernel_model(graph: Graph, device: Device) -> KernelModel:
    """The model that `device.kernels` names."""
    if device.kernels == "gpu":
        return GpuKernelModel(graph, device)
    return load("cpu", "kernel_model").CpuKernelModel(graph, device)
