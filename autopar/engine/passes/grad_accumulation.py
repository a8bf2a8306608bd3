"""Gradient accumulation as a rewrite: a step on the whole batch becomes the same step, in micro-batches.

It is the split of the batch over ranks, but in time, and follows from the same factor rules: what carries the
batch's factor is cut, and a result that lacks it is partial, and added up. So the numbers stay those of the
whole batch. What comes of the data alone, such as the count of the labels that aren't masked, is made whole.
"""

from collections import defaultdict
from typing import NamedTuple

from ..ir.attribution import attributed_to
from ..ir.builder import Builder, bind
from ..ir.factors import Combine, Factor, LocalShard
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.creation import Constant, Iota
from ..ir.primitives.elementwise import cast
from ..ir.primitives.indexing import Gather, Scatter
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.pipeline import CannotLoop, MicroBatchIndex, accumulate, joined, micro_batch
from .simplify import canonicalize


class _BatchAxes(NamedTuple):
    """The dimension of each operand and result that carries one loop of a node."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    combine: Combine


def accumulating(graph: Graph, count: int) -> Graph:
    """The batch is the first dimension of the first input that has one. Raises CannotLoop."""
    rows = next((value.shape[0] for value in graph.inputs if value.ndim and value.shape[0] > 1), 1)
    if rows % count:
        raise CannotLoop(f"it doesn't divide the batch of {rows} row{'s' * (rows != 1)}")
    return canonicalize(_MicroBatching(graph, count, rows).rewritten())


class _MicroBatching:
    def __init__(self, graph: Graph, count: int, rows: int) -> None:
        self.graph, self.count = graph, count
        self.looped: dict[Node, _BatchAxes] = {}
        """The nodes that run on micro-batches alone."""
        self.passing: set[Node] = set()
        """Those that work on sums which aren't complete yet, so that one total serves all uses of a weight."""
        self.sliced: dict[Node, dict[_BatchAxes, None]] = defaultdict(dict)
        """Of the others, those of which the loop makes a part for itself."""
        self._follow_the_batch(rows)
        self._find_parts()

    def _cut(self, node: Node, place: int, axis: int) -> _BatchAxes | None:
        """By the loop that runs along an axis of an operand or, counting on, a result. None if it must be whole."""
        rule = node.primitive.factors(*node.input_types)
        factor: Factor | None = [*rule.inputs, *rule.outputs][place][axis]
        is_position = isinstance(node.primitive, Gather | Scatter) and factor == "rows"
        if (
            factor is None
            or is_position
            or node.primitive.has_effects
            or isinstance(node.primitive, Constant)
        ):
            return None
        if rule.sizes(node.input_types, [value.type for value in node.outputs])[factor] % self.count:
            return None
        inputs, outputs = (
            tuple(list(each).index(factor) if factor in each else None for each in side)
            for side in (rule.inputs, rule.outputs)
        )
        return _BatchAxes(inputs, outputs, rule.combine)

    def _follow_the_batch(self, rows: int) -> None:
        graph = self.graph
        axes = {value: 0 for value in graph.inputs if value.shape[:1] == (rows,)}
        data, learned = set(graph.inputs), {value for value in graph.state if value.type.size > 1}
        parts, sums = set[Value](), set[Value]()
        late: dict[Value, Node] = {}
        """What is known only after the loop, each with the node that needed the whole batch."""
        for node in graph.nodes:
            inputs = node.inputs
            cuts = {
                self._cut(node, place, axes[value]) for place, value in enumerate(inputs) if value in axes
            }
            cut = cuts.pop() if len(cuts) == 1 else None
            cause = next((late[value] for value in inputs if value in late), None)
            is_learned, reads_parts = not learned.isdisjoint(inputs), not parts.isdisjoint(inputs)
            if cause and node.tags.backward and (reads_parts or not cause.tags.backward):
                raise CannotLoop(f"the gradients depend on what {cause.attribution} makes of the whole batch")
            if cut and is_learned and not cause:
                self.looped[node] = cut
            elif self._passes_sums(node, sums):
                self.passing.add(node)
            for value, axis in zip(
                node.outputs, cut.outputs if cut else [None] * len(node.outputs), strict=True
            ):
                if node in self.looped and axis is not None:
                    parts.add(value)
                elif node in self.looped or cause or reads_parts:
                    late[value] = cause or node
                    if node in self.passing or (node in self.looped and self.looped[node].combine == "sum"):
                        sums.add(value)
                    continue
                if axis is not None:
                    axes[value] = axis
                elif not (is_learned or data.isdisjoint(inputs)) and value.shape[:1] == (rows,):
                    axes[value] = 0  # as after a shuffle of the rows
            learned.update(node.outputs if is_learned else ())
            data.update(() if data.isdisjoint(inputs) else node.outputs)
        if not any(node.tags.backward for node in self.looped):
            raise CannotLoop("no gradient is computed row by row of the batch")

    @staticmethod
    def _passes_sums(node: Node, sums: set[Value]) -> bool:
        if not node.inputs or not sums.issuperset(node.inputs):
            return False
        linear = node.primitive.factors(*node.input_types).linear
        is_linear = any(len(places) == len(node.inputs) for places in linear)
        return is_linear and node.outputs[0].type.size == node.inputs[0].type.size

    def _find_parts(self) -> None:
        """A dropout mask or a broadcast is made in the loop, and not cut out of a whole one."""
        wanted: dict[Value, dict[int, None]] = defaultdict(dict)
        for node in reversed(self.graph.nodes):
            for place, value in enumerate(() if node in self.looped else node.outputs, len(node.inputs)):
                for axis in wanted[value]:
                    if (cut := self._cut(node, place, axis)) and None not in cut.outputs:
                        self.sliced[node][cut] = None
            for cut in [self.looped[node]] if node in self.looped else self.sliced.get(node, ()):
                for value, dimension in zip(node.inputs, cut.inputs, strict=True):
                    wanted[value].update({} if dimension is None else {dimension: None})

    def rewritten(self) -> Graph:
        """With both forms of every value that might be needed. The simplifier drops the others."""
        graph, count = self.graph, self.count
        with Builder() as builder:
            whole = {value: builder.input(value.type, value.name) for value in (*graph.inputs, *graph.state)}
            index = MicroBatchIndex(count)()
            parts: dict[tuple[Value, int | None], Value] = {}
            """None stands for one micro-batch's term of a sum."""

            def part(value: Value, axis: int) -> Value:
                if (value, axis) not in parts:
                    parts[value, axis] = micro_batch(whole[value], index, count, axis)
                return parts[value, axis]

            def on_part(node: Node, cut: _BatchAxes) -> None:
                pairs = zip(node.inputs, cut.inputs, strict=True)
                operands = [whole[value] if axis is None else part(value, axis) for value, axis in pairs]
                results = self._on_part(node, cut, operands, index)
                parts.update(zip(zip(node.outputs, cut.outputs, strict=True), results, strict=True))

            for node in graph.nodes:
                with attributed_to(node.attribution):
                    if cut := self.looped.get(node):
                        on_part(node, cut)
                        for value, axis in zip(node.outputs, cut.outputs, strict=True):
                            own = parts[value, axis]
                            whole[value] = (
                                accumulate(own, cut.combine)
                                if axis is None
                                else joined(own, index, count, axis)
                            )
                    elif node in self.passing:
                        (result,) = node.outputs
                        parts[result, None] = node.primitive(*(parts[value, None] for value in node.inputs))
                        whole[result] = accumulate(parts[result, None])
                    else:
                        results = bind(node.primitive, [whole[value] for value in node.inputs])
                        whole.update(zip(node.outputs, results, strict=True))
                        for cut in self.sliced.get(node, ()):
                            on_part(node, cut)
            ends = graph.inputs, graph.outputs, graph.state, graph.updates
            return builder.finish(*([whole[value] for value in end] for end in ends))

    def _on_part(self, node: Node, cut: _BatchAxes, operands: list[Value], index: Value) -> list[Value]:
        inputs, outputs = (
            tuple(
                value.type.region
                if axis is None
                else value.type.resized(axis, value.shape[axis] // self.count).region
                for value, axis in zip(values, axes, strict=True)
            )
            for values, axes in ((node.inputs, cut.inputs), (node.outputs, cut.outputs))
        )
        if isinstance(node.primitive, ShardingConstraint):
            return [node.primitive(*operands)]
        results = list(node.primitive.partition_rule(LocalShard(inputs, outputs), *operands))
        if isinstance(node.primitive, Iota):
            return [results[0] + cast(index * results[0].type.size, node.primitive.dtype)]
        return results
