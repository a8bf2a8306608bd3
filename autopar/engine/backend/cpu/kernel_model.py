"""The kernel model of the CPU back end: the time and memory of what the lowering will make of a graph.

It imports neither the lowering nor LLVM, and shares their tables through `constants`.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator

from ...ir.graph import Graph, Node, Value
from ...ir.primitive import Primitive
from ...ir.primitives.composite import Composite, body_graph
from ...ir.primitives.contraction import Contract
from ...ir.primitives.elementwise import Elementwise
from ...ir.primitives.experts import ExpertsBase
from ...ir.primitives.fused_scores import FusedAttention, FusedScores
from ...ir.primitives.reduction import ALONG_AXIS, Argsort
from ...ir.primitives.shape import Pad
from ...ir.primitives.windows import Convolution
from ...ir.types import FLOAT32, TensorType, accumulator
from ...ir.uses import cached_per_graph
from ...planner.cost.experts import expert_work
from ...planner.cost.fusion_model import FUSIBLE, MATMULS, FusionModel, FusionRules
from ...planner.cost.op_costs import Arithmetic, OpCost, op_costs
from ...sharding.cluster import Device
from ...sharding.sharding import Sharding
from ...sharding.strategies import Strategy
from .constants import C_LIBRARY_ONLY, CACHED_ELEMENTS, FEW_CHANNELS, VECTORIZED_FLOAT32

_RULES = FusionRules(has_epilogues=True, longest_row=CACHED_ELEMENTS, updates_in_cache=True)

_SLOW_INSTRUCTIONS = {"divide": 10, "sqrt": 16}
"""The time of each in float32, in additions."""
_LIBRARY_CALL = 300
"""The time of a call of the C library for one element, in additions."""
_SOFTMAX = 26
"""The time of attention's softmax for one score, in additions."""
_SCAN, _SORT = 30, 400
"""The time to add an element to a cumulative sum or make it a sort key, and to sort a key, in additions."""
_NUMPY_CALL = 3e-6
"""The seconds of a NumPy function on small arrays."""
_WEIGHT_REORDERING = 3
"""The time that a convolution takes to reorder its weight, or that one's gradient, in reads of it."""


