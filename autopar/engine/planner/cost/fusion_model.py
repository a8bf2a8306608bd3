"""A forecast of how lowering will fuse a graph, from which both time and memory are predicted.

It follows lowering's main rules on whole tensors, so that one serves every plan: a rearrangement is a view, a
kernel takes in what walks the same elements, and only what passes between two kernels reaches memory.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator

from ...ir.graph import Graph, Node, Value
from ...ir.primitive import Primitive
from ...ir.primitives.composite import AlongAxes, Composite
from ...ir.primitives.contraction import Contract
from ...ir.primitives.creation import Constant, Iota
from ...ir.primitives.elementwise import Cast, Elementwise
from ...ir.primitives.indexing import Gather, Scatter
from ...ir.primitives.reduction import Reduce
from ...ir.primitives.shape import Concat, Pad
from ...ir.primitives.windows import FEW_CHANNELS, Convolution
from ...ir.types import FLOAT32, TensorType, accumulator
from ...ir.uses import Pass, cached_per_graph, passes
from ...ir.views import VIEWS, bases

MATMULS = (Contract, Convolution)
"""These read their operands from memory, but can hand their results on in registers."""
FUSIBLE = (Elementwise, Cast, Composite, Concat, Gather, Iota, Pad, Reduce, Scatter)
_IDLE = (Constant, *VIEWS)
_COMMON = (Elementwise, Cast, *_IDLE)

_LONGEST_ROW = 1 << 16
"""A longer one doesn't stay in the cache between its reduction and what uses that."""


def scratch_bytes(primitive: Primitive, operands: tuple[TensorType, ...]) -> int:
    """What it needs only while it runs. A product reads 16-bit floats from copies in float32."""
    work = primitive.work(*operands)
    halves = [each for each in operands if accumulator(each.dtype) != each.dtype]
    widened = sum(each.size for each in halves) * FLOAT32.itemsize if isinstance(primitive, MATMULS) else 0
    padded = _padded_bytes(primitive, *operands) if isinstance(primitive, Convolution) else 0
    return widened + padded + (work.scratch_bytes if work else 0)


