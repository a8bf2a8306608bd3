"""What crosses a cut: a value is passed on, unless the segment that reads it can recompute it from no more bytes."""

import functools
from collections.abc import Collection, Sequence

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.elementwise import Cast
from ...ir.primitives.fused_scores import FusedAttention
from ...ir.primitives.shape import Broadcast, Reshape
from ...ir.types import is_float
from ...ir.views import VIEWS, bases
from ...planner.cost.fusion_model import FUSIBLE
from .cuts import FREE, POINTWISE
from .host_calls import runs_on_host

_DEPTH = 8
"""The longest chain of pointwise nodes that is recomputed."""
_SLACK = 1.08
"""So that a norm keeps its operand and its few statistics, rather than one of its intermediates."""
_EXTRA_STORE = 1.15
"""The weight of the bytes of a value that would not reach memory but for the cut."""


class Boundaries:
    """Closes the groups of one graph, in order."""

    def __init__(self, graph: Graph, groups: Sequence[Sequence[Node]]) -> None:
        self._producers, self._base = graph.producers, bases(graph)
        self._stored = {self._base.get(x, x) for x in (*graph.outputs, *graph.updates)}
        """The values that are in memory in any case, or are too costly to compute for each reader."""
        self._copies: set[Value] = set()
        """The reshapes that may have needed a copy, and so cross in place of their bases."""
        self._previous: set[Value] = set()
        for group in groups:
            self._note_stored(group)

    def _note_stored(self, group: Sequence[Node]) -> None:
        own = {value for node in group for value in node.outputs}
        for node in group:
            if not isinstance(node.primitive, POINTWISE) or node.outputs[0].type.size == 1:
                self._stored.update(node.outputs)
            for value in node.inputs:
                base = self._base.get(value, value)
                if not isinstance(node.primitive, FUSIBLE) or isinstance(node.primitive, FusedAttention):
                    self._stored.add(base)
                    if base in own and self._may_be_copy(value):
                        self._copies.add(value)
                elif self._is_costly_broadcast(base, node):
                    self._stored.add(base)

    def _is_costly_broadcast(self, value: Value, reader: Node) -> bool:
        """Whether the reader would recompute it for each of its own elements. A mask or a cast is cheap enough."""
        is_broadcast = value.type.size < reader.outputs[0].type.size
        return is_broadcast and is_float(value.dtype) and not self._is_made_by(value, Cast)

    def _may_be_copy(self, value: Value) -> bool:
        if not self._is_made_by(value, Reshape):
            return False
        (operand,) = self._producers[value].inputs
        return self._is_made_by(operand, VIEWS) and not self._is_made_by(operand, (Reshape, Broadcast))

    def _is_made_by(self, value: Value, kinds: type | tuple[type, ...]) -> bool:
        return value in self._producers and isinstance(self._producers[value].primitive, kinds)

    def closed(
        self, group: Sequence[Node], ends: Sequence[Value], overwritten: Collection[Value]
    ) -> list[Node]:
        """The group with the views, constants and recomputed values that it and its `ends` read.

        It reads none of the `overwritten` state.
        """
        own = {value for node in group for value in node.outputs}

        def crosses(value: Value) -> bool:
            if value in self._copies:
                return self._base[value] not in own and not any(map(runs_on_host, group))
            return not self._is_made_by(value, FREE) and (
                value in self._stored or value not in self._producers
            )

        def source(value: Value) -> Value:
            is_view = self._is_made_by(value, VIEWS) and not crosses(value)
            return source(self._producers[value].inputs[0]) if is_view else value

        reads = [*(value for node in group for value in node.inputs), *ends]
        # Within a pass, the cut between neighbours was put where values are stored anyway.
        self._stored.update(
            x
            for node in group
            for x in map(source, node.inputs)
            if x in self._previous and self._producers[x].tags.backward == node.tags.backward
        )
        self._previous = own
        held = own | set(filter(crosses, map(source, reads)))

        def cost(values: Collection[Value]) -> float:
            if any(value in overwritten for value in values):
                return float("inf")
            return sum(x.type.nbytes * (1 if crosses(x) else _EXTRA_STORE) for x in values if x not in held)

        @functools.cache
        def cheapest(value: Value, depth: int) -> frozenset[Value]:
            """The values to be given, in order to have this one."""
            itself, is_free = frozenset([value]), self._is_made_by(value, FREE)
            if value in held or crosses(value) or not (depth or is_free):
                return itself
            operands = self._producers[value].inputs
            sources = frozenset[Value]().union(*(cheapest(x, depth - (not is_free)) for x in operands))
            return sources if is_free or cost(sources) <= _SLACK * cost(itself) else itself

        known = {each for value in reads for each in cheapest(value, _DEPTH)} - own
        self._stored |= known
        nodes: list[Node] = []

        def add(node: Node) -> None:
            require(node.inputs)
            nodes.append(node)
            known.update(node.outputs)

        def require(values: Sequence[Value]) -> None:
            for value in values:
                if value not in known:
                    add(self._producers[value])

        for node in group:
            add(node)
        require(ends)
        return nodes
