"""The kernel model of GPUs: a roofline (Williams, Waterman and Patterson, "Roofline", 2009).

A kernel takes its launch time, plus the longer of its arithmetic and its memory traffic. Pointwise nodes and
reductions fuse, as under TorchInductor. A matmul is a library call without an epilogue, and attention is one
flash kernel, which skips the masked keys. Both read their operands in the dtype in which they are stored.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Hashable

import numpy as np

from ...ir.graph import Graph, Node, Value
from ...ir.primitive import Primitive
from ...ir.primitives.attention import Attention, AttentionGrad
from ...ir.primitives.composite import Composite, body_graph
from ...ir.primitives.experts import ExpertsBase
from ...ir.primitives.fused_scores import FusedAttention, FusedScores
from ...ir.types import FLOAT64, TensorType, is_float
from ...ir.uses import cached_per_graph
from ...sharding.cluster import Device
from ...sharding.strategies import Strategy
from .experts import expert_work
from .fusion_model import MATMULS, FusionModel, FusionRules
from .op_costs import Arithmetic, OpCost, op_costs

_RULES = FusionRules(has_epilogues=False, longest_row=math.inf, updates_in_cache=False)


class GpuKernelModel:
    """The KernelModel of `kernels = "gpu"`."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._graph, self._device = graph, device
        self._vector_flop = 1e-9 / device.elementwise_gflops
        self._byte = 1e-9 / device.memory_gb_per_second
        self._launch = 1e-6 * (device.launch_microseconds or 0)

    @functools.cached_property
    def fusion(self) -> FusionModel:
        return _fusion(self._graph)

    def cost_key(self, node: Node) -> Hashable | None:
        return self._costs.get(node)

    def seconds(self, node: Node, strategy: Strategy) -> float:
        if isinstance(node.primitive, ExpertsBase):
            work = expert_work(node.primitive, node.input_types, strategy)
            arithmetic = work.matmul_flops * 1e-9 / self._matmul_gflops(node.inputs[0].dtype)
            matmuls = self._matmul_seconds(arithmetic, work.weight_bytes * self._byte)
            return work.kernels * self._launch + matmuls + work.other_bytes * self._byte
        cost, kernel_nodes = self._costs[node]
        shares, work_share = cost.local_shares(strategy)
        memory = self._byte * sum(map(operator.mul, cost.traffic, shares))
        if _stores_scores(cost.primitive):
            memory += self._byte * _scores_traffic(cost.primitive, node.input_types) * work_share
        elif isinstance(cost.primitive, FusedAttention):
            work_share *= cost.primitive.visible_share(cost.types, [each.slices for each in strategy.inputs])
        arithmetic = cost.arithmetic.vector_flops * self._vector_flop * work_share
        if cost.is_matmul:
            dtype = next((each.dtype for each in cost.types if is_float(each.dtype)), cost.types[0].dtype)
            arithmetic += cost.arithmetic.matmul_flops * work_share * 1e-9 / self._matmul_gflops(dtype)
            return self._launch + self._matmul_seconds(arithmetic, memory)
        # Each node is charged for whichever bounds its whole kernel, so that their times add up to the kernel's.
        is_compute_bound = cost.fused_flops * self._vector_flop > cost.fused_bytes * self._byte
        return self._launch / kernel_nodes + (arithmetic if is_compute_bound else memory)

    def scratch_bytes(self, node: Node, strategy: Strategy) -> int:
        if isinstance(node.primitive, ExpertsBase):
            return expert_work(node.primitive, node.input_types, strategy).scratch_bytes
        return 0

    def reordered_operands(self, node: Node, strategy: Strategy) -> tuple[int, ...]:
        return ()

    def reshard_overhead(self, value: Value) -> tuple[float, float]:
        """A store and a load, for a value that would otherwise have stayed in a kernel's registers."""
        base = self.fusion.bases.get(value, value)
        is_fused = self._graph.producers.get(base) in self.fusion.kernels and base not in self._in_memory
        return (self._byte, self._byte) if is_fused else (0.0, 0.0)

    def is_sent_from_copy(self, value: Value) -> bool:
        return False

    @functools.cached_property
    def _costs(self) -> dict[Node, tuple[OpCost, int]]:
        return _costs(self._graph)

    @functools.cached_property
    def _in_memory(self) -> set[Value]:
        results = (*self._graph.outputs, *self._graph.updates)
        return self.fusion.stored.union(map(self.fusion.bases.get, results, results))

    def _matmul_seconds(self, arithmetic: float, memory: float) -> float:
        """A tile's first loads and its store have no arithmetic to hide behind, which tells in narrow matmuls."""
        return max(arithmetic, memory) + self._device.exposed_traffic * min(arithmetic, memory)

    def _matmul_gflops(self, dtype: np.dtype) -> float:
        stated = getattr(self._device.matmul_gflops, dtype.name, None)
        return stated or self._device.gflops / (2 if dtype == FLOAT64 else 1)


@cached_per_graph
def _fusion(graph: Graph) -> FusionModel:
    return FusionModel(graph, _RULES)


@cached_per_graph
def _costs(graph: Graph) -> dict[Node, tuple[OpCost, int]]:
    """Each node's OpCost, and the number of nodes in its kernel, which share one launch."""
    fusion = _fusion(graph)
    sizes, costs = Counter(fusion.kernels.values()), op_costs(graph, fusion, count_arithmetic)
    return {node: (costs[node], sizes[kernel]) for node, kernel in fusion.kernels.items()}


def _stores_scores(primitive: Primitive) -> bool:
    """Whether it is attention that no flash kernel takes: with dropout, or with a learnt bias."""
    if isinstance(primitive, AttentionGrad):
        return max(primitive.wanted) > 2 or _stores_scores(primitive.attention)
    return isinstance(primitive, Attention) and primitive.dropout > 0


@functools.lru_cache(maxsize=256)
def _scores_traffic(primitive: Primitive, operands: tuple[TensorType, ...]) -> int:
    """The bytes of the scores that its matmuls read and write, and of the other kernels' side of that."""
    assert isinstance(primitive, Composite)
    body = body_graph(primitive, operands)
    if not isinstance(primitive, FusedScores):
        fused = (node for node in body.nodes if isinstance(node.primitive, FusedScores))
        return sum(_scores_traffic(node.primitive, node.input_types) for node in fused)
    matmuls, count = (
        (node for node in body.nodes if isinstance(node.primitive, MATMULS)),
        primitive.score_count(*operands),
    )
    return sum(
        2 * x.type.nbytes for node in matmuls for x in (*node.inputs, *node.outputs) if x.type.size == count
    )


def count_arithmetic(primitive: Primitive, operands: tuple[TensorType, ...]) -> Arithmetic:
    """Every pointwise function counts as one operation, and attention as if no key were masked."""
    if isinstance(primitive, (*MATMULS, ExpertsBase)):
        return Arithmetic(matmul_flops=primitive.flops(*operands))
    if not isinstance(primitive, Composite):
        return Arithmetic(vector_flops=primitive.flops(*operands))
    body = [
        count_arithmetic(node.primitive, node.input_types) for node in body_graph(primitive, operands).nodes
    ]
    return Arithmetic(sum(each.matmul_flops for each in body), sum(each.vector_flops for each in body))
