"""A plan spelled out in order: the nodes, and the reshardings between them. It is the same on every rank."""

from typing import NamedTuple

from ..ir.graph import Node, Value
from ..ir.origin import Origin
from ..ir.primitives.creation import Constant
from .layout import Layout
from .plan import Plan
from .resharding import Step, route
from .strategies import Strategy
from .uses import Pass, passes, uses


class Copy(NamedTuple):
    """A value in one layout."""

    value: Value
    layout: Layout
    during: Pass | None = None
    """The one pass that reads it, if it isn't kept for all."""


class Compute(NamedTuple):
    node: Node
    operands: tuple[Copy, ...]
    results: tuple[Copy, ...]


class Move(NamedTuple):
    step: Step
    source: Copy
    target: Copy
    origin: Origin


class Itinerary:
    """A value is resharded when it is first needed, and only once for the readers that share a stop.

    But it goes at once to the layout in which it is held, a partial result is combined at once, and an update
    put in place, so that their first buffers die early.
    """

    def __init__(self, plan: Plan) -> None:
        graph = plan.graph
        self._plan = plan
        self.events: list[Compute | Move] = []
        self.inputs = tuple(map(Copy, graph.inputs, plan.input_layouts))
        self.state = tuple(map(Copy, graph.state, plan.state_layouts))
        self._first = {copy.value: copy for copy in (*self.inputs, *self.state)}
        self._made: set[Copy] = set()

        strategies = dict(zip(graph.nodes, plan.strategies, strict=True))
        reads: dict[Node | None, tuple[Layout, ...]] = {
            node: inputs for node, (inputs, _) in strategies.items()
        }
        reads[None] = plan.output_layouts + plan.state_layouts
        readers = uses(graph)
        for node, during in passes(graph).items():
            if isinstance(node.primitive, Constant):
                continue
            for copy in self._compute(node, strategies[node], during):
                value, layout, _ = copy
                if (held := plan.stops.get((value, None))) and held != layout:
                    self._move(copy, held, None, node.origin)
                for use in readers[value]:
                    if use.node is None or (layout.partial and not held):
                        self._fetch(value, reads[use.node][use.place], use.during, node.origin)
        results = [
            self._fetch(value, layout, Pass.UPDATE, Origin())
            for value, layout in zip((*graph.outputs, *graph.updates), reads[None], strict=True)
        ]
        self.outputs, self.updates = results[: len(graph.outputs)], results[len(graph.outputs) :]

    def _compute(self, node: Node, strategy: Strategy, during: Pass) -> tuple[Copy, ...]:
        origin, fetch = node.origin, self._fetch
        operands = tuple(
            [fetch(*read, during, origin) for read in zip(node.inputs, strategy.inputs, strict=True)]
        )
        results = tuple(map(Copy, node.outputs, strategy.outputs))
        self.events.append(Compute(node, operands, results))
        for copy in results:
            self._first[copy.value] = copy
        return results

    def _fetch(self, value: Value, layout: Layout, during: Pass, origin: Origin) -> Copy:
        copy, stops = self._first.get(value) or self._constant(value, layout), self._plan.stops
        if (held := stops.get((value, None))) and held != copy.layout:
            copy = self._move(copy, held, None, origin)
        if (shared := stops.get((value, during))) and shared != copy.layout:
            copy = self._move(copy, shared, during, origin)
        return copy if layout == copy.layout else self._move(copy, layout, during, origin)

    def _move(self, copy: Copy, layout: Layout, scope: Pass | None, origin: Origin) -> Copy:
        for step in route(copy.layout, layout):
            source, copy = copy, Copy(copy.value, step.target, scope)
            if copy not in self._made:
                self._made.add(copy)
                self.events.append(Move(step, source, copy, origin))
        return copy

    def _constant(self, value: Value, layout: Layout) -> Copy:
        copy = Copy(value, Layout.replicated(layout.mesh, value.ndim) if layout.partial else layout)
        if copy not in self._made:
            self._made.add(copy)
            self.events.append(Compute(self._plan.graph.producers[value], (), (copy,)))
        return copy
