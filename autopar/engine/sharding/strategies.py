"""Every way to run a node and to hold a value, derived from the primitives' factor rules."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..ir.factors import Combine
from ..ir.graph import Graph, Node, Value
from ..ir.types import Shape
from .sharding import Mesh, Sharding

Dimension = tuple[Value, int]

_MOST_GRANULES = 2
"""For one dimension, besides 1. Each multiplies the size of the search's tables."""


class Strategy(NamedTuple):
    """The shardings in which a node reads its operands and leaves its results."""

    inputs: tuple[Sharding, ...]
    outputs: tuple[Sharding, ...]


def replicated_strategy(node: Node, mesh: Mesh) -> Strategy:
    """Every rank computes all of the node."""
    inputs, outputs = (
        tuple(Sharding.replicated(mesh, value.ndim) for value in values)
        for values in (node.inputs, node.outputs)
    )
    return Strategy(inputs, outputs)


class OpFactor(NamedTuple):
    """One factor of a node."""

    size: int
    dimensions: tuple[int | None, ...]
    """The one that carries it in each operand, and then in each result."""
    runs: tuple[int, ...] = (1,)
    """Its steps may be dealt out in runs of any of these lengths."""
    slices: int | None = None
    """Into how many parts a pin cuts it."""


class PassPartial(NamedTuple):
    """These operands arrive as partial sums, and the results are left so."""

    places: tuple[int, ...]


AxisUse = OpFactor | PassPartial | None
AxisAssignment = tuple[AxisUse, ...]
"""What each mesh axis does: it splits a loop, passes partial sums on, or nothing."""