class CpuKernelModel:
    """The KernelModel of `kernels = "cpu"`.

    A kernel overlaps its arithmetic and its memory traffic imperfectly: it takes the hypotenuse of the two
    times. So a matmul with few rows costs about as much as reading its weight, however the rows are sharded.
    """

    def __init__(self, graph: Graph, device: Device) -> None:
        self._graph, self._state, self._updates = graph, set(graph.state), set(graph.updates)
        self._numpy = device.numpy
        self._flop = 1e-9 / device.gflops
        self._addition = 1e-9 / device.elementwise_gflops
        self._byte = 1e-9 / device.memory_gb_per_second

    @functools.cached_property
    def fusion(self) -> FusionModel:
        return _fusion(self._graph)

    @functools.cached_property
    def costs(self) -> dict[Node, OpCost]:
        return _costs(self._graph)

    def cost_key(self, node: Node) -> OpCost | None:
        return self.costs.get(node)

    def seconds(self, node: Node, strategy: Strategy) -> float:
        if isinstance(node.primitive, ExpertsBase):
            work = expert_work(node.primitive, node.input_types, strategy, widens=True)
            matmuls = math.hypot(work.matmul_flops * self._flop, work.weight_bytes * self._byte)
            return matmuls + work.other_bytes * self._byte + work.kernels * _NUMPY_CALL
        cost = self.costs[node]
        shares, work_share = cost.local_shares(strategy)
        flops, additions = cost.arithmetic
        arithmetic = (flops * self._flop + additions * self._addition) * work_share
        if isinstance(cost.primitive, FusedAttention):
            arithmetic *= cost.primitive.visible_share(cost.types, [each.slices for each in strategy.inputs])

        if (numpy := self._numpy) and runs_in_numpy(cost.primitive):
            elements = sum(whole.size * share for whole, share in zip(cost.types, shares, strict=True))
            return arithmetic + 1e-6 * numpy.call_microseconds + 1e-9 * numpy.element_nanoseconds * elements

        memory = self._byte * sum(map(operator.mul, cost.traffic, shares))
        fused_arithmetic, fused_memory = cost.fused_flops * self._addition, cost.fused_bytes * self._byte
        fused = math.hypot(fused_arithmetic, fused_memory)
        if not cost.is_matmul:  # Weighted so, the times of a kernel's nodes add up to its hypotenuse.
            return (arithmetic * fused_arithmetic + memory * fused_memory) / fused if fused else 0.0
        result, share = cost.types[-1], shares[-1]
        reordering = 0.0
        if isinstance(cost.primitive, Convolution):
            index = (*cost.primitive.operands, cost.primitive.result).index("kernel")
            reordering = _WEIGHT_REORDERING * self._byte * cost.types[index].nbytes * shares[index]
        if strategy.outputs[0].partial:  # No epilogue: the result is stored and reduced first.
            memory += (result.nbytes - cost.traffic[-1]) * share * self._byte
            return reordering + math.hypot(arithmetic, memory)
        together = math.hypot(arithmetic + fused_arithmetic * share, memory + fused_memory * share)
        return reordering + together - fused * share

    def scratch_bytes(self, node: Node, strategy: Strategy) -> int:
        if isinstance(node.primitive, ExpertsBase):
            return expert_work(node.primitive, node.input_types, strategy, widens=True).scratch_bytes
        if not isinstance(node.primitive, FusedAttention | Convolution):
            return 0
        return _scratch_bytes(node.primitive, node.input_types, strategy.inputs)

    def reordered_operands(self, node: Node, strategy: Strategy) -> tuple[int, ...]:
        """A convolution's image, which it reads channels-last unless it has few channels."""
        if not isinstance(node.primitive, Convolution) or node.primitive.result == "image":
            return ()
        return () if _has_few_channels(strategy.inputs[0].local_type(node.inputs[0].type, 0)) else (0,)

    def reshard_overhead(self, value: Value) -> tuple[float, float]:
        """The copies through the arena: a collective reads the arena or the state, and writes to the arena.

        So an input is copied there, new state is copied from there, and what would have stayed in a kernel's
        registers is stored and loaded.
        """
        fusion = self.fusion
        base = fusion.bases.get(value, value)
        if (producer := self._graph.producers.get(base)) is None:
            return 0.0 if base in self._state else 2 * self._byte, 0.0
        if base in self._updates:
            return 0.0, 2 * self._byte
        if producer not in fusion.kernels or base in fusion.stored:
            return 0.0, 0.0
        return self._byte * (not isinstance(producer.primitive, MATMULS)), self._byte

    def is_sent_from_copy(self, value: Value) -> bool:
        return self.fusion.bases.get(value, value) not in self._state


def runs_in_numpy(primitive: Primitive) -> bool:
    return not isinstance(primitive, (*FUSIBLE, *MATMULS, *ALONG_AXIS))


@cached_per_graph
def _fusion(graph: Graph) -> FusionModel:
    fusion = FusionModel(graph, _RULES)
    fusion.stored.update(_overlapping_pads(graph))
    return fusion


@cached_per_graph
def _costs(graph: Graph) -> dict[Node, OpCost]:
    return op_costs(graph, _fusion(graph), _arithmetic)


