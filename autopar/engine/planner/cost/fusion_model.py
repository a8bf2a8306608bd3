"""The fusion model: which nodes will share a kernel. Both time and memory are predicted from it.

It works on unsharded tensors, so that one serves every plan: a rearrangement is a view, a kernel takes in
the nodes that walk the same elements, and only what passes between two kernels reaches memory.
"""

import math
from typing import NamedTuple

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.composite import AlongAxes, Composite
from ...ir.primitives.contraction import Contract
from ...ir.primitives.creation import Constant, Iota
from ...ir.primitives.elementwise import Cast, Elementwise
from ...ir.primitives.fused_scores import FusedAttention
from ...ir.primitives.indexing import Gather, Scatter
from ...ir.primitives.reduction import Reduce
from ...ir.primitives.shape import Concat, Pad
from ...ir.primitives.windows import Convolution
from ...ir.uses import Pass, passes
from ...ir.views import VIEWS, bases

MATMULS = (Contract, Convolution)
"""The primitives that read their operands from memory, but may have an epilogue."""
FUSIBLE = (Elementwise, Cast, Composite, Concat, Gather, Iota, Pad, Reduce, Scatter)
"""The primitives that loop kernels are made of. Attention, although a Composite, is a kernel of its own."""
_FREE = (Constant, *VIEWS)


class FusionRules(NamedTuple):
    """The ways in which back ends differ in what they fuse."""

    has_epilogues: bool
    """Whether a matmul's kernel takes in the pointwise nodes that follow it."""
    longest_row: float
    """The most elements of a row whose reduction shares a kernel with its consumers."""
    updates_in_cache: bool
    """Whether overwriting state that the kernel has just read adds no memory traffic."""


class FusionModel:
    """The predicted kernels of a graph. Views and constants are in none."""

    def __init__(self, graph: Graph, rules: FusionRules) -> None:
        self.rules = rules
        self.bases = base_of = bases(graph)
        members: list[_KernelMember] = []
        producers: dict[Value, _KernelMember] = {}
        for node, in_pass in passes(graph).items():
            if not isinstance(node.primitive, _FREE):
                read = map(base_of.get, node.inputs, node.inputs)
                sources = [(value, producers[value]) for value in read if value in producers]
                members.append(member := _KernelMember(node, in_pass is Pass.FORWARD, sources, rules))
                for value in node.outputs:
                    producers[value] = member
        _join_matmuls(members)
        self.kernels = kernels = {member.node: member.root().node for member in members}
        """For each node, the one that represents its kernel."""
        self.stored = {
            value
            for member in members
            for value, producer in member.sources
            if kernels[producer.node] is not kernels[member.node]
        }
        """The values that one kernel produces and another consumes."""


class _KernelMember:
    """A node in a union-find structure of kernels. Its level counts the kernels that must end before it begins.

    It joins its producers of the same level, and those that could just as well wait for it, having joined
    nothing earlier.
    """

    def __init__(
        self, node: Node, is_forward: bool, sources: list[tuple[Value, "_KernelMember"]], rules: FusionRules
    ) -> None:
        primitive = node.primitive
        self.node, self.is_forward, self.sources = node, is_forward, sources
        self.is_matmul = isinstance(primitive, MATMULS)
        self.needs_rows = isinstance(primitive, (Reduce, AlongAxes)) and _reduces_rows(
            node, primitive.axes, rules.longest_row
        )
        self.matmuls: tuple[_KernelMember, ...] = ()
        """The matmuls whose epilogue it could be."""
        self._parent: _KernelMember | None = None

        is_fusible = isinstance(primitive, FUSIBLE) and not isinstance(primitive, FusedAttention)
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
                and producer.streams
                and (is_forward or not producer.is_forward)
                and (is_in_step or producer.is_per_row or isinstance(primitive, (Pad, Concat)))
            )
            if is_near:
                near.append(producer)
            if producer.level >= level:
                level = producer.level + (not is_near)
        self.level: int = level
        self.streams: bool = (
            rules.has_epilogues if self.is_matmul else is_fusible and (self.needs_rows or not is_reduction)
        )
        """Whether a consumer can take each element of its result as it is computed."""
        self.can_wait: bool = is_fusible
        joined = [producer for producer in near if producer.level == level or producer.can_wait]
        for producer in joined:
            self.can_wait &= producer.can_wait
        for producer in joined:
            producer.can_wait = False
            if producer.is_matmul:
                self.matmuls += (producer,)
            else:
                self.join(producer)

    def root(self) -> "_KernelMember":
        """The member that represents its kernel."""
        root = self
        while root._parent:
            root = root._parent
        if root is not self:
            self._parent = root
        return root

    def join(self, other: "_KernelMember") -> None:
        if (own := self.root()) is not (others := other.root()):
            own._parent = others


def _join_matmuls(members: list[_KernelMember]) -> None:
    """Give matmuls their epilogues. One works tile by tile, so it can't join another, or what needs whole rows."""
    taken = {member.root() for member in members if member.needs_rows}
    for member in members:
        for matmul in member.matmuls:
            if taken.isdisjoint((matmul.root(), member.root())):
                member.join(matmul)
                taken.add(member.root())


def _reduces_rows(node: Node, axes: tuple[int, ...], longest: float) -> bool:
    """Whether the axes are the operand's last ones, and span at most `longest` elements."""
    shape = node.inputs[0].shape
    return math.prod(shape[axis] for axis in axes) == math.prod(shape[min(axes, default=0) :]) <= longest
