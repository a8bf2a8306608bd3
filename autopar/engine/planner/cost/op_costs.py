"""The arithmetic and the memory traffic of each node on unsharded tensors, given the kernel that it is in."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.graph import Graph, Node, Value
from ...ir.primitive import Primitive
from ...ir.primitives.indexing import Gather
from ...ir.types import Shape, TensorType
from ...sharding.sharding import Sharding
from ...sharding.strategies import Strategy
from .fusion_model import MATMULS, FusionModel


class Arithmetic(NamedTuple):
    """The operations of a node, counted as its kernel model chooses."""

    matmul_flops: float = 0
    vector_flops: float = 0


CountArithmetic = Callable[[Primitive, tuple[TensorType, ...]], Arithmetic]


@dataclass(frozen=True, eq=False)
class OpCost:
    """The work of a node. Equal nodes in equal kernels share one OpCost, so repeated layers are costed once."""

    primitive: Primitive
    types: tuple[TensorType, ...]
    """The types of the operands, and then of the results."""
    arithmetic: Arithmetic
    is_matmul: bool
    traffic: tuple[int, ...] = ()
    """The bytes of each operand and result that pass through memory."""
    fused_flops: float = 0
    """The total `vector_flops` of the kernel's nodes, without its matmul."""
    fused_bytes: int = 0
    """The total traffic of the kernel's nodes, without its matmul."""

    def local_shares(self, strategy: Strategy) -> tuple[list[float], float]:
        """The busiest rank's share of each operand and result, and its share of the arithmetic."""
        shares, by_axes = [], {}
        for whole, sharding in zip(self.types, (*strategy.inputs, *strategy.outputs), strict=True):
            share, factors = _shares(whole.shape, sharding)
            shares.append(share)
            by_axes.update(factors)
        return shares, math.prod(by_axes.values())


def op_costs(graph: Graph, fusion: FusionModel, count: CountArithmetic) -> dict[Node, OpCost]:
    """The OpCost of every node but the views and constants."""
    kernels, traffic = fusion.kernels, _traffic(graph, fusion)
    unfused = {node: _unfused(node.primitive, node.input_types, count) for node in kernels}
    flops: dict[Node, float] = defaultdict(float)
    nbytes: Counter[Node] = Counter()
    for node, kernel in kernels.items():
        if not unfused[node].is_matmul:
            flops[kernel] += unfused[node].arithmetic.vector_flops
            nbytes[kernel] += sum(traffic[node])

    @functools.cache
    def in_kernel(cost: OpCost, traffic: tuple[int, ...], flops: float, nbytes: int) -> OpCost:
        return replace(cost, traffic=traffic, fused_flops=flops, fused_bytes=nbytes)

    return {
        node: in_kernel(unfused[node], traffic[node], flops[kernel], nbytes[kernel])
        for node, kernel in kernels.items()
    }


def _traffic(graph: Graph, fusion: FusionModel) -> dict[Node, tuple[int, ...]]:
    """Each node's `OpCost.traffic`: a kernel loads each operand once, and stores what other kernels read."""
    kernels, base_of, producers = fusion.kernels, fusion.bases, graph.producers
    loads: dict[Node, list[int]] = {}
    loaded: set[tuple[Node, Value]] = set()
    for node, kernel in kernels.items():
        loads[node] = [0] * len(node.inputs)
        for index, value in enumerate(node.inputs):
            base = base_of.get(value, value)
            if base not in producers or kernels.get(producers[base]) is not kernel:
                size, whole = value.type.size, base.type.size
                if (key := (kernel, value if size < whole else base)) not in loaded:
                    loaded.add(key)
                    # A broadcast is read from the cache, and a gather reads only what it picks.
                    most = node.outputs[0].type.size if isinstance(node.primitive, Gather) else size
                    loads[node][index] = min(size, whole, most) * value.dtype.itemsize
    updates = [base_of.get(value, value) for value in graph.updates]
    stored = fusion.stored.union(updates, map(base_of.get, graph.outputs, graph.outputs))
    for old, new in zip(graph.state, updates, strict=True) if fusion.rules.updates_in_cache else ():
        if new in producers and (kernels.get(producers[new]), old) in loaded:
            stored.discard(new)
    return {
        node: (*loads[node], *[value.type.nbytes if value in stored else 0 for value in node.outputs])
        for node in kernels
    }


@functools.lru_cache(maxsize=4096)
def _unfused(primitive: Primitive, operands: tuple[TensorType, ...], count: CountArithmetic) -> OpCost:
    """The part of an OpCost that doesn't depend on the kernel."""
    types, arithmetic = (*operands, *primitive.result_types(*operands)), count(primitive, operands)
    return OpCost(primitive, types, arithmetic, isinstance(primitive, MATMULS) or arithmetic.matmul_flops > 0)


@functools.lru_cache(maxsize=1 << 16)
def _shares(shape: Shape, sharding: Sharding) -> tuple[float, dict[tuple[int, ...], float]]:
    """The largest shard's share of a tensor, and of each sharded dimension, by that dimension's mesh axes."""
    factors = {
        dim.axes: len(dim.span(size, sharding.mesh, 0)) / size
        for dim, size in zip(sharding.dims, shape, strict=True)
        if dim.axes and size
    }
    return math.prod(factors.values()), factors
