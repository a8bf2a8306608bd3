"""Pattern matching for flash attention (Dao et al., "FlashAttention", 2022), however the user spelled it.

From a softmax, the match grows over everything with the shape of the scores: the matmuls that produce such tensors
(QK^T), elementwise ops on them, and row sums. That covers scaling, masks, dropout and all their gradients. If the
scores leave only through further matmuls (PV), they need never be stored: each group of those matmuls becomes an
FusedScores node, which recomputes the scores that it needs.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..ir.factors import broadcast_factors
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.composite import Softmax
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.fused_scores import WIDTH, Axes, FusedScores, Line
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.reduction import Reduce

_FEWEST_QUERIES, _FEWEST_KEYS = 16, 64
"""Smaller scores take little more memory than their operands, and aren't worth computing twice."""

_MOST_TENSORS = 160
"""The largest match. It ends the search where a softmax merely closes a long chain of elementwise ops."""


class _NoMatch(Exception):
    """The ops around this softmax aren't attention, or another node needs the scores."""


def _note(found: dict[Any, bool], key: Hashable, answer: bool) -> None:
    found[key] = answer
    if len(found) > _MOST_TENSORS:
        raise _NoMatch


def with_attention(graph: Graph) -> Graph:
    """An equal graph with FusedScores nodes. The nodes that they replace are left for `prune`."""
    softmaxes = [node for node in graph.nodes if isinstance(node.primitive, Softmax)]
    if not softmaxes:
        return graph
    index = _GraphIndex(graph)
    replaced: dict[Node, Node | None] = {}
    for softmax in softmaxes:
        try:
            found = dict(_Scores(index, softmax).replacements())
        except _NoMatch:
            continue
        if replaced.keys().isdisjoint(found):
            replaced.update(found)
    return replace(graph, nodes=tuple(filter(None, (replaced.get(node, node) for node in graph.nodes))))


class _GraphIndex:
    def __init__(self, graph: Graph) -> None:
        self.producers = graph.producers
        self.returned = {*graph.outputs, *graph.updates}
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self.constrained = {
            node.primitive.call for node in graph.nodes if isinstance(node.primitive, ShardingConstraint)
        }
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value].append(node)


