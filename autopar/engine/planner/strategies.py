"""Every way to run a node and to hold a value, derived from the primitives' factor rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..ir.factors import Factor, FactorRule
from ..ir.graph import Graph, Node, Value
from .layout import Layout, Mesh

Dimension = tuple[Value, int]

_MOST_GRANULES = 2
"""For one dimension, besides 1. Each multiplies the size of the search's tables."""


class Strategy(NamedTuple):
    """The layouts in which a node reads its operands and leaves its results."""

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]


class _Loop(NamedTuple):
    """One factor of one node."""

    factor: Factor
    size: int
    strides: list[tuple[Dimension, int]]
    """The dimensions that carry it, each with the number of its elements in one step."""


def unsplit(node: Node, mesh: Mesh) -> Strategy:
    """Every rank computes all of the node."""
    inputs, outputs = (
        tuple(Layout.replicated(mesh, value.ndim) for value in values)
        for values in (node.inputs, node.outputs)
    )
    return Strategy(inputs, outputs)


class Options:
    """The strategies of a graph's nodes and the layouts of its values, on a mesh of one axis."""

    def __init__(self, graph: Graph, mesh: Mesh, given: Mapping[Value, Layout]) -> None:
        self.mesh = mesh
        self._rules = {node: node.primitive.factors(*node.input_types) for node in graph.nodes}
        self._loops = {node: _loops(node, rule) for node, rule in self._rules.items()}
        self._loops_along: dict[Dimension, list[tuple[_Loop, int]]] = defaultdict(list)
        for loops in self._loops.values():
            for loop in loops:
                for dimension, stride in loop.strides:
                    self._loops_along[dimension].append((loop, stride))
        self._granules = self._spread_granules(given)

    def layouts(self, value: Value) -> list[Layout]:
        """The ways to hold `value` that are not partial."""
        whole = Layout.replicated(self.mesh, value.ndim)
        return [whole] + [
            whole.split(value.shape, axis, granule=granule)
            for axis, size in enumerate(value.shape)
            if size > 1
            for granule in (1, *self._granules.get((value, axis), ()))
        ]

    def strategies(self, node: Node, least_steps: int = 2) -> list[Strategy]:
        """`unsplit`, and each split of a factor that has at least `least_steps` steps."""
        found = [unsplit(node, self.mesh)]
        for loop in self._loops[node]:
            if loop.size >= least_steps:
                runs = {
                    granule // stride
                    for dimension, stride in loop.strides
                    for granule in self._granules.get(dimension, ())
                    if granule % stride == 0
                }
                found += [self._split(node, loop, run) for run in sorted({1, *runs})]
        return found

    def linear_strategies(self, node: Node) -> list[Strategy]:
        """Those that take partial sums and leave partial sums."""
        inputs, outputs = unsplit(node, self.mesh)
        return [
            Strategy(
                tuple(
                    layout.uncombined() if place in places else layout for place, layout in enumerate(inputs)
                ),
                tuple(layout.uncombined() for layout in outputs),
            )
            for places in self._rules[node].linear
        ]

    def tied_to(self, dimensions: Iterable[Dimension]) -> set[Dimension]:
        """The dimensions that share a factor with these, at any remove."""
        pending = list(dimensions)
        found = set(pending)
        for dimension in pending:
            for loop, _ in self._loops_along.get(dimension, ()):
                fresh = {other for other, _ in loop.strides} - found
                found |= fresh
                pending += fresh
        return found

    def _split(self, node: Node, loop: _Loop, run: int) -> Strategy:
        """The loop's steps are dealt out in runs of `run`."""
        rule = self._rules[node]

        def layout(value: Value, factors: Iterable[Factor | None], is_result: bool) -> Layout:
            whole = Layout.replicated(self.mesh, value.ndim)
            for axis, factor in enumerate(factors):
                if factor == loop.factor:
                    return whole.split(value.shape, axis, granule=run * value.shape[axis] // loop.size)
            return whole.uncombined(rule.combine) if is_result else whole

        return Strategy(
            tuple(layout(*pair, False) for pair in zip(node.inputs, rule.inputs, strict=True)),
            tuple(layout(*pair, True) for pair in zip(node.outputs, rule.outputs, strict=True)),
        )

    def _spread_granules(self, given: Mapping[Value, Layout]) -> dict[Dimension, list[int]]:
        """The granules worth trying: those that an uneven reshape leaves, wherever its dimension goes.

        512 x 49 over 3 ranks is cut in runs of 49, so the ops that follow, and the weight that they multiply
        it by, need the same choice.
        """
        pending = [
            ((value, axis), cut.granule)
            for value, layout in given.items()
            for axis, cut in enumerate(layout.cuts)
        ]
        pending += [pair for loops in self._loops.values() for loop in loops for pair in loop.strides]
        found: dict[Dimension, list[int]] = defaultdict(list)
        for dimension, granule in pending:
            value, axis = dimension
            if granule == 1 or (count := value.shape[axis] // granule) == 1 or count % self.mesh.size == 0:
                continue
            if granule not in found[dimension] and len(found[dimension]) < _MOST_GRANULES:
                found[dimension].append(granule)
                for loop, stride in self._loops_along.get(dimension, ()):
                    if granule % stride == 0:
                        pending += [(other, granule // stride * step) for other, step in loop.strides]
        return found


def _loops(node: Node, rule: FactorRule) -> list[_Loop]:
    sizes = rule.sizes(node.input_types, [value.type for value in node.outputs])
    loops = {factor: _Loop(factor, size, []) for factor, size in sizes.items() if size}
    for value, factors in zip((*node.inputs, *node.outputs), (*rule.inputs, *rule.outputs), strict=True):
        for axis, factor in enumerate(factors):
            if factor in loops:
                loops[factor].strides.append(((value, axis), value.shape[axis] // sizes[factor]))
    return list(loops.values())
