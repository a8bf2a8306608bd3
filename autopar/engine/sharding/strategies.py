"""Strategy spaces: every SPMD strategy of a node, and every sharding of a value, derived from the factor rules."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..ir.factors import Combine
from ..ir.graph import Graph, Node, Value
from ..ir.mesh import SubAxis, resolve
from ..ir.types import Shape
from .sharding import Mesh, Sharding

Dimension = tuple[Value, int]

_MOST_BLOCK_SIZES = 2
"""The most block sizes of one dimension, besides 1. Each multiplies the size of the search's tables."""


class Strategy(NamedTuple):
    """The shardings in which a node consumes its operands and produces its results."""

    inputs: tuple[Sharding, ...]
    outputs: tuple[Sharding, ...]


def replicated_strategy(node: Node, mesh: Mesh) -> Strategy:
    """The strategy in which every rank computes all of the node."""
    inputs, outputs = (
        tuple(Sharding.replicated(mesh, value.ndim) for value in values)
        for values in (node.inputs, node.outputs)
    )
    return Strategy(inputs, outputs)


class OpFactor(NamedTuple):
    """One factor of a node: a letter of its einsum."""

    size: int
    dimensions: tuple[int | None, ...]
    """The dimension that carries it in each operand, and then in each result."""
    block_sizes: tuple[int, ...] = (1,)
    """The block sizes in which it may be sharded."""
    slices: int | None = None
    """The number of shards that a constraint requires."""
    sub_axes: tuple[SubAxis, ...] = ()
    """The mesh axes that make those shards, if the constraint names them."""
    paired: tuple[int | None, ...] = ()
    """The dimensions of its Pair, if it has one."""
    paired_slices: int | None = None
    """The number of shards that a constraint requires of those."""


class PassPartial(NamedTuple):
    """A use of a mesh axis by a linear node: these operands arrive as partial sums, and the results stay partial."""

    indices: tuple[int, ...]


AxisUse = OpFactor | PassPartial | None
AxisAssignment = tuple[AxisUse, ...]
"""What each mesh axis does: it shards a factor, passes partial sums on, or replicates (None)."""


class _Split(NamedTuple):
    """One way to shard a factor."""

    factor: OpFactor
    axes: tuple[int, ...]
    block_size: int
    paired: tuple[int, ...]
    """The axes that shard its Pair's dimensions too."""


class StrategySpace(NamedTuple):
    """All that a node's strategies depend on. Holding a value counts as a node with one operand and no result."""

    shapes: tuple[Shape, ...]
    """The shapes of the operands, and then of the results."""
    operands: int
    factors: tuple[OpFactor, ...]
    linear: tuple[PassPartial, ...] = ()
    combine: Combine = "sum"
    axis_orders: tuple[tuple[SubAxis, ...], ...] = ()
    """Besides the mesh's own, the orders in which several axes may shard one factor: those of the constraints."""

    @property
    def axis_uses(self) -> tuple[AxisUse, ...]:
        """What a mesh axis may do, if no constraint needs it."""
        return (
            None,
            *(factor for factor in self.factors if factor.slices is None and factor.size > 1),
            *self.linear,
        )

    @property
    def constrained(self) -> tuple[OpFactor, ...]:
        return tuple(factor for factor in self.factors if (factor.slices or 1) > 1)

    @property
    def pattern(self) -> Hashable:
        """A cache key, equal for spaces that enumerate the same strategies. Sizes matter only with blocks."""
        if any(
            factor.block_sizes != (1,) or shape[axis] != factor.size
            for factor in self.factors
            for shape, axis in zip(self.shapes, factor.dimensions, strict=True)
            if axis is not None
        ):
            return self
        factors = tuple(each._replace(size=each.size > 1) for each in self.factors)
        return tuple(map(len, self.shapes)), self.operands, factors, *self[3:]

    def assignments(self, mesh: Mesh) -> Iterator[AxisAssignment]:
        for assignment in constrained_assignments(self.constrained, mesh.shape):
            yield from itertools.product(
                *([axis_use] if axis_use else self.axis_uses for axis_use in assignment)
            )

    def strategies(self, assignment: AxisAssignment, mesh: Mesh) -> Iterator[Strategy]:
        """The assignment's strategies: one for each choice of block sizes, axis orders and Pairs.

        None mixes reduce ops.
        """
        split: dict[OpFactor, tuple[int, ...]] = {}
        passing = []
        for axis, axis_use in enumerate(assignment):
            if isinstance(axis_use, OpFactor):
                split[axis_use] = (*split.get(axis_use, ()), axis)
            elif axis_use:
                passing.append((axis, axis_use.indices))
        if passing and self.combine != "sum":
            return
        ways = [
            [
                _Split(factor, order, block_size, paired)
                for order in self._orders(factor, axes, mesh)
                for block_size in factor.block_sizes
                for paired in (self._paired_axes(factor, order, mesh) if factor.paired else [()])
            ]
            for factor, axes in split.items()
        ]
        for way in itertools.product(*ways):
            shardings = []
            for index, shape in enumerate(self.shapes):
                is_result = index >= self.operands
                partial = [axis for axis, indices in passing if is_result or index in indices]
                dims: dict[int, tuple[tuple[int, ...], int]] = {}
                for factor, axes, steps, _ in way:
                    if (dimension := factor.dimensions[index]) is not None:
                        dims[dimension] = axes, steps * shape[dimension] // factor.size
                    elif is_result:
                        partial += axes
                for factor, _, _, paired in way:
                    if paired and (dimension := factor.paired[index]) is not None:
                        others, block_size = dims.get(dimension, ((), 1))
                        dims[dimension] = tuple(sorted(others + paired)) if others else paired, block_size
                        partial = [axis for axis in partial if axis not in paired]
                shardings.append(_sharding(mesh, shape, tuple(dims.items()), tuple(partial), self.combine))
            yield Strategy(tuple(shardings[: self.operands]), tuple(shardings[self.operands :]))

    def _paired_axes(self, factor: OpFactor, axes: tuple[int, ...], mesh: Mesh) -> list[tuple[int, ...]]:
        """The choices among the factor's `axes` of those that shard its Pair's dimensions too."""
        others = [other for other in self.factors if other.dimensions == factor.paired]
        if not others:
            found = [(), axes]
            return [each for each in found if mesh.extent(each) == factor.paired_slices] or found
        counts = range(len(axes) + 1 if others[0].slices is None else 1)
        return [each for count in counts for each in itertools.combinations(axes, count)]

    def _orders(self, factor: OpFactor, axes: tuple[int, ...], mesh: Mesh) -> Iterable[tuple[int, ...]]:
        """The orders in which `axes` may shard the factor."""
        found = [] if factor.sub_axes else [axes]
        for sub_axes in [factor.sub_axes] if factor.sub_axes else self.axis_orders:
            if set(axes) <= set(order := resolve(sub_axes, mesh.shape) or ()):
                found.append(tuple(axis for axis in order if axis in axes))
        return dict.fromkeys(found)


