"""What each node has to compute and to move, on whole tensors, given the kernel that it is forecast to be in."""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace

from ...ir.builder import trace
from ...ir.graph import Graph, Node, Value
from ...ir.primitive import Primitive, Work
from ...ir.primitives.composite import Composite
from ...ir.primitives.elementwise import Elementwise
from ...ir.primitives.indexing import Gather
from ...ir.types import FLOAT32, TensorType
from ...ir.uses import cached_per_graph
from .fusion_model import FUSIBLE, MATMULS, fusion_model

_VECTORIZED = {"divide": 10, "sqrt": 16, "exp": 22, "log": 25, "tanh": 25, "sigmoid": 28, "erf": 60}
"""The time of each function in float32, in additions."""
_BY_ELEMENT = "power expm1 log1p erfc sin cos tan asin acos atan2 sinh cosh asinh acosh atanh"
_LIBRARY_CALL = 300
"""The same for those functions, which call the C library for each element."""


@dataclass(frozen=True, eq=False)
class OpCost:
    """A node's work on whole tensors. Nodes that do the same, in kernels that do too, have one OpCost."""

    primitive: Primitive
    types: tuple[TensorType, ...]
    """Of its operands and results."""
    work: Work
    moved: tuple[int, ...]
    """The bytes of each that pass through memory."""
    is_product: bool
    is_generated: bool
    """If not, a CPU runs it in NumPy."""
    fused_additions: float
    fused_bytes: int
    """These two are the totals of its kernel's nodes, other than a product."""


@cached_per_graph
def op_costs(graph: Graph) -> dict[Node, OpCost]:
    """Views and constants have none."""
    kernels, traffic = fusion_model(graph).kernels, _traffic(graph)
    kinds = {node: _kind(node.primitive, node.input_types) for node in kernels}
    additions: dict[Node, float] = defaultdict(float)
    nbytes: dict[Node, int] = defaultdict(int)
    for node, kernel in kernels.items():
        if not kinds[node].is_product:
            additions[kernel] += kinds[node].work.additions
            nbytes[kernel] += sum(traffic[node])
    in_kernel = functools.cache(
        lambda kind, moved, *totals: replace(
            kind, moved=moved, fused_additions=totals[0], fused_bytes=totals[1]
        )
    )
    return {
        node: in_kernel(kinds[node], traffic[node], additions[kernel], nbytes[kernel])
        for node, kernel in kernels.items()
    }


def _traffic(graph: Graph) -> dict[Node, tuple[int, ...]]:
    """A kernel loads each operand once, and stores what others read."""
    fusion, producers = fusion_model(graph), graph.producers
    kernels, base_of = fusion.kernels, fusion.bases
    loads: dict[Node, list[int]] = {}
    loaded: set[tuple[Node, Value]] = set()
    for node, kernel in kernels.items():
        loads[node] = [0] * len(node.inputs)
        for place, value in enumerate(node.inputs):
            base = base_of.get(value, value)
            if base not in producers or kernels.get(producers[base]) is not kernel:
                size, whole = value.type.size, base.type.size
                if (key := (kernel, value if size < whole else base)) not in loaded:
                    loaded.add(key)
                    # A broadcast is read from the cache, and a gather reads only what it picks.
                    most = node.outputs[0].type.size if isinstance(node.primitive, Gather) else size
                    loads[node][place] = min(size, whole, most) * value.dtype.itemsize
    updates = [base_of.get(value, value) for value in graph.updates]
    stored = fusion.stored.union(updates, map(base_of.get, graph.outputs, graph.outputs))
    # Writing a cache line that has just been read costs next to nothing.
    for old, new in zip(graph.state, updates, strict=True):
        if new in producers and (kernels.get(producers[new]), old) in loaded:
            stored.discard(new)
    return {
        node: (*loads[node], *[value.type.nbytes if value in stored else 0 for value in node.outputs])
        for node in kernels
    }


@functools.lru_cache(maxsize=4096)
def _kind(primitive: Primitive, operands: tuple[TensorType, ...]) -> OpCost:
    """The OpCost, as far as it doesn't depend on the kernel."""
    types, work = (*operands, *primitive.result_types(*operands)), _work(primitive, operands)
    is_generated = isinstance(primitive, (*FUSIBLE, *MATMULS)) or primitive.work(*operands) is not None
    return OpCost(
        primitive, types, work, (), isinstance(primitive, MATMULS) or work.flops > 0, is_generated, 0, 0
    )


def _work(primitive: Primitive, operands: tuple[TensorType, ...]) -> Work:
    if (stated := primitive.work(*operands)) is not None:
        return stated
    if isinstance(primitive, Composite):
        body = [_work(node.primitive, node.input_types) for node in trace(primitive.opened, operands).nodes]
        return Work(sum(each.flops for each in body), sum(each.additions for each in body))
    count: float = primitive.flops(*operands)
    if isinstance(primitive, MATMULS):
        return Work(flops=count * _width(primitive.infer(*operands)))
    if isinstance(primitive, Elementwise):
        count *= _additions(primitive.function, _width(operands[-1]))
    return Work(additions=count)


def _additions(function: str, width: float) -> float:
    """The time of the function, for each element."""
    if function in _BY_ELEMENT.split() or (
        function in ("exp", "log", "tanh", "sigmoid", "erf") and width > 1
    ):
        return _LIBRARY_CALL
    return width * _VECTORIZED.get(function, 1)


def _width(type: TensorType) -> float:
    """A vector holds half as many 64-bit numbers."""
    return max(1, type.dtype.itemsize / FLOAT32.itemsize)
