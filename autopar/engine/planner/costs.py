"""The cost model: seconds on the busiest rank, with nothing overlapping."""

import math
from collections.abc import Sequence

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.composite import Composite
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant, Iota
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.markers import Marker
from ..ir.primitives.reduction import Reduce
from ..ir.primitives.shape import Broadcast, Rearrangement, Reshape, Slice, Transpose
from ..ir.primitives.windows import Convolution, Unfold
from .cluster import Cluster
from .layout import Layout
from .strategies import Strategy
from .uses import Pass, passes

_VIEWS = (Broadcast, Marker, Reshape, Slice, Transpose, Unfold)
_FUSED = (Cast, Composite, Elementwise, Iota, Rearrangement, Reduce)
_PRODUCTS = (Contract, Convolution)

_VECTOR_EFFICIENCY = 0.25
"""The share of a matrix product's rate that other arithmetic reaches."""


class CostModel:
    """A node takes the time of its arithmetic, plus that of the operands and results that go through memory.

    So a product with few rows costs about as much as reading its weight, however the rows are split, while
    a chain of elementwise nodes pays only for its ends, and a view for nothing.
    """

    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self._cluster = cluster
        self._loaded, self._stored = _traffic(graph)

    def node_seconds(self, node: Node, strategies: Sequence[Strategy]) -> list[float]:
        primitive = node.primitive
        if isinstance(primitive, (*_VIEWS, Constant)):
            return [0.0] * len(strategies)
        flops = primitive.flops(*node.input_types)
        rate = (
            self._cluster.device.gflops
            * 1e9
            * (1 if isinstance(primitive, _PRODUCTS) else _VECTOR_EFFICIENCY)
        )
        # A gather reads no more of its table than it picks.
        moved = [
            min(value.type.size, flops or math.inf) * value.dtype.itemsize
            if (node, value) in self._loaded
            else 0
            for value in node.inputs
        ]
        moved += [value.type.nbytes if value in self._stored else 0 for value in node.outputs]
        values = (*node.inputs, *node.outputs)
        seconds = []
        for inputs, outputs in strategies:
            shares = list(map(share, values, (*inputs, *outputs)))
            traffic = sum(size * part for size, part in zip(moved, shares, strict=True))
            seconds.append(flops * min(shares, default=1) / rate + self._memory_seconds(traffic))
        return seconds

    def _memory_seconds(self, size: float) -> float:
        return size / (self._cluster.device.memory_gb_per_second * 1e9)


def share(value: Value, layout: Layout) -> float:
    """The largest part of the value that one rank holds."""
    part = 1.0
    for cut, size in zip(layout.cuts, value.shape, strict=True):
        if cut.axes and size:
            part *= len(cut.span(size, layout.mesh, 0)) / size
    return part


def _traffic(graph: Graph) -> tuple[set[tuple[Node, Value]], set[Value]]:
    """The operands that each node loads, and the results that are stored, if each pass is well fused."""
    loaded: set[tuple[Node, Value]] = set()
    stored: set[Value] = set()
    viewed: dict[Value, Value] = {}
    at_hand: set[tuple[Value, Pass]] = set()
    for node, during in passes(graph).items():
        if isinstance(node.primitive, _VIEWS):
            viewed.update((value, viewed.get(node.inputs[0], node.inputs[0])) for value in node.outputs)
            continue
        is_fused = isinstance(node.primitive, _FUSED)
        for value in node.inputs:
            base = viewed.get(value, value)
            if not is_fused or (base, during) not in at_hand:
                stored.add(base)
                if base.type.size >= value.type.size:  # a broadcast is read from the cache
                    loaded.add((node, value))
            if is_fused:
                at_hand.add((base, during))
        if is_fused:
            at_hand.update((value, during) for value in node.outputs)
        else:
            stored.update(node.outputs)
    stored.update(viewed.get(value, value) for value in (*graph.outputs, *graph.updates))
    return loaded, stored
