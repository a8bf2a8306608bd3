"""Unrolled writes to rows, as one concatenation.

`y[i] = v` selects between all of `y` and a padded `v`, so a loop that fills `y` is quadratic, and so is its gradient.
Here each version of `y` is only a list of where its rows come from, and is assembled when it is needed whole.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..ir.attribution import attributed_to
from ..ir.builder import Builder, bind
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.creation import Constant
from ..ir.primitives.elementwise import add, select
from ..ir.primitives.shape import Broadcast, Pad, Slice, broadcast, concat, slice_axis, zeros_like

_FEW_WRITES = 16
_SOURCE = 1 << 32
"""A row's code is its source's number times this, plus its index there."""


def with_rows_concatenated(graph: Graph) -> Graph:
    """The graph, in which tensors that have many of their rows written one by one are assembled from those."""
    found = {node: write for node in graph.nodes if (write := _as_write(graph, node))}
    # By different rows, since one mask that every layer applies is no loop.
    places = {(node.outputs[0].type, axis, span.start) for node, (axis, span) in found.items()}
    counts = Counter(place[:2] for place in places)
    writes = {
        node: write for node, write in found.items() if counts[node.outputs[0].type, write[0]] > _FEW_WRITES
    }
    return _Assembler(graph, writes).run() if writes else graph


def _as_write(graph: Graph, node: Node) -> tuple[int, slice] | None:
    """The axis and the rows at which a select takes its first choice, if they are a constant span."""
    if node.primitive != select:
        return None
    mask, result = node.inputs[0], node.outputs[0]
    if mask.ndim == 0 or not 1 < mask.shape[0] == mask.type.size or (known := _known(graph, mask)) is None:
        return None
    rows = np.flatnonzero(known)
    is_span = rows.size and rows[-1] - rows[0] + 1 == rows.size
    return (result.ndim - mask.ndim, slice(rows[0], rows[-1] + 1)) if is_span else None


def _known(graph: Graph, value: Value) -> np.ndarray | None:
    node = graph.producers.get(value)
    if node is None or not isinstance(node.primitive, Constant | Broadcast | Pad):
        return None
    if isinstance(node.primitive, Constant):
        return data if isinstance(data := node.primitive.value.data, np.ndarray) else None
    operand = _known(graph, node.inputs[0])
    return None if operand is None else node.primitive.evaluate(operand)


class _Assembler:
    def __init__(self, graph: Graph, writes: dict[Node, tuple[int, slice]]) -> None:
        self.graph, self.writes = graph, writes
        self.values: dict[Value, Value] = {}
        self.listed: dict[Value, tuple[int, np.ndarray]] = {}
        """For the values that aren't assembled: the axis, and the code of each row."""
        self.sources: list[Value] = []

    def run(self) -> Graph:
        graph = self.graph
        uses = Counter(
            [*(value for node in graph.nodes for value in node.inputs), *graph.outputs, *graph.updates]
        )
        with Builder() as builder:
            self.values |= {
                value: builder.input(value.type, value.name) for value in (*graph.inputs, *graph.state)
            }
            for node in graph.nodes:
                with attributed_to(node.attribution):
                    self._apply(node)
                for value in node.inputs:
                    uses[value] -= 1
                    if not uses[value]:
                        self.listed.pop(value, None)
            ends = graph.inputs, graph.outputs, graph.state, graph.updates
            return builder.finish(*(list(map(self._whole, values)) for values in ends))

    def _apply(self, node: Node) -> None:
        primitive = node.primitive
        if node in self.writes:
            (axis, span), (result,) = self.writes[node], node.outputs
            codes = self._codes(node.inputs[2], result, axis).copy()
            codes[span] = self._codes(node.inputs[1], result, axis)[span]
            self.listed[result] = axis, codes
        elif (
            isinstance(primitive, Slice)
            and self._axis(node.inputs[0]) == primitive.axis
            and primitive.indices
        ):
            axis, codes = self.listed[node.inputs[0]]
            self.values[node.outputs[0]] = self._assembled(axis, codes[primitive.indices])
        elif not (
            primitive == add
            and any(self._adds_rows(node, *pair) for pair in (node.inputs, node.inputs[::-1]))
        ):
            results = bind(primitive, list(map(self._whole, node.inputs)))
            self.values.update(zip(node.outputs, results, strict=True))

    def _adds_rows(self, node: Node, listed: Value, other: Value) -> bool:
        """Apply `listed + other` if `other` is padded rows, as the cotangent of a read is."""
        axis = self._axis(listed)
        if axis is None or listed.type != other.type or not (padded := self._padded(other, axis)):
            return False
        (span, rows), codes = padded, self.listed[listed][1].copy()
        codes[span] = self._rows_of(self._assembled(axis, codes[span]) + rows, axis)
        self.listed[node.outputs[0]] = axis, codes
        return True

    def _axis(self, value: Value) -> int | None:
        return self.listed[value][0] if value in self.listed else None

    def _padded(self, value: Value, axis: int) -> tuple[range, Value] | None:
        node = self.graph.producers.get(value)
        if node and isinstance(pad := node.primitive, Pad) and pad.axis == axis and pad.indices:
            return (pad.indices, self.values[node.inputs[0]]) if node.inputs[0] in self.values else None
        return None

    def _codes(self, value: Value, like: Value, axis: int) -> np.ndarray:
        if value.type == like.type and self._axis(value) == axis:
            return self.listed[value][1]
        if value.type == like.type and (padded := self._padded(value, axis)):
            codes = self._rows_of(zeros_like(value), axis)
            codes[padded[0]] = self._rows_of(padded[1], axis)
            return codes
        return self._rows_of(broadcast(self._whole(value), like.shape), axis)

    def _rows_of(self, source: Value, axis: int) -> np.ndarray:
        self.sources.append(source)
        return (len(self.sources) - 1) * _SOURCE + np.arange(source.shape[axis], dtype=np.int64)

    def _whole(self, value: Value) -> Value:
        if value in self.listed:
            self.values[value] = self._assembled(*self.listed.pop(value))
        return self.values[value]

    def _assembled(self, axis: int, codes: np.ndarray) -> Value:
        edges: Sequence[int] = [0, *np.flatnonzero(np.diff(codes) != 1) + 1, len(codes)]
        parts = []
        for start, stop in itertools.pairwise(edges):
            source, first = divmod(int(codes[start]), _SOURCE)
            parts.append(slice_axis(self.sources[source], axis, range(first, first + int(stop - start))))
        return concat(parts, axis)