def _padded_bytes(convolution: Convolution, a: TensorType, b: TensorType) -> int:
    """With few channels, windows that leave the tensor that they slide over read a padded copy of it."""
    slid, lengths = a, [window.length for window in convolution.windows]
    if convolution.result == "image":
        slid, lengths = b, [each.count + 2 * ((each.span - 1) // each.stride) for each in convolution.windows]
    if math.prod(slid.shape[1:3]) >= FEW_CHANNELS or tuple(lengths) == slid.shape[3:]:
        return 0
    return slid.with_shape((*slid.shape[:3], *lengths)).nbytes


@functools.lru_cache(maxsize=4096)
def _needs(primitive: Primitive, operands: tuple[TensorType, ...]) -> tuple[bool, bool]:
    """A kernel of its own, and scratch. A convolution may need that only once its channels are split."""
    needs_scratch = isinstance(primitive, Convolution) or scratch_bytes(primitive, operands) > 0
    return primitive.work(*operands) is not None, needs_scratch


class FusionModel:
    """Views and constants are in no kernel."""

    def __init__(self, graph: Graph) -> None:
        self.bases = base_of = bases(graph)
        self.scratching: set[Node] = set()
        """The nodes that need memory of their own while they run."""
        members: list[_Member] = []
        producers: dict[Value, _Member] = {}
        for node, in_pass in passes(graph).items():
            primitive = node.primitive
            has_own_kernel, needs_scratch = (
                (False, False) if isinstance(primitive, _COMMON) else _needs(primitive, node.input_types)
            )
            if needs_scratch:
                self.scratching.add(node)
            if not isinstance(primitive, _IDLE):
                read = map(base_of.get, node.inputs, node.inputs)
                sources = [(value, producers[value]) for value in read if value in producers]
                is_fusible = not has_own_kernel and isinstance(primitive, FUSIBLE)
                members.append(member := _Member(node, in_pass is Pass.FORWARD, is_fusible, sources))
                for value in node.outputs:
                    producers[value] = member
        _join_products(members)
        self.kernels = kernels = {member.node: member.leader().node for member in members}
        """For each node, one that stands for its kernel."""
        self.stored = {
            value
            for member in members
            for value, producer in member.sources
            if kernels[producer.node] is not kernels[member.node]
        }
        """The values that one kernel makes and another reads."""
        self.stored.update(_overlapping_pads(graph))


fusion_model = cached_per_graph(FusionModel)


class _Member:
    """A node in its kernel. Its level counts the kernels that must end before it begins.

    It joins the nodes of its own level that it reads, and those that could just as well wait for it, having
    joined nothing earlier.
    """

    def __init__(
        self, node: Node, is_forward: bool, is_fusible: bool, sources: list[tuple[Value, "_Member"]]
    ) -> None:
        primitive = node.primitive
        self.node, self.is_forward, self.sources = node, is_forward, sources
        self.is_product = isinstance(primitive, MATMULS)
        self.needs_rows = isinstance(primitive, (Reduce, AlongAxes)) and _has_short_rows(node, primitive.axes)
        self.products: tuple[_Member, ...] = ()
        """Those that it could join."""
        self._joined: _Member | None = None

        is_reduction = isinstance(primitive, (Reduce, Scatter))
        self.is_per_row: bool = is_reduction and self.needs_rows
        walked = node.inputs if is_reduction else node.outputs
        points, level, near = walked[0].type.size if walked else 0, 0, []
        for value, producer in sources:
            is_in_step = value.type.size == points
            if producer.is_per_row and is_in_step:
                self.is_per_row = True
            is_near = (
                is_fusible
                and producer.hands_over
                and (is_forward or not producer.is_forward)
                and (is_in_step or producer.is_per_row or isinstance(primitive, (Pad, Concat)))
            )
            if is_near:
                near.append(producer)
            if producer.level >= level:
                level = producer.level + (not is_near)
        self.level: int = level
        self.hands_over: bool = self.is_product or (is_fusible and (self.needs_rows or not is_reduction))
        """Whether a reader can take each element of its result as it is made."""
        self.can_wait: bool = is_fusible
        joined = [producer for producer in near if producer.level == level or producer.can_wait]
        for producer in joined:
            self.can_wait &= producer.can_wait
        for producer in joined:
            producer.can_wait = False
            if producer.is_product:
                self.products += (producer,)
            else:
                self.join(producer)

    def leader(self) -> "_Member":
        """The same for all the members of a kernel."""
        leader = self
        while leader._joined:
            leader = leader._joined
        if leader is not self:
            self._joined = leader
        return leader

    def join(self, other: "_Member") -> None:
        if (own := self.leader()) is not (others := other.leader()):
            own._joined = others


def _join_products(members: list[_Member]) -> None:
    """Products choose last. One works tile by tile, so it can't join another, or what needs whole rows."""
    taken = {member.leader() for member in members if member.needs_rows}
    for member in members:
        for product in member.products:
            if taken.isdisjoint((product.leader(), member.leader())):
                member.join(product)
                taken.add(member.leader())


def _overlapping_pads(graph: Graph) -> Iterator[Value]:
    """The gradient of windows of stride 1 pads one value for each tap. Adding those up takes a copy more."""
    pads: dict[tuple[Value, int, int], list[Value]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(pad := node.primitive, Pad) and pad.indices.step == 1:
            pads[node.inputs[0], pad.axis, pad.size] += node.outputs
    for (x, axis, size), padded in pads.items():
        if len(padded) * x.shape[axis] > size:
            yield padded[0]


def _has_short_rows(node: Node, axes: tuple[int, ...]) -> bool:
    shape = node.inputs[0].shape
    return math.prod(shape[axis] for axis in axes) == math.prod(shape[min(axes, default=0) :]) <= _LONGEST_ROW
