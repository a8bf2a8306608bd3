"""A plan spelled out in order: the nodes, and the reshardings between them. It is the same on every rank."""

import functools
import itertools
import operator
from collections import defaultdict
from typing import NamedTuple

from ..ir.graph import Node, Value
from ..ir.origin import Origin
from ..ir.primitives.creation import Constant
from .layout import Layout
from .plan import Plan
from .repetition import resharding_origin
from .resharding import Step, route
from .uses import Pass, uses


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
    put in place, so that their first buffers die early. Most values stay as they are made, and take no work here.
    """

    def __init__(self, plan: Plan) -> None:
        graph, chain = plan.graph, itertools.chain.from_iterable
        self._plan = plan
        self.inputs = tuple(map(Copy, graph.inputs, plan.input_layouts))
        self.state = tuple(map(Copy, graph.state, plan.state_layouts))
        self.before: dict[Node | None, list[Move]] = defaultdict(list)
        """The moves just ahead of each node. None stands for the end of the step."""
        self.after: dict[Node, list[Move]] = defaultdict(list)
        self.rerouted: dict[Node | None, dict[int, Copy]] = defaultdict(dict)
        """What each node reads in place of the values as they are made, by the operand's place."""
        self.moves: list[Move] = []
        self._copies: set[Copy] = set()

        self.made = {value: layout for value, layout, _ in (*self.inputs, *self.state)}
        """The layout in which each value first is."""
        self.made.update(zip(graph.producers, chain([each.outputs for each in plan.strategies]), strict=True))
        ends = plan.output_layouts + plan.state_layouts
        self._reads: dict[Node | None, tuple[Layout, ...]] = {None: ends}
        self._reads.update(zip(graph.nodes, [each.inputs for each in plan.strategies], strict=True))
        wanted = [*graph.outputs, *graph.updates, *chain([node.inputs for node in graph.nodes])]
        wanted += [value for value, _ in plan.stops]
        layouts = [*chain(self._reads.values()), *plan.stops.values()]
        moved = set(itertools.compress(wanted, map(operator.ne, map(self.made.get, wanted), layouts)))
        for value in filter(moved.__contains__, self.made):
            self._deliver(value)
        results = self._operands(None, (*graph.outputs, *graph.updates))
        self.outputs, self.updates = results[: len(graph.outputs)], results[len(graph.outputs) :]

    @functools.cached_property
    def events(self) -> list[Compute | Move]:
        graph = self._plan.graph
        events: list[Compute | Move] = []
        known: set[Copy] = set()

        def begin(node: Node | None, operands: tuple[Copy, ...]) -> None:
            """A constant is made when it is first read, in each layout in which it is."""
            moves = self.before.get(node, [])
            known.update(move.target for move in moves)
            for copy in (*(move.source for move in moves), *operands):
                if self._is_constant(copy.value) and copy not in known:
                    known.add(copy)
                    events.append(Compute(graph.producers[copy.value], (), (copy,)))
            events.extend(moves)

        for node, strategy in zip(graph.nodes, self._plan.strategies, strict=True):
            if not isinstance(node.primitive, Constant):
                begin(node, operands := self._operands(node, node.inputs))
                events.append(Compute(node, operands, tuple(map(Copy, node.outputs, strategy.outputs))))
                events += self.after.get(node, ())
        begin(None, self.outputs + self.updates)
        return events

    def _operands(self, node: Node | None, values: tuple[Value, ...]) -> tuple[Copy, ...]:
        copies = list(map(Copy, values, self._reads[node]))
        for place, copy in self.rerouted.get(node, {}).items():
            copies[place] = copy
        return tuple(copies)

    def _is_constant(self, value: Value) -> bool:
        maker = self._plan.graph.producers.get(value)
        return maker is not None and isinstance(maker.primitive, Constant)

    def _deliver(self, value: Value) -> None:
        graph, stops, is_constant = self._plan.graph, self._plan.stops, self._is_constant(value)
        first, held = Copy(value, self.made[value]), stops.get((value, None))
        maker = None if is_constant else graph.producers.get(value)
        if maker and held:
            self._move(first, held, None, self.after[maker], maker.origin)
        readers = uses(graph)[value]
        if (
            maker
        ):  # A result is put in place at once, so it comes first, and later readers may share its moves.
            readers = sorted(readers, key=lambda use: use.node is not None)
        for reader, place, during in readers:
            layout = self._reads[reader][place]
            if is_constant and not layout.partial:
                continue
            if maker and (reader is None or (first.layout.partial and not held)):
                when = self.after[maker], maker.origin
            else:
                when = self.before[reader], reader.origin if reader else Origin()
            copy = self._move(first, held, None, *when)
            copy = self._move(copy, stops.get((value, during)), during, *when)
            if (copy := self._move(copy, layout, during, *when)) is not first:
                self.rerouted[reader][place] = copy

    def _move(
        self, copy: Copy, layout: Layout | None, scope: Pass | None, moves: list[Move], origin: Origin
    ) -> Copy:
        for step in route(copy.layout, layout) if layout and layout != copy.layout else ():
            source, copy = copy, Copy(copy.value, step.target, scope)
            if copy not in self._copies:
                self._copies.add(copy)
                cause = resharding_origin(
                    self._plan.graph, copy.value, None if scope is None else origin, origin
                )
                moves.append(Move(step, source, copy, cause))
                self.moves.append(moves[-1])
        return copy