def constrained_assignments(
    factors: tuple[OpFactor, ...], sizes: tuple[int, ...]
) -> Iterator[AxisAssignment]:
    """The assignments that give each factor exactly its slice count, and its axes if it names them.

    Those that keep the axes in order come first.
    """
    named: dict[int, int] = {}
    for index, factor in enumerate(factors):
        if (axes := resolve(factor.sub_axes, sizes)) is None or not named.keys().isdisjoint(axes):
            return iter(())
        named.update(dict.fromkeys(axes, index))

    def assignment(left: tuple[int, ...], axis: int) -> Iterator[AxisAssignment]:
        if math.prod(sizes[axis:]) % math.prod(left):
            return
        if axis == len(sizes):
            yield ()
            return
        for index, count in enumerate(left):
            is_free = axis not in named and not factors[index].sub_axes
            if count % sizes[axis] == 0 and (is_free or named.get(axis) == index):
                rest = (*left[:index], count // sizes[axis], *left[index + 1 :])
                yield from ((factors[index], *later) for later in assignment(rest, axis + 1))
        if axis not in named:
            yield from ((None, *later) for later in assignment(left, axis + 1))

    return assignment(tuple(factor.slices or 1 for factor in factors), 0)


@functools.lru_cache(maxsize=1 << 16)
def _sharding(
    mesh: Mesh,
    shape: Shape,
    dims: tuple[tuple[int, tuple[tuple[int, ...], int]], ...],
    partial: tuple[int, ...],
    combine: Combine,
) -> Sharding:
    sharding = Sharding.replicated(mesh, len(shape))
    for dimension, (axes, block_size) in dims:
        for axis in axes:
            sharding = sharding.split(shape, dimension, axis, block_size)
    for axis in partial:
        sharding = sharding.with_partial(combine, axis)
    return sharding


class StrategySpaces:
    """The strategy spaces of a graph's nodes and values, for any mesh of `devices`."""

    def __init__(
        self,
        graph: Graph,
        devices: int,
        given: Mapping[Value, Sharding],
        constrained: Iterable[tuple[Dimension, int]] = (),
        axis_orders: tuple[tuple[SubAxis, ...], ...] = (),
    ) -> None:
        """`constrained` and `axis_orders` are the block sizes and the orders that sharding constraints need."""
        self._axis_orders = axis_orders
        self._spaces: dict[Node, StrategySpace] = {}
        self._factors_along: dict[Dimension, list[tuple[Node, OpFactor]]] = defaultdict(list)
        self._constants: dict[Value, Node] = {}
        """The values that depend on no input or state, with their producers."""
        known: dict[object, StrategySpace] = {}
        coarse = [
            ((value, axis), dim.block_size) for value in given for axis, dim in enumerate(given[value].dims)
        ]
        coarse += constrained
        for node in graph.nodes:
            if not node.primitive.has_effects and all(value in self._constants for value in node.inputs):
                self._constants.update(dict.fromkeys(node.outputs, node))
            key = node.primitive, *(value.type for value in node.inputs)
            if key not in known:
                known[key] = _space(node)._replace(axis_orders=axis_orders)
            space = self._spaces[node] = known[key]
            for factor in space.factors:
                for dimension, stride in _strides(node, factor):
                    self._factors_along[dimension].append((node, factor))
                    if stride > 1:
                        coarse.append((dimension, stride))
        self._block_sizes = self._propagate_block_sizes(coarse, devices)

    def of_node(self, node: Node) -> StrategySpace:
        space = self._spaces[node]
        if self._block_sizes.keys().isdisjoint((*node.inputs, *node.outputs)):
            return space
        return space._replace(factors=tuple(self._with_block_sizes(node, factor) for factor in space.factors))

    def of_value(self, value: Value) -> StrategySpace:
        block_sizes = self._block_sizes.get(value, {})
        factors = [
            OpFactor(size, (axis,), (1, *block_sizes.get(axis, ()))) for axis, size in enumerate(value.shape)
        ]
        shardable = tuple(factor for factor in factors if factor.size > 1)
        return StrategySpace((value.shape,), 1, shardable, axis_orders=self._axis_orders)

    def tied_to(self, dimensions: Iterable[Dimension]) -> set[Dimension]:
        """The dimensions that share a factor with these, at any remove.

        No tie leads from a constant to its other consumers: one `arange` may serve two dimensions of equal size.
        """
        pending = list(dimensions)
        found = set(pending)
        for dimension in pending:
            for node, factor in self._factors_along.get(dimension, ()):
                if self._constants.get(dimension[0], node) is not node:
                    continue
                fresh = {other for other, _ in _strides(node, factor)} - found
                found |= fresh
                pending += fresh
        return found

    def _with_block_sizes(self, node: Node, factor: OpFactor) -> OpFactor:
        block_sizes = {
            block_size // stride
            for (value, axis), stride in _strides(node, factor)
            for block_size in self._block_sizes.get(value, {}).get(axis, ())
            if block_size % stride == 0
        }
        return factor._replace(block_sizes=tuple(sorted({1, *block_sizes})))

    def _propagate_block_sizes(
        self, pending: list[tuple[Dimension, int]], devices: int
    ) -> dict[Value, dict[int, list[int]]]:
        """The block sizes worth trying: those that an uneven reshape leaves, propagated along its dimension.

        512 x 49 over 3 ranks is sharded in blocks of 49, so the ops that follow, and the weight that they multiply
        it by, need the same option.
        """
        found: dict[Value, dict[int, list[int]]] = {}
        for (value, axis), block_size in pending:
            if block_size == 1 or (count := value.shape[axis] // block_size) == 1 or count % devices == 0:
                continue
            block_sizes = found.setdefault(value, {}).setdefault(axis, [])
            if block_size not in block_sizes and len(block_sizes) < _MOST_BLOCK_SIZES:
                block_sizes.append(block_size)
                for node, factor in self._factors_along.get((value, axis), ()):
                    steps, rest = divmod(block_size, value.shape[axis] // factor.size)
                    if not rest:
                        pending += [(other, steps * stride) for other, stride in _strides(node, factor)]
        return found


def _strides(node: Node, factor: OpFactor) -> list[tuple[Dimension, int]]:
    """The dimensions that carry the factor, each with its number of elements for one step of the factor."""
    return [
        ((value, axis), value.type.shape[axis] // factor.size)
        for value, axis in zip(node.inputs + node.outputs, factor.dimensions, strict=True)
        if axis is not None
    ]


def _space(node: Node) -> StrategySpace:
    rule = node.primitive.factors(*node.input_types)
    pairs = dict(rule.pairs)
    factors = [
        OpFactor(size, rule.dimensions(factor), paired=pairs.get(factor, ()))
        for factor, size in rule.sizes(node.input_types, [value.type for value in node.outputs]).items()
        if size
    ]
    shapes = tuple(value.shape for value in (*node.inputs, *node.outputs))
    linear = tuple(PassPartial(tuple(indices)) for indices in rule.linear)
    return StrategySpace(shapes, len(node.inputs), tuple(factors), linear, rule.combine)
