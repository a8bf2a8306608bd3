"""Gradient accumulation as a graph rewrite: a step on the whole batch becomes a loop over micro-batches.

The rewrite is data parallelism in time, and follows the same factor rules: a value that carries the batch's factor
is sliced, and a result that lacks it is partial, and accumulated. So the numbers stay those of the whole batch. What
depends on the data alone, such as the count of unmasked labels, is computed for the whole batch.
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
    """The dimension of each operand and result that carries one factor of a node."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    combine: Combine


def accumulating(graph: Graph, count: int) -> Graph:
    """The graph in `count` micro-batches. Raises CannotLoop.

    The batch is the first dimension of the first input that has one.
    """
    rows = next((value.shape[0] for value in graph.inputs if value.ndim and value.shape[0] > 1), 1)
    if rows % count:
        raise CannotLoop(f"it doesn't divide the batch of {rows} row{'s' * (rows != 1)}")
    return _MicroBatching(graph, count, rows).rewritten()


class _MicroBatching:
    def __init__(self, graph: Graph, count: int, rows: int) -> None:
        self.graph, self.count = graph, count
        self.looped: dict[Node, _BatchAxes] = {}
        """The nodes that run only on micro-batches."""
        self.passing: set[Node] = set()
        """Linear nodes that run on partial sums, so that one accumulator serves all uses of a weight."""
        self.sliced: dict[Node, dict[_BatchAxes, None]] = defaultdict(dict)
        """Nodes outside the loop that the loop recomputes for its own micro-batch."""
        self._follow_the_batch(rows)
        self._find_parts()

    def _batch_axes(self, node: Node, index: int, axis: int) -> _BatchAxes | None:
        """The axes of the factor along `axis` of an operand or, counting on, a result. None if it can't be split."""
        rule = node.primitive.factors(*node.input_types)
        factor: Factor | None = [*rule.inputs, *rule.outputs][index][axis]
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
        """The values that are known only after the loop, each with the node that needed the whole batch."""
        for node in graph.nodes:
            inputs = node.inputs
            splits = {
                self._batch_axes(node, index, axes[value])
                for index, value in enumerate(inputs)
                if value in axes
            }
            split = splits.pop() if len(splits) == 1 else None
            cause = next((late[value] for value in inputs if value in late), None)
            is_learned, reads_parts = not learned.isdisjoint(inputs), not parts.isdisjoint(inputs)
            if cause and node.tags.backward and (reads_parts or not cause.tags.backward):
                raise CannotLoop(f"the gradients depend on what {cause.attribution} makes of the whole batch")
            if split and is_learned and not cause:
                self.looped[node] = split
            elif self._passes_sums(node, sums):
                self.passing.add(node)
            for value, axis in zip(
                node.outputs, split.outputs if split else [None] * len(node.outputs), strict=True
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
        is_linear = any(len(indices) == len(node.inputs) for indices in linear)
        return is_linear and node.outputs[0].type.size == node.inputs[0].type.size

    def _find_parts(self) -> None:
        """Fill `sliced`, so that a dropout mask or a broadcast is computed for each micro-batch, never whole."""
        wanted: dict[Value, dict[int, None]] = defaultdict(dict)
        for node in reversed(self.graph.nodes):
            for index, value in enumerate(() if node in self.looped else node.outputs, len(node.inputs)):
                for axis in wanted[value]:
                    if (split := self._batch_axes(node, index, axis)) and None not in split.outputs:
                        self.sliced[node][split] = None
            for split in [self.looped[node]] if node in self.looped else self.sliced.get(node, ()):
                for value, dimension in zip(node.inputs, split.inputs, strict=True):
                    wanted[value].update({} if dimension is None else {dimension: None})

    def rewritten(self) -> Graph:
        """The graph with the loop. What follows that, which is most of a step's nodes, only gets other operands."""
        graph = self.graph
        end = 1 + max(position for position, node in enumerate(graph.nodes) if node in self.looped)
        head = (*graph.nodes[:end], *(node for node in graph.nodes[end:] if node in self.passing))
        tail = [node for node in graph.nodes[end:] if node not in self.passing]
        read = {*(value for node in tail for value in node.inputs), *graph.outputs, *graph.updates}
        crossing = tuple(value for node in head for value in node.outputs if value in read)
        first = canonicalize(self._with_loop(Graph(graph.inputs, head, crossing, graph.state, graph.state)))
        old, new = (*graph.inputs, *graph.state, *crossing), (*first.inputs, *first.state, *first.outputs)
        values = dict(zip(old, new, strict=True))

        def renamed(group: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(map(values.get, group, group))

        rest = (
            Node(each.primitive, renamed(each.inputs), each.outputs, each.origin, each.tags) for each in tail
        )
        return Graph(
            first.inputs, (*first.nodes, *rest), renamed(graph.outputs), first.state, renamed(graph.updates)
        )

    def _with_loop(self, graph: Graph) -> Graph:
        """The graph with the whole and the micro-batch form of each value. Dead-code elimination drops the unused."""
        count = self.count
        with Builder() as builder:
            whole = {value: builder.input(value.type, value.name) for value in (*graph.inputs, *graph.state)}
            index = MicroBatchIndex(count)()
            parts: dict[tuple[Value, int | None], Value] = {}
            """Each value's micro-batch along an axis. None stands for one micro-batch's term of a sum."""

            def part(value: Value, axis: int) -> Value:
                if (value, axis) not in parts:
                    parts[value, axis] = micro_batch(whole[value], index, count, axis)
                return parts[value, axis]

            def on_part(node: Node, split: _BatchAxes) -> None:
                pairs = zip(node.inputs, split.inputs, strict=True)
                operands = [whole[value] if axis is None else part(value, axis) for value, axis in pairs]
                results = self._on_part(node, split, operands, index)
                parts.update(zip(zip(node.outputs, split.outputs, strict=True), results, strict=True))

            for node in graph.nodes:
                with attributed_to(node.attribution):
                    if split := self.looped.get(node):
                        on_part(node, split)
                        for value, axis in zip(node.outputs, split.outputs, strict=True):
                            own = parts[value, axis]
                            whole[value] = (
                                accumulate(own, split.combine)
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
                        for split in self.sliced.get(node, ()):
                            on_part(node, split)
            ends = graph.inputs, graph.outputs, graph.state, graph.updates
            return builder.finish(*([whole[value] for value in end] for end in ends))

    def _on_part(self, node: Node, split: _BatchAxes, operands: list[Value], index: Value) -> list[Value]:
        inputs, outputs = (
            tuple(
                value.type.region
                if axis is None
                else value.type.resized(axis, value.shape[axis] // self.count).region
                for value, axis in zip(values, axes, strict=True)
            )
            for values, axes in ((node.inputs, split.inputs), (node.outputs, split.outputs))
        )
        if isinstance(node.primitive, ShardingConstraint):
            return [node.primitive(*operands)]
        results = list(node.primitive.partition_rule(LocalShard(inputs, outputs), *operands))
        if isinstance(node.primitive, Iota):
            return [results[0] + cast(index * results[0].type.size, node.primitive.dtype)]
        return results
