"""Pattern matching for flash attention (Dao et al., "FlashAttention", 2022), however the user spelled it.

From a softmax, the match grows over everything with the shape of the scores: the matmuls that produce such tensors
(QK^T), elementwise ops on them, and row sums. That covers scaling, masks, dropout and all their gradients. If the
scores leave only through further matmuls (PV) and sums (a bias's gradient), they need never be stored: each group
of those sinks becomes a FusedScores node, which recomputes the scores that it needs.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ..ir.attribution import Attribution
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.composite import Softmax
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.fused_scores import (
    FEWEST_KEYS,
    FEWEST_QUERIES,
    WIDTH,
    Axes,
    FusedScores,
    Line,
    broadcast_axes,
)
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.reduction import Reduce

Rows = tuple[Value, Axes]
"""A tensor with a row for each query, or for each key."""

_POINTWISE = (Elementwise, Cast, ShardingConstraint)

_MOST_TENSORS = 160
"""The largest match. It ends the search where a softmax merely closes a long chain of elementwise ops."""


class NoMatch(Exception):
    """The ops around this softmax aren't attention, or another node needs the scores. It may say which."""


def _note(found: dict[Any, bool], key: Hashable, answer: bool) -> None:
    found[key] = answer
    if len(found) > _MOST_TENSORS:
        raise NoMatch


class GraphIndex:
    def __init__(self, graph: Graph) -> None:
        self.producers = graph.producers
        self.returned = {*graph.outputs, *graph.updates}
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value].append(node)


