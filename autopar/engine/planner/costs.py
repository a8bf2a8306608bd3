"""What a node costs: seconds on the busiest rank."""

import functools
import math
from collections.abc import Sequence

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.windows import Convolution
from ..ir.types import Shape
from .cluster import Cluster
from .layout import Layout, Mesh
from .strategies import Strategy, unsplit
from .work import Task, tasks_of

_VECTOR_EFFICIENCY = 0.3
"""The share of a matrix product's rate that additions reach, where the cluster doesn't say."""

_TRANSPOSING = 8
"""A copy that changes the order of the elements takes so many times as long as reading them."""


class CostModel:
    """A kernel computes while it fetches, imperfectly: it takes the hypotenuse of the two times.

    So a product with few rows costs about as much as reading its weight, however the rows are split. A chain
    of elementwise nodes moves only its ends, and a view is free.
    """

    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self._cluster, self._tasks = cluster, tasks_of(graph)
        device = cluster.device
        self._flop = 1e-9 / device.gflops
        self._operation = 1e-9 / (device.vector_gflops or _VECTOR_EFFICIENCY * device.gflops)
        self._byte = 1e-9 / device.memory_gb_per_second

    def node_seconds(self, node: Node, strategies: Sequence[Strategy]) -> list[float]:
        if node not in self._tasks:
            return [0.0] * len(strategies)
        if bodies := node.primitive.bodies:
            return [sum(map(self._body_seconds, bodies.values()))] * len(strategies)
        return [self._seconds(node, self._tasks[node], strategy) for strategy in strategies]

    def _body_seconds(self, body: Graph) -> float:
        """As if it ran once."""
        model, alone = CostModel(body, self._cluster), Mesh((1,))
        return sum(model.node_seconds(node, [unsplit(node, alone)])[0] for node in body.nodes)

    def _seconds(self, node: Node, task: Task, strategy: Strategy) -> float:
        values = (*node.inputs, *node.outputs)
        shares, loops = [], {}
        for value, layout in zip(values, (*strategy.inputs, *strategy.outputs), strict=True):
            part, parts = _shares(value.shape, layout)
            shares.append(part)
            loops.update(parts)
        arithmetic = (task.flops * self._flop + task.operations * self._operation) * math.prod(loops.values())

        if not task.is_generated and (numpy := self._cluster.device.numpy):
            elements = sum(value.type.size * part for value, part in zip(values, shares, strict=True))
            return arithmetic + 1e-6 * numpy.call_microseconds + 1e-9 * numpy.element_nanoseconds * elements

        memory = self._byte * sum(size * part for size, part in zip(task.moved, shares, strict=True))
        fused_arithmetic, fused_memory = (
            task.fused.operations * self._operation,
            task.fused.bytes * self._byte,
        )
        fused = math.hypot(fused_arithmetic, fused_memory)
        if not task.is_product:  # Weighted so, the times of a kernel's nodes add up to its hypotenuse.
            return (arithmetic * fused_arithmetic + memory * fused_memory) / fused if fused else 0.0
        (result,), part = node.outputs, shares[-1]
        transposing = self._byte * _TRANSPOSING * _transposed_bytes(node, strategy, shares)
        if strategy.outputs[0].partial:  # It has to be stored and combined before anything uses it.
            memory += (result.type.nbytes - task.moved[-1]) * part * self._byte
            return transposing + math.hypot(arithmetic, memory)
        together = math.hypot(arithmetic + fused_arithmetic * part, memory + fused_memory * part)
        return transposing + together - fused * part


def _transposed_bytes(node: Node, strategy: Strategy, shares: Sequence[float]) -> float:
    """A convolution works with the channels last. Its weight doesn't lie so, nor does what a collective takes."""
    if not isinstance(convolution := node.primitive, Convolution):
        return 0
    sizes = [
        value.type.nbytes * part for value, part in zip((*node.inputs, *node.outputs), shares, strict=True)
    ]
    if convolution.result == "kernel":
        return sizes[-1]
    return sizes[convolution.operands.index("kernel")] + sizes[-1] * bool(strategy.outputs[0].partial)


def share(value: Value, layout: Layout) -> float:
    """The largest part of the value that one rank holds."""
    return _shares(value.shape, layout)[0]


@functools.lru_cache(maxsize=1 << 16)
def _shares(shape: Shape, layout: Layout) -> tuple[float, dict[tuple[int, ...], float]]:
    """That part, and its factors: one for the mesh axes that cut each dimension."""
    parts = {
        cut.axes: len(cut.span(size, layout.mesh, 0)) / size
        for cut, size in zip(layout.cuts, shape, strict=True)
        if cut.axes and size
    }
    return math.prod(parts.values()), parts