def _overlapping_pads(graph: Graph) -> Iterator[Value]:
    """One of each set of overlapping pads of a value, as in the gradient of windows. Their sum takes a copy."""
    pads: dict[tuple[Value, int, int], list[Value]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(pad := node.primitive, Pad) and pad.indices.step == 1:
            pads[node.inputs[0], pad.axis, pad.size] += node.outputs
    for (x, axis, size), padded in pads.items():
        if len(padded) * x.shape[axis] > size:
            yield padded[0]


def _arithmetic(primitive: Primitive, operands: tuple[TensorType, ...]) -> Arithmetic:
    """A node's arithmetic, in float32 flops of matmuls and float32 additions."""
    if isinstance(primitive, FusedScores):
        return _attention_arithmetic(primitive, operands)
    if isinstance(primitive, Composite):
        body = [
            _arithmetic(each.primitive, each.input_types) for each in body_graph(primitive, operands).nodes
        ]
        return Arithmetic(sum(each.matmul_flops for each in body), sum(each.vector_flops for each in body))
    if isinstance(primitive, ALONG_AXIS):
        # The top k sorts about four keys for each that it gives.
        keys = min(operands[0].size, 4 * primitive.infer(*operands).size) * isinstance(primitive, Argsort)
        return Arithmetic(vector_flops=_SCAN * operands[0].size + _SORT * keys * _width(operands[0]))
    count: float = primitive.flops(*operands)
    if isinstance(primitive, (*MATMULS, ExpertsBase)):
        return Arithmetic(matmul_flops=count * _width(primitive.result_types(*operands)[0]))
    if isinstance(primitive, Elementwise):
        count *= _additions(primitive.function, _width(operands[-1]))
    return Arithmetic(vector_flops=count)


def _attention_arithmetic(attention: FusedScores, operands: tuple[TensorType, ...]) -> Arithmetic:
    """The flash kernel's arithmetic, as if it skipped no masked block."""
    nodes = body_graph(attention, operands).nodes
    matmuls = [node for node in nodes if isinstance(node.primitive, Contract)]
    flops = sum(node.primitive.flops(*node.input_types) for node in matmuls)
    scores = attention.score_count(*operands)
    width = _width(matmuls[0].outputs[0].type)
    return Arithmetic(flops * width, scores * width * (_SOFTMAX + len(nodes)))


def _additions(function: str, width: float) -> float:
    """The time of an elementwise function for one element, in additions."""
    if function in C_LIBRARY_ONLY or (function in VECTORIZED_FLOAT32 and width > 1):
        return _LIBRARY_CALL
    return width * (_SLOW_INSTRUCTIONS | VECTORIZED_FLOAT32).get(function, 1)


def _width(type: TensorType) -> float:
    """The float32 lanes of a vector that one element takes."""
    return max(1, type.dtype.itemsize / FLOAT32.itemsize)


@functools.lru_cache(maxsize=4096)
def _scratch_bytes(
    primitive: Primitive, operands: tuple[TensorType, ...], shardings: tuple[Sharding, ...]
) -> int:
    """The float32 copies of a convolution's 16-bit operands or attention's 16-bit results, and a padded image."""
    local = tuple(map(Sharding.local_type, shardings, operands, itertools.repeat(0)))
    tensors = primitive.result_types(*local) if isinstance(primitive, FusedAttention) else local
    widened = sum(each.size for each in tensors if accumulator(each.dtype) != each.dtype)
    padded = _padded_bytes(primitive, *local) if isinstance(primitive, Convolution) else 0
    return widened * FLOAT32.itemsize + padded


def _padded_bytes(convolution: Convolution, a: TensorType, b: TensorType) -> int:
    """The padded copy of a tensor of few channels, if the windows that slide over it leave it."""
    slid, lengths = a, [window.length for window in convolution.windows]
    if convolution.result == "image":
        slid, lengths = b, [each.count + 2 * ((each.span - 1) // each.stride) for each in convolution.windows]
    if not _has_few_channels(slid) or tuple(lengths) == slid.shape[3:]:
        return 0
    return slid.with_shape((*slid.shape[:3], *lengths)).nbytes


def _has_few_channels(image: TensorType) -> bool:
    return math.prod(image.shape[1:3]) < FEW_CHANNELS