class Scores:
    """The tensors around one softmax that have an element for each query and key."""

    def __init__(self, index: GraphIndex, softmax: Node) -> None:
        assert isinstance(softmax.primitive, Softmax)
        self.index, self.softmax, self.shape = index, softmax, softmax.outputs[0].shape
        if len(axes := softmax.primitive.axes) != 1 or self.shape[axes[0]] < FEWEST_KEYS:
            raise NoMatch
        (self.keys,) = axes
        self.masks: dict[Node, bool] = {}
        self.made_of_scores: dict[Value, bool] = {}
        self.sources: list[Node] = []
        """The matmuls that produce scores."""
        self.sinks: list[Node] = []
        """The matmuls and sums that consume them."""
        if not self._is_score(softmax.inputs[0]):
            raise NoMatch
        self.queries = self._query_axis(self.sources[0])
        self.inside = self._gather()
        self.sinks.sort(key=index.order.__getitem__)
        matmuls = [sink for sink in self.sinks if isinstance(sink.primitive, Contract)]
        if all(sink.tags.backward and not softmax.tags.backward for sink in matmuls):
            raise NoMatch
        if self.shape[self.queries] < FEWEST_QUERIES:
            raise NoMatch(f"it has under {FEWEST_QUERIES} queries")

    def _is_score(self, value: Value) -> bool:
        """Whether the value derives from a matmul with the shape of the scores, by elementwise ops alone."""
        if value not in self.made_of_scores:
            node, found = self.index.producers.get(value), False
            _note(self.made_of_scores, value, False)
            if node and value.shape == self.shape:
                if isinstance(node.primitive, Contract):
                    self.sources.append(node)
                    found = True
                elif isinstance(node.primitive, _POINTWISE):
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
            raise NoMatch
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
            if self._is_sink(node):
                self.sinks.append(node)
                continue
            if not self._works_on_rows(node) or node.outputs[0] in index.returned:
                raise NoMatch("its scores or weights are reshaped, returned or used elsewhere")
            inside.add(node)
            _note(self.made_of_scores, node.outputs[0], True)
            pending += index.users[node.outputs[0]]
            if node not in self.sources:
                pending += [index.producers[value] for value in node.inputs if self._is_score(value)]
        made = {node.outputs[0] for node in inside}
        if not inside.isdisjoint(self.sinks) or any(made & {*node.inputs} for node in self.sources):
            raise NoMatch
        return inside

    def _is_sink(self, node: Node) -> bool:
        match node.primitive:
            case Reduce("sum", axes):
                return axes != (self.keys,) and node.inputs[0].shape == self.shape
        return isinstance(node.primitive, Contract) and node not in self.sources

    def _works_on_rows(self, node: Node) -> bool:
        match node.primitive:
            case Elementwise() | Cast() | ShardingConstraint():
                shape = node.outputs[0].shape
                return shape in (self.shape, (*self.shape[: self.keys], 1, *self.shape[self.keys + 1 :]))
            case Reduce("sum", axes):
                return axes == (self.keys,) and node.inputs[0].shape == self.shape
        return node is self.softmax or node in self.sources

    def replacements(self) -> dict[Node, Sequence[Node]]:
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
        return dict.fromkeys(self.sinks, ()) | {group[0]: [self._node(group)] for group in groups}

    def _can_join(self, sink: Node, group: Sequence[Node]) -> bool:
        producers = [self.index.producers.get(value) for value, _ in _Body(self, [sink]).operands]
        return all(
            self.index.order[producer] < self.index.order[group[0]] for producer in producers if producer
        )

    def _node(self, sinks: Sequence[Node]) -> Node:
        body = _Body(self, sinks)
        if self.softmax not in body.reads:
            raise NoMatch("the scores are used elsewhere")
        operands, results = tuple(value for value, _ in body.operands), tuple(x.outputs[0] for x in sinks)
        return Node(body.primitive(), operands, results, *self.attribution(sinks[0]))

    def attribution(self, sink: Node) -> Attribution:
        """The attribution of the nodes that take a sink's place."""
        origin, tags = self.softmax.attribution
        if self.sources[0].tags.call != tags.call:
            origin = replace(origin, op="attention")
        return Attribution(origin, replace(tags, backward=sink.tags.backward))

    def is_computed_inside(self, node: Node) -> bool:
        """Whether the kernel computes the node: scores, scalars, and masks or random bits made of small tensors."""
        if node in self.inside or (isinstance(node.primitive, Constant) and not node.outputs[0].ndim):
            return True
        if not isinstance(node.primitive, _POINTWISE) or not self._is_square(node.outputs[0]):
            return False
        if node not in self.masks:
            _note(self.masks, node, False)
            producers = [self.index.producers.get(value) for value in node.inputs if self._is_square(value)]
            self.masks[node] = not producers or any(x and self.is_computed_inside(x) for x in producers)
        return self.masks[node]

    def _is_square(self, value: Value) -> bool:
        return {self.queries, self.keys} <= {*broadcast_axes(value.shape, self.shape)}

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
            raise NoMatch
        values = (*node.inputs, *node.outputs)
        width = next(
            x.shape[each.index(WIDTH)] for x, each in zip(values, axes, strict=True) if WIDTH in each
        )
        if values[position].shape != self.shape or not 0 < width <= self.shape[self.keys]:
            raise NoMatch("its heads are wider than the keys are many")
        return axes

    def rows(self, matmul: Node) -> tuple[Rows, Rows]:
        """A matmul's tensors besides the scores: that of the queries, and that of the keys."""
        tensors = zip((*matmul.inputs, *matmul.outputs), self.matmul_axes(matmul), strict=True)
        first, second = sorted((x for x in tensors if WIDTH in x[1]), key=lambda x: self.keys in x[1])
        return first, second

    def result_axes(self, sink: Node) -> Axes:
        if isinstance(sink.primitive, Reduce):
            return tuple(None if axis in sink.primitive.axes else axis for axis in range(len(self.shape)))
        return self.matmul_axes(sink)[-1]


class _Body:
    """The body of one FusedScores node: all that its sinks need of the scores."""

    def __init__(self, scores: Scores, sinks: Sequence[Node]) -> None:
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
            if producer := self._producer(value, is_matmul):
                if producer not in self.reads:
                    self._add(producer)
                reads.append(producer)
            else:
                axes = (
                    scores.matmul_axes(node)[position]
                    if is_matmul
                    else broadcast_axes(value.shape, scores.shape)
                )
                reads.append(self.operands.setdefault((value, axes), len(self.operands)))
        self.reads[node] = reads

    def _producer(self, value: Value, of_matmul: bool) -> Node | None:
        """The node that makes an operand, past any constraints, if the kernel computes it."""
        scores, node = self.scores, self.scores.index.producers.get(value)
        if not node or not (node in scores.inside if of_matmul else scores.is_computed_inside(node)):
            return None
        return (
            self._producer(node.inputs[0], of_matmul)
            if isinstance(node.primitive, ShardingConstraint)
            else node
        )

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
            tuple(map(self.scores.result_axes, self.sinks)),
            self.scores.queries,
            self.scores.keys,
        )
