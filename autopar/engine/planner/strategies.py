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
from .layout import Layout, Mesh

Dimension = tuple[Value, int]

_MOST_GRANULES = 2
"""For one dimension, besides 1. Each multiplies the size of the search's tables."""


class Strategy(NamedTuple):
    """The layouts in which a node reads its operands and leaves its results."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]


def unsplit(node: Node, mesh: Mesh) -> Strategy:
    """Every rank computes all of the node."""
    inputs, outputs = (
        tuple(Layout.replicated(mesh, value.ndim) for value in values)
        for values in (node.inputs, node.outputs)
    )
    return Strategy(inputs, outputs)


class Loop(NamedTuple):
    """One factor of a node."""

    size: int
    dimensions: tuple[int | None, ...]
    """The one that carries it in each operand, and then in each result."""
    runs: tuple[int, ...] = (1,)
    """Its steps may be dealt out in runs of any of these lengths."""
    slices: int | None = None
    """Into how many parts a pin cuts it."""


class Linear(NamedTuple):
    """These operands arrive as partial sums, and the results are left so."""

    places: tuple[int, ...]


Task = Loop | Linear | None
Deal = tuple[Task, ...]
"""What each mesh axis does: it splits a loop, passes partial sums on, or nothing."""


class Menu(NamedTuple):
    """All that a node's strategies depend on. Holding a value counts as a node with one operand and no result."""

    shapes: tuple[Shape, ...]
    """Of the operands, and then the results."""
    operands: int
    loops: tuple[Loop, ...]
    linear: tuple[Linear, ...] = ()
    combine: Combine = "sum"

    @property
    def tasks(self) -> tuple[Task, ...]:
        """What an axis may do, if no pin needs it."""
        return (None, *(loop for loop in self.loops if loop.slices is None and loop.size > 1), *self.linear)

    @property
    def pinned(self) -> tuple[Loop, ...]:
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

    def deals(self, mesh: Mesh) -> Iterator[Deal]:
        for deal in pinned_deals(self.pinned, mesh.shape):
            yield from itertools.product(*([task] if task else self.tasks for task in deal))

    def strategies(self, deal: Deal, mesh: Mesh) -> Iterator[Strategy]:
        """One for each length of runs; none if the deal would mix two ways of combining."""
        split: dict[Loop, tuple[int, ...]] = {}
        passing = []
        for axis, task in enumerate(deal):
            if isinstance(task, Loop):
                split[task] = (*split.get(task, ()), axis)
            elif task:
                passing.append((axis, task.places))
        if passing and self.combine != "sum":
            return
        for runs in itertools.product(*(loop.runs for loop in split)):
            layouts = []
            for place, shape in enumerate(self.shapes):
                is_result = place >= self.operands
                partial = [axis for axis, places in passing if is_result or place in places]
                cuts = []
                for (loop, axes), run in zip(split.items(), runs, strict=True):
                    if (dimension := loop.dimensions[place]) is not None:
                        cuts.append((dimension, axes, run * shape[dimension] // loop.size))
                    elif is_result:
                        partial += axes
                layouts.append(_layout(mesh, shape, tuple(cuts), tuple(partial), self.combine))
            yield Strategy(tuple(layouts[: self.operands]), tuple(layouts[self.operands :]))


def pinned_deals(loops: tuple[Loop, ...], sizes: tuple[int, ...]) -> Iterator[Deal]:
    """The ways to give each loop axes that make just its slices. Axes in order to loops in order come first."""

    def deal(left: tuple[int, ...], axis: int) -> Iterator[Deal]:
        if math.prod(sizes[axis:]) % math.prod(left):
            return
        if axis == len(sizes):
            yield ()
            return
        for place, count in enumerate(left):
            if count % sizes[axis] == 0:
                rest = (*left[:place], count // sizes[axis], *left[place + 1 :])
                yield from ((loops[place], *later) for later in deal(rest, axis + 1))
        yield from ((None, *later) for later in deal(left, axis + 1))

    return deal(tuple(loop.slices or 1 for loop in loops), 0)


@functools.lru_cache(maxsize=1 << 16)
def _layout(
    mesh: Mesh,
    shape: Shape,
    cuts: tuple[tuple[int, tuple[int, ...], int], ...],
    partial: tuple[int, ...],
    combine: Combine,
) -> Layout:
    layout = Layout.replicated(mesh, len(shape))
    for dimension, axes, granule in cuts:
        for axis in axes:
            layout = layout.split(shape, dimension, axis, granule)
    for axis in partial:
        layout = layout.uncombined(combine, axis)
    return layout


class Menus:
    """Those of a graph's nodes and values, for any mesh of so many devices."""

    def __init__(
        self,
        graph: Graph,
        devices: int,
        given: Mapping[Value, Layout],
        pinned: Iterable[tuple[Dimension, int]] = (),
    ) -> None:
        """`pinned` are the granules of pins."""
        self._menus: dict[Node, Menu] = {}
        self._loops_along: dict[Dimension, list[tuple[Node, Loop]]] = defaultdict(list)
        known: dict[object, Menu] = {}
        coarse = [
            ((value, axis), cut.granule) for value in given for axis, cut in enumerate(given[value].cuts)
        ]
        coarse += pinned
        for node in graph.nodes:
            key = node.primitive, *(value.type for value in node.inputs)
            menu = self._menus[node] = known.get(key) or known.setdefault(key, _menu(node))
            for loop in menu.loops:
                for dimension, stride in _strides(node, loop):
                    self._loops_along[dimension].append((node, loop))
                    if stride > 1:
                        coarse.append((dimension, stride))
        self._granules = self._spread_granules(coarse, devices)

    def of_node(self, node: Node) -> Menu:
        menu = self._menus[node]
        if self._granules.keys().isdisjoint((*node.inputs, *node.outputs)):
            return menu
        return menu._replace(loops=tuple(self._with_runs(node, loop) for loop in menu.loops))

    def of_value(self, value: Value) -> Menu:
        granules = self._granules.get(value, {})
        loops = [Loop(size, (axis,), (1, *granules.get(axis, ()))) for axis, size in enumerate(value.shape)]
        return Menu((value.shape,), 1, tuple(loop for loop in loops if loop.size > 1))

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

    def _with_runs(self, node: Node, loop: Loop) -> Loop:
        runs = {
            granule // stride
            for (value, axis), stride in _strides(node, loop)
            for granule in self._granules.get(value, {}).get(axis, ())
            if granule % stride == 0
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
        for (value, axis), granule in pending:
            if granule == 1 or (count := value.shape[axis] // granule) == 1 or count % devices == 0:
                continue
            granules = found.setdefault(value, {}).setdefault(axis, [])
            if granule not in granules and len(granules) < _MOST_GRANULES:
                granules.append(granule)
                for node, loop in self._loops_along.get((value, axis), ()):
                    run, rest = divmod(granule, value.shape[axis] // loop.size)
                    if not rest:
                        pending += [(other, run * stride) for other, stride in _strides(node, loop)]
        return found


def _strides(node: Node, loop: Loop) -> list[tuple[Dimension, int]]:
    """The dimensions that carry the loop, each with the number of its elements in one step."""
    return [
        ((value, axis), value.type.shape[axis] // loop.size)
        for value, axis in zip(node.inputs + node.outputs, loop.dimensions, strict=True)
        if axis is not None
    ]


def _menu(node: Node) -> Menu:
    rule = node.primitive.factors(*node.input_types)
    sides = [list(factors) for factors in (*rule.inputs, *rule.outputs)]
    loops = [
        Loop(size, tuple(factors.index(factor) if factor in factors else None for factors in sides))
        for factor, size in rule.sizes(node.input_types, [value.type for value in node.outputs]).items()
        if size
    ]
    shapes = tuple(value.shape for value in (*node.inputs, *node.outputs))
    linear = tuple(Linear(tuple(places)) for places in rule.linear)
    return Menu(shapes, len(node.inputs), tuple(loops), linear, rule.combine)
