"""What each node has to compute and to move, given a forecast of how lowering will fuse the graph.

The forecast follows lowering's main rules on whole tensors, so that one serves every plan.
"""

import functools
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from networkx.utils import UnionFind

from ..ir.builder import trace
from ..ir.graph import Graph, Node, Value
from ..ir.primitive import Primitive
from ..ir.primitives.composite import AlongAxes, Composite
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant, Iota
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.indexing import Gather, Scatter
from ..ir.primitives.markers import Marker
from ..ir.primitives.reduction import Reduce
from ..ir.primitives.shape import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from ..ir.primitives.windows import Convolution, Unfold
from ..ir.types import FLOAT32, TensorType
from .uses import Pass, passes

_VIEWS = (Broadcast, Marker, Reshape, Slice, Transpose, Unfold)
_PRODUCTS = (Contract, Convolution)
_FUSIBLE = (Cast, Composite, Concat, Elementwise, Gather, Iota, Pad, Reduce, Scatter)

_VECTORIZED = {"divide": 10, "sqrt": 16, "exp": 22, "log": 25, "tanh": 25, "sigmoid": 28, "erf": 60}
"""The time of each function in float32, in additions."""
_BY_ELEMENT = "power expm1 log1p erfc sin cos tan asin acos atan2 sinh cosh asinh acosh atanh"
_LIBRARY_CALL = 300
"""The same for those functions, which call the C library for each element."""

_LONGEST_ROW = 1 << 16
"""A longer one doesn't stay in the cache between its reduction and what uses that."""


@dataclass
class Fused:
    """The totals of a kernel's nodes, other than a product."""

    operations: float = 0
    bytes: int = 0


class Task(NamedTuple):
    """A node's work on whole tensors."""

    flops: float
    """In a matrix product."""
    operations: float
    """Other arithmetic, counted in additions."""
    moved: list[int]
    """The bytes of each operand and result that pass through memory."""
    fused: Fused
    is_product: bool
    is_generated: bool
    """If not, a CPU runs it in NumPy."""


_tasks: weakref.WeakKeyDictionary[Graph, dict[Node, Task]] = weakref.WeakKeyDictionary()


def tasks_of(graph: Graph) -> dict[Node, Task]:
    """Views and constants have none."""
    if graph not in _tasks:
        _tasks[graph] = _Forecast(graph).tasks()
    return _tasks[graph]