class _Scores:
    """The tensors around one softmax that have an element for each query and key."""

    def __init__(self, index: _GraphIndex, softmax: Node) -> None:
        assert isinstance(softmax.primitive, Softmax)
        self.index, self.softmax, self.shape = index, softmax, softmax.outputs[0].shape
        if len(axes := softmax.primitive.axes) != 1 or self.shape[axes[0]] < _FEWEST_KEYS:
            raise _NoMatch
        (self.keys,) = axes
        self.masks: dict[Node, bool] = {}
        self.made_of_scores: dict[Value, bool] = {}
        self.sources: list[Node] = []
        """The matmuls that produce scores."""
        self.sinks: list[Node] = []
        """The matmuls that consume them."""
        if not self._is_score(softmax.inputs[0]):
            raise _NoMatch
        self.queries = self._query_axis(self.sources[0])
        self.inside = self._gather()
        self.sinks.sort(key=index.order.__getitem__)
        if (
            self.shape[self.queries] < _FEWEST_QUERIES
            or all(sink.tags.backward and not softmax.tags.backward for sink in self.sinks)
            or any(node.tags.call in index.constrained for node in (*self.inside, *self.sinks))
        ):
            raise _NoMatch

    def _is_score(self, value: Value) -> bool:
        """Whether the value derives from a matmul with the shape of the scores, by elementwise ops alone."""
        if value not in self.made_of_scores:
            node, found = self.index.producers.get(value), False
            _note(self.made_of_scores, value, False)
            if node and value.shape == self.shape:
                if isinstance(node.primitive, Contract):
                    self.sources.append(node)
                    found = True
                elif isinstance(node.primitive, Elementwise | Cast):
                    found = any(list(map(self._is_score, node.inputs)))
            self.made_of_scores[value] = found
        return self.made_of_scores[value]

    def _query_axis(self, source: Node) -> int:
        """The queries' axis: the longest axis of the scores that the operand with the keys lacks."""
        matmul = source.primitive
        assert isinstance(matmul, Contract)
        with_keys = matmul.left if matmul.result[self.keys] in matmul.left else matmul.right
        own = [axis for axis, letter in enumerate(matmul.result) if letter not in with_keys]
        if not own:
            raise _NoMatch
        return max(reversed(own), key=self.shape.__getitem__)

    def _gather(self) -> set[Node]:
        """The nodes of the match: forward from the softmax in graph order, and back to the source matmuls."""
        index, inside = self.index, set[Node]()
        pending = [self.softmax]
        while pending:
            node = min(pending, key=index.order.__getitem__)
            pending.remove(node)
            if node in inside or node in self.sinks:
                continue
            if isinstance(node.primitive, Contract) and node not in self.sources:
                self.sinks.append(node)
                continue
            if not self._works_on_rows(node) or node.outputs[0] in index.returned:
                raise _NoMatch
            inside.add(node)
            _note(self.made_of_scores, node.outputs[0], True)
            pending += index.users[node.outputs[0]]
            if node not in self.sources:
                pending += [index.producers[value] for value in node.inputs if self._is_score(value)]
        made = {node.outputs[0] for node in inside}
        if not inside.isdisjoint(self.sinks) or any(made & {*node.inputs} for node in self.sources):
            raise _NoMatch
        return inside

    def _works_on_rows(self, node: Node) -> bool:
        match node.primitive:
            case Elementwise() | Cast():
                shape = node.outputs[0].shape
                return shape in (self.shape, (*self.shape[: self.keys], 1, *self.shape[self.keys + 1 :]))
            case Reduce("sum", axes):
                return axes == (self.keys,) and node.inputs[0].shape == self.shape
        return node is self.softmax or node in self.sources

    def replacements(self) -> Iterator[tuple[Node, Node | None]]:
        """Each sink's replacement. A group of sinks runs where its first did, so all their operands must be ready."""
        groups: list[list[Node]] = []
        for sink in self.sinks:
            if (
                groups
                and groups[-1][0].tags.backward == sink.tags.backward
                and self._can_join(sink, groups[-1])
            ):
                groups[-1].append(sink)
            else:
                groups.append([sink])
        for first, *others in groups:
            yield first, self._node([first, *others])
            yield from ((other, None) for other in others)

    def _can_join(self, sink: Node, group: Sequence[Node]) -> bool:
        producers = [self.index.producers.get(value) for value, _ in _Body(self, [sink]).operands]
        return all(
            self.index.order[producer] < self.index.order[group[0]] for producer in producers if producer
        )

    def _node(self, sinks: Sequence[Node]) -> Node:
        body, origin = _Body(self, sinks), self.softmax.origin
        if self.softmax not in body.reads:  # The raw scores feed a matmul of their own.
            raise _NoMatch
        if self.sources[0].tags.call != self.softmax.tags.call:
            origin = replace(origin, op="attention")
        return Node(
            body.primitive(),
            tuple(value for value, _ in body.operands),
            tuple(sink.outputs[0] for sink in sinks),
            origin,
            replace(self.softmax.tags, backward=sinks[0].tags.backward),
        )

    def is_computed_inside(self, node: Node) -> bool:
        """Whether the kernel computes the node: scores, scalars, and masks or random bits made of small tensors."""
        if node in self.inside or (isinstance(node.primitive, Constant) and not node.outputs[0].ndim):
            return True
        if not isinstance(node.primitive, Elementwise | Cast) or not self._is_square(node.outputs[0]):
            return False
        if node not in self.masks:
            _note(self.masks, node, False)
            producers = [self.index.producers.get(value) for value in node.inputs if self._is_square(value)]
            self.masks[node] = not producers or any(x and self.is_computed_inside(x) for x in producers)
        return self.masks[node]

    def _is_square(self, value: Value) -> bool:
        return {self.queries, self.keys} <= {*broadcast_factors(value.shape, self.shape)}

    def matmul_axes(self, node: Node) -> list[Axes]:
        """The axes of a matmul's operands and result. One is the scores, and the others are rows of one width."""
        matmul = node.primitive
        assert isinstance(matmul, Contract)
        tensors = [matmul.left, matmul.right, matmul.result]
        is_inside = [
            self.index.producers.get(value) in self.inside for value in (*node.inputs, *node.outputs)
        ]
        position = is_inside.index(True)
        axes: list[Axes] = [tuple(map(tensors[position].find, letters)) for letters in tensors]
        others = [*axes[:position], *axes[position + 1 :]]
        kinds = sorted((each.count(WIDTH), self.queries in each, self.keys in each) for each in others)
        if sum(is_inside) > 1 or kinds != [(1, False, True), (1, True, False)]:
            raise _NoMatch
        values = (*node.inputs, *node.outputs)
        width = next(
            x.shape[each.index(WIDTH)] for x, each in zip(values, axes, strict=True) if WIDTH in each
        )
        if values[position].shape != self.shape or not 0 < width <= self.shape[self.keys]:
            raise _NoMatch
        return axes


class _Body:
    """The body of one FusedScores node: all that its sinks need of the scores."""

    def __init__(self, scores: _Scores, sinks: Sequence[Node]) -> None:
        self.scores, self.sinks = scores, sinks
        self.operands: dict[tuple[Value, Axes], int] = {}
        self.reads: dict[Node, list[Node | int]] = {}
        """For each node in topological order, the nodes that it reads and the numbers of its outside operands."""
        for sink in sinks:
            self._add(sink)

    def _add(self, node: Node) -> None:
        scores, is_matmul = self.scores, isinstance(node.primitive, Contract)
        reads: list[Node | int] = []
        for position, value in enumerate(node.inputs):
            producer = scores.index.producers.get(value)
            if producer and (producer in scores.inside if is_matmul else scores.is_computed_inside(producer)):
                if producer not in self.reads:
                    self._add(producer)
                reads.append(producer)
            else:
                axes = scores.matmul_axes(node)[position] if is_matmul else self._broadcast_axes(value)
                reads.append(self.operands.setdefault((value, axes), len(self.operands)))
        self.reads[node] = reads

    def _broadcast_axes(self, value: Value) -> Axes:
        factors = broadcast_factors(value.shape, self.scores.shape)
        return tuple(None if factor is None else int(factor) for factor in factors)

    def primitive(self) -> FusedScores:
        numbers = {node: number for number, node in enumerate(self.reads, len(self.operands))}
        lines = tuple(
            Line(node.primitive, tuple(read if isinstance(read, int) else numbers[read] for read in reads))
            for node, reads in self.reads.items()
        )
        return FusedScores(
            lines,
            tuple(numbers[sink] for sink in self.sinks),
            tuple(axes for _, axes in self.operands),
            tuple(self.scores.matmul_axes(sink)[-1] for sink in self.sinks),
            self.scores.queries,
            self.scores.keys,
        )