class StrategySpace(NamedTuple):
    """All that a node's strategies depend on. Holding a value counts as a node with one operand and no result."""

    shapes: tuple[Shape, ...]
    """Of the operands, and then the results."""
    operands: int
    loops: tuple[OpFactor, ...]
    linear: tuple[PassPartial, ...] = ()
    combine: Combine = "sum"

    @property
    def tasks(self) -> tuple[AxisUse, ...]:
        """What an axis may do, if no pin needs it."""
        return (None, *(loop for loop in self.loops if loop.slices is None and loop.size > 1), *self.linear)

    @property
    def pinned(self) -> tuple[OpFactor, ...]:
        return tuple(loop for loop in self.loops if (loop.slices or 1) > 1)

    @property
    def pattern(self) -> Hashable:
        """Equal for menus whose deals, in turn, give the same strategies. Sizes matter only to runs of elements."""
        if any(
            loop.runs != (1,) or shape[axis] != loop.size
            for loop in self.loops
            for shape, axis in zip(self.shapes, loop.dimensions, strict=True)
            if axis is not None
        ):
            return self
        loops = tuple((loop.size > 1, loop.dimensions, loop.slices) for loop in self.loops)
        return tuple(map(len, self.shapes)), self.operands, loops, self.linear, self.combine

    def assignments(self, mesh: Mesh) -> Iterator[AxisAssignment]:
        for assignment in pinned_assignments(self.pinned, mesh.shape):
            yield from itertools.product(*([task] if task else self.tasks for task in assignment))

    def strategies(self, assignment: AxisAssignment, mesh: Mesh) -> Iterator[Strategy]:
        """One for each length of runs; none if the deal would mix two ways of combining."""
        split: dict[OpFactor, tuple[int, ...]] = {}
        passing = []
        for axis, task in enumerate(assignment):
            if isinstance(task, OpFactor):
                split[task] = (*split.get(task, ()), axis)
            elif task:
                passing.append((axis, task.places))
        if passing and self.combine != "sum":
            return
        for runs in itertools.product(*(loop.runs for loop in split)):
            shardings = []
            for place, shape in enumerate(self.shapes):
                is_result = place >= self.operands
                partial = [axis for axis, places in passing if is_result or place in places]
                dims = []
                for (loop, axes), run in zip(split.items(), runs, strict=True):
                    if (dimension := loop.dimensions[place]) is not None:
                        dims.append((dimension, axes, run * shape[dimension] // loop.size))
                    elif is_result:
                        partial += axes
                shardings.append(_sharding(mesh, shape, tuple(dims), tuple(partial), self.combine))
            yield Strategy(tuple(shardings[: self.operands]), tuple(shardings[self.operands :]))


def pinned_assignments(loops: tuple[OpFactor, ...], sizes: tuple[int, ...]) -> Iterator[AxisAssignment]:
    """The ways to give each loop axes that make just its slices. Axes in order to loops in order come first."""

    def assignment(left: tuple[int, ...], axis: int) -> Iterator[AxisAssignment]:
        if math.prod(sizes[axis:]) % math.prod(left):
            return
        if axis == len(sizes):
            yield ()
            return
        for place, count in enumerate(left):
            if count % sizes[axis] == 0:
                rest = (*left[:place], count // sizes[axis], *left[place + 1 :])
                yield from ((loops[place], *later) for later in assignment(rest, axis + 1))
        yield from ((None, *later) for later in assignment(left, axis + 1))

    return assignment(tuple(loop.slices or 1 for loop in loops), 0)


@functools.lru_cache(maxsize=1 << 16)
def _sharding(
    mesh: Mesh,
    shape: Shape,
    dims: tuple[tuple[int, tuple[int, ...], int], ...],
    partial: tuple[int, ...],
    combine: Combine,
) -> Sharding:
    sharding = Sharding.replicated(mesh, len(shape))
    for dimension, axes, block_size in dims:
        for axis in axes:
            sharding = sharding.split(shape, dimension, axis, block_size)
    for axis in partial:
        sharding = sharding.with_partial(combine, axis)
    return sharding


class StrategySpaces:
    """Those of a graph's nodes and values, for any mesh of so many devices."""

    def __init__(
        self,
        graph: Graph,
        devices: int,
        given: Mapping[Value, Sharding],
        pinned: Iterable[tuple[Dimension, int]] = (),
    ) -> None:
        """`pinned` are the granules of pins."""
        self._spaces: dict[Node, StrategySpace] = {}
        self._loops_along: dict[Dimension, list[tuple[Node, OpFactor]]] = defaultdict(list)
        known: dict[object, StrategySpace] = {}
        coarse = [
            ((value, axis), cut.block_size) for value in given for axis, cut in enumerate(given[value].dims)
        ]
        coarse += pinned
        for node in graph.nodes:
            key = node.primitive, *(value.type for value in node.inputs)
            space = self._spaces[node] = known.get(key) or known.setdefault(key, _space(node))
            for loop in space.loops:
                for dimension, stride in _strides(node, loop):
                    self._loops_along[dimension].append((node, loop))
                    if stride > 1:
                        coarse.append((dimension, stride))
        self._block_sizes = self._spread_granules(coarse, devices)

    def of_node(self, node: Node) -> StrategySpace:
        space = self._spaces[node]
        if self._block_sizes.keys().isdisjoint((*node.inputs, *node.outputs)):
            return space
        return space._replace(loops=tuple(self._with_runs(node, loop) for loop in space.loops))

    def of_value(self, value: Value) -> StrategySpace:
        block_sizes = self._block_sizes.get(value, {})
        loops = [
            OpFactor(size, (axis,), (1, *block_sizes.get(axis, ()))) for axis, size in enumerate(value.shape)
        ]
        return StrategySpace((value.shape,), 1, tuple(loop for loop in loops if loop.size > 1))

    def tied_to(self, dimensions: Iterable[Dimension]) -> set[Dimension]:
        """The dimensions that share a factor with these, at any remove."""
        pending = list(dimensions)
        found = set(pending)
        for dimension in pending:
            for node, loop in self._loops_along.get(dimension, ()):
                fresh = {other for other, _ in _strides(node, loop)} - found
                found |= fresh
                pending += fresh
        return found

    def _with_runs(self, node: Node, loop: OpFactor) -> OpFactor:
        runs = {
            block_size // stride
            for (value, axis), stride in _strides(node, loop)
            for block_size in self._block_sizes.get(value, {}).get(axis, ())
            if block_size % stride == 0
        }
        return loop._replace(runs=tuple(sorted({1, *runs})))

    def _spread_granules(
        self, pending: list[tuple[Dimension, int]], devices: int
    ) -> dict[Value, dict[int, list[int]]]:
        """The granules worth trying: those that an uneven reshape leaves, wherever its dimension goes.

        512 x 49 over 3 ranks is cut in runs of 49, so the ops that follow, and the weight that they multiply
        it by, need the same choice.
        """
        found: dict[Value, dict[int, list[int]]] = {}
        for (value, axis), block_size in pending:
            if block_size == 1 or (count := value.shape[axis] // block_size) == 1 or count % devices == 0:
                continue
            block_sizes = found.setdefault(value, {}).setdefault(axis, [])
            if block_size not in block_sizes and len(block_sizes) < _MOST_GRANULES:
                block_sizes.append(block_size)
                for node, loop in self._loops_along.get((value, axis), ()):
                    run, rest = divmod(block_size, value.shape[axis] // loop.size)
                    if not rest:
                        pending += [(other, run * stride) for other, stride in _strides(node, loop)]
        return found


def _strides(node: Node, loop: OpFactor) -> list[tuple[Dimension, int]]:
    """The dimensions that carry the loop, each with the number of its elements in one step."""
    return [
        ((value, axis), value.type.shape[axis] // loop.size)
        for value, axis in zip(node.inputs + node.outputs, loop.dimensions, strict=True)
        if axis is not None
    ]


def _space(node: Node) -> StrategySpace:
    rule = node.primitive.factors(*node.input_types)
    sides = [list(factors) for factors in (*rule.inputs, *rule.outputs)]
    loops = [
        OpFactor(size, tuple(factors.index(factor) if factor in factors else None for factors in sides))
        for factor, size in rule.sizes(node.input_types, [value.type for value in node.outputs]).items()
        if size
    ]
    shapes = tuple(value.shape for value in (*node.inputs, *node.outputs))
    linear = tuple(PassPartial(tuple(places)) for places in rule.linear)
    return StrategySpace(shapes, len(node.inputs), tuple(loops), linear, rule.combine)