class _Forecast:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.passes = graph, passes(graph)
        self.nodes: list[Node] = []
        self.viewed: dict[Value, Value] = {}
        for node in graph.nodes:
            if isinstance(node.primitive, _VIEWS):
                self.viewed.update(zip(node.outputs, map(self.base, node.inputs), strict=False))
            elif not isinstance(node.primitive, Constant):
                self.nodes.append(node)
        self.makers = {value: node for node in self.nodes for value in node.outputs}
        self.kernels = self._kernels()

    def base(self, value: Value) -> Value:
        return self.viewed.get(value, value)

    def tasks(self) -> dict[Node, Task]:
        graph, kernels = self.graph, self.kernels
        loads: dict[Node, list[int]] = {}
        loaded: set[tuple[Node, Value]] = set()
        stored = {self.base(value) for value in (*graph.outputs, *graph.updates)}
        for node in self.nodes:
            loads[node] = [0] * len(node.inputs)
            for place, value in enumerate(node.inputs):
                base = self.base(value)
                if kernels.get(self.makers.get(base)) is not kernels[node]:
                    stored.add(base)
                    key = kernels[node], value if value.type.size < base.type.size else base
                    if key not in loaded:
                        loaded.add(key)
                        # A broadcast is read from the cache, and a gather reads only what it picks.
                        most = node.outputs[0].type.size if isinstance(node.primitive, Gather) else math.inf
                        loads[node][place] = (
                            int(min(value.type.size, base.type.size, most)) * value.dtype.itemsize
                        )
        # Writing a cache line that has just been read costs next to nothing.
        for old, new in zip(graph.state, map(self.base, graph.updates), strict=True):
            if (kernels.get(self.makers.get(new)), old) in loaded:
                stored.discard(new)

        fused: dict[Node, Fused] = defaultdict(Fused)
        tasks = {}
        for node in self.nodes:
            moved = loads[node] + [value.type.nbytes * (value in stored) for value in node.outputs]
            flops = operations = 0.0
            together, is_product = fused[kernels[node]], isinstance(node.primitive, _PRODUCTS)
            if is_product:
                flops = _product_flops(node)
            else:
                operations = _operations(node.primitive, node.input_types)
                together.operations += operations
                together.bytes += sum(moved)
            tasks[node] = Task(flops, operations, moved, together, is_product, _is_generated(node))
        return tasks

    def _kernels(self) -> dict[Node | None, Node]:
        """For each node, one that stands for its kernel."""
        sets, edges = UnionFind(self.nodes), self._fusible_edges()
        for earlier, later in edges:
            if not isinstance(earlier.primitive, _PRODUCTS):
                sets.union(earlier, later)
        # Products choose last. One works tile by tile, so it can't join another, or what needs whole rows.
        taken = {sets[node] for node in self.nodes if _reduces_rows(node)}
        for earlier, later in edges:
            if isinstance(earlier.primitive, _PRODUCTS) and taken.isdisjoint((sets[earlier], sets[later])):
                sets.union(earlier, later)
                taken.add(sets[later])
        return {node: sets[node] for node in self.nodes}

    def _fusible_edges(self) -> list[tuple[Node, Node]]:
        """A node's level counts the kernels that must end before it begins. It joins the nodes of its own
        level that it reads, and those that could just as well wait for it, having joined nothing earlier."""
        edges: list[tuple[Node, Node]] = []
        levels: dict[Node, int] = {}
        can_wait: set[Node] = set()
        per_row: set[Value] = set()
        for node in self.nodes:
            sources = [
                (self.makers[base], base) for base in map(self.base, node.inputs) if base in self.makers
            ]
            near = [maker for maker, base in sources if self._hands_over(maker, base, node, base in per_row)]
            levels[node] = max((levels[maker] + (maker not in near) for maker, _ in sources), default=0)
            joined = [maker for maker in near if levels[maker] == levels[node] or maker in can_wait]
            edges += [(maker, node) for maker in joined]
            if isinstance(node.primitive, _FUSIBLE) and can_wait.issuperset(joined):
                can_wait.add(node)
            can_wait.difference_update(joined)
            if (isinstance(node.primitive, Reduce) and _reduces_rows(node)) or any(
                base in per_row and base.type.size == _points(node) for _, base in sources
            ):
                per_row.update(node.outputs)
        return edges

    def _hands_over(self, maker: Node, value: Value, reader: Node, is_per_row: bool) -> bool:
        """Whether the reader can take each element of the value as it is made."""
        if not isinstance(reader.primitive, _FUSIBLE) or not isinstance(
            maker.primitive, (*_FUSIBLE, *_PRODUCTS)
        ):
            return False
        if isinstance(maker.primitive, Scatter) or (isinstance(maker.primitive, Reduce) and not is_per_row):
            return False
        if self.passes[maker] is Pass.FORWARD and self.passes[reader] is not Pass.FORWARD:
            return False
        return is_per_row or value.type.size == _points(reader) or isinstance(reader.primitive, Pad | Concat)


def _points(node: Node) -> int:
    """How many elements its loops walk."""
    if isinstance(node.primitive, Reduce | Scatter):
        return node.inputs[0].type.size
    return node.outputs[0].type.size if node.outputs else 0


def _reduces_rows(node: Node) -> bool:
    if not isinstance(node.primitive, Reduce | AlongAxes):
        return False
    shape, axes = node.inputs[0].shape, node.primitive.axes
    row = math.prod(shape[axis] for axis in axes)
    return row == math.prod(shape[min(axes, default=0) :]) <= _LONGEST_ROW


def _is_generated(node: Node) -> bool:
    halves = (
        value.dtype.kind not in "biu" and value.dtype.itemsize == 2 for value in (*node.inputs, *node.outputs)
    )
    return isinstance(node.primitive, Pad | Concat) or (
        isinstance(node.primitive, (*_FUSIBLE, *_PRODUCTS)) and not any(halves)
    )


def _product_flops(node: Node) -> float:
    product = node.primitive
    flops = product.flops(*node.input_types) * _width(node.outputs[0].type)
    if isinstance(product, Convolution) and product.result == "image":
        # Every pixel takes a whole window, even one at the edge that few windows reach.
        flops *= math.prod(window.length / window.stride / window.count for window in product.windows)
    return flops


def _width(type: TensorType) -> float:
    """A vector holds half as many 64-bit numbers."""
    return max(1, type.dtype.itemsize / FLOAT32.itemsize)


@functools.lru_cache(maxsize=4096)
def _operations(primitive: Primitive, operands: tuple[TensorType, ...]) -> float:
    if isinstance(primitive, Composite):
        body = trace(primitive.opened, operands).nodes
        return sum(_operations(node.primitive, node.input_types) for node in body)
    count = primitive.flops(*operands)
    if not isinstance(primitive, Elementwise):
        return count
    function, width = primitive.function, _width(operands[-1])
    if function in _BY_ELEMENT.split() or (
        function in ("exp", "log", "tanh", "sigmoid", "erf") and width > 1
    ):
        return count * _LIBRARY_CALL
    return count * width * _VECTORIZED.get(function, 1)
