"""Row windows, which make a loop's trip cost as much as the rows that it uses, and not as the tensors that hold them.

A table is an operand that the body only indexes, as in `x[i]` and `y[i] = v`. The body is rewritten to take, in its
place, a window with one row for each index. The host cuts the window out before a trip, and puts it back in place
after. Cotangents pass through the same windows, so the gradient needs no rule of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..attribution import attributed_to
from ..builder import Builder, bind, replay
from ..graph import Graph, Node, Value, constant
from ..types import INT64, TensorType, is_float
from .creation import Constant, iota
from .elementwise import cast, equal, less_equal, maximum, minimum, select
from .indexing import Gather, Scatter
from .reduction import reduce
from .shape import Reshape, Transpose, concat, reshape, transpose

SMALLEST_TABLE = 1 << 15
"""In bytes. Copying a smaller tensor at each trip costs less than cutting its window."""

_LARGEST_WINDOW = 256
"""In rows. Finding the equal ones among a window's indices takes quadratic time."""


@dataclass(frozen=True)
class RowWindows:
    """One trip's windows. The tensors are a back end's arrays, or Values where the loop is traced again."""

    indices: dict[int, tuple[Any, Any]]
    """For each table's place among the operands: the window's rows, and for each the first that is equal to it."""

    @classmethod
    def of_trip(
        cls,
        rows: Graph | None,
        tables: Sequence[int],
        operands: Sequence[Any],
        run: Callable[..., Sequence[Any]],
    ) -> RowWindows:
        found = (
            run(rows, [item for place, item in enumerate(operands) if place not in tables]) if rows else []
        )
        return cls(dict(zip(tables, zip(found[::2], found[1::2], strict=True), strict=True)))

    @staticmethod
    def writable(tables: Sequence[int], places: Iterable[int], arrays: Sequence[Any]) -> list[Any]:
        """The arrays, with copies of those that `write` changes in place."""
        return [
            array if place not in tables else array.copy() if isinstance(array, np.ndarray) else array.clone()
            for place, array in zip(places, arrays, strict=True)
        ]

    def read(self, places: Iterable[int], tensors: Sequence[Any]) -> list[Any]:
        return [
            _take(tensor, self.indices[place][0]) if place in self.indices else tensor
            for place, tensor in zip(places, tensors, strict=True)
        ]

    def write(self, places: Iterable[int], tensors: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The results, with whole tables in place of their windows."""
        return [
            _put(tensor, *self.indices[place], result) if place in self.indices else result
            for place, tensor, result in zip(places, tensors, results, strict=True)
        ]


def _take(table: Any, rows: Any) -> Any:
    return Gather()(table, rows) if isinstance(table, Value) else table[rows]


def _put(table: Any, rows: Any, firsts: Any, window: Any) -> Any:
    if not isinstance(table, Value):
        table[rows] = window[firsts]
        return table
    sources = Scatter(table.shape[0], 0, "max")(firsts, rows)
    is_named = reshape(sources >= 0, sources.shape + (1,) * (table.ndim - 1))
    return select(is_named, Gather()(window, sources), table)


@dataclass(frozen=True)
class Layout:
    """The reshapes and transposes that bring the indexed axes of a tensor to the front."""

    steps: tuple[tuple[Reshape | Transpose, TensorType], ...] = ()
    """Each with its operand's type."""

    def then(self, step: Reshape | Transpose, operand: TensorType) -> Layout:
        steps = self.steps
        if steps and type(last := steps[-1][0]) is type(step):
            steps, operand = steps[:-1], steps[-1][1]
            if isinstance(last, Transpose) and isinstance(step, Transpose):
                step = Transpose(tuple(last.order[axis] for axis in step.order))
        is_identity = step in (Reshape(operand.shape), Transpose(tuple(range(operand.ndim))))
        return Layout(steps if is_identity else (*steps, (step, operand)))

    def applied(self, x: Value) -> Value:
        for step, _ in self.steps:
            x = step(x)
        return x

    def undone(self, x: Value) -> Value:
        for step, operand in reversed(self.steps):
            is_reshape = isinstance(step, Reshape)
            x = reshape(x, operand.shape) if is_reshape else transpose(x, np.argsort(step.order).tolist())  # type: ignore[union-attr]
        return x


@dataclass
class _Table:
    versions: dict[Value, Layout]
    """The operand, its rearrangements, and what it becomes by writes."""
    accesses: dict[Node, tuple[Node, Value]] = field(default_factory=dict)
    """For each read or write: the node that takes its indices, and the version that it indexes."""

    @property
    def indices(self) -> list[Value]:
        return [node.inputs[1] for node, _ in self.accesses.values()]

    @property
    def indexed(self) -> Value:
        return next(iter(self.accesses.values()))[1]

    @property
    def window(self) -> TensorType:
        return self.indexed.type.resized(0, sum(index.type.size for index in self.indices))


def with_row_windows(body: Graph) -> tuple[Graph, Graph | None, dict[int, Layout]]:
    """A loop's body on windows, the graph of their indices, and each table's layout by its place."""
    found = {place: table for place in range(len(body.inputs)) if (table := _as_table(body, place))}
    needed = {
        value for table in found.values() for node in _needed(body, table.indices) for value in node.inputs
    }
    needed.update(index for table in found.values() for index in table.indices)
    tables = {place: table for place, table in found.items() if body.inputs[place] not in needed}
    if not tables:
        return body, None, {}
    indices = [index for table in tables.values() for index in table.indices]
    others = tuple(value for place, value in enumerate(body.inputs) if place not in tables)
    rows = _rows_graph(Graph(others, _needed(body, indices), tuple(indices)), tables.values())
    layouts = {place: table.versions[table.indexed] for place, table in tables.items()}
    return _on_windows(body, rows, tables), rows, layouts


def _as_table(body: Graph, place: int) -> _Table | None:
    operand = body.inputs[place]
    if operand.type.nbytes < SMALLEST_TABLE or not (is_float(operand.dtype) or operand.dtype.kind == "i"):
        return None
    table = _Table({operand: Layout()})
    for node in body.nodes:
        if not (used := [value for value in node.inputs if value in table.versions]):
            continue
        version, layout = used[0], table.versions[used[0]]
        if isinstance(node.primitive, Reshape | Transpose):
            table.versions[node.outputs[0]] = layout.then(node.primitive, version.type)
        elif node.primitive == Gather() and version is not node.inputs[1] and len(used) == 1:
            table.accesses[node] = node, version
        elif (scatter := _row_write(body, node)) and used == [node.inputs[2]]:
            table.accesses[node], table.versions[node.outputs[0]] = (scatter, version), layout
        else:
            return None
    returned = {
        index: table.versions[value] for index, value in enumerate(body.outputs) if value in table.versions
    }
    is_table = (
        returned == ({place: Layout()} if place < len(body.outputs) else {})
        and len({table.versions[version] for _, version in table.accesses.values()}) == 1
        and 0 < table.window.shape[0] <= min(_LARGEST_WINDOW, table.indexed.shape[0] // 2)
        and not any(node.primitive.has_effects for node in _needed(body, table.indices))
    )
    return table if is_table else None


def _row_write(body: Graph, node: Node) -> Node | None:
    """The Scatter in `select(last >= 0, gather(updates, last), table)`, which is how rows are replaced."""
    if node.primitive != select or not node.outputs[0].type == node.inputs[1].type == node.inputs[2].type:
        return None
    test, gather = map(body.producers.get, node.inputs[:2])
    if test and isinstance(test.primitive, Reshape) and test.outputs[0].shape[0] == test.inputs[0].type.size:
        test = body.producers.get(test.inputs[0])
    if not (test and gather and test.primitive == less_equal and gather.primitive == Gather()):
        return None
    zero, scatter = map(body.producers.get, test.inputs)
    is_write = (
        zero is not None
        and isinstance(zero.primitive, Constant)
        and zero.primitive.attributes == {"value": 0}
        and scatter is not None
        and scatter.primitive == Scatter(node.outputs[0].shape[0], 0, "max")
        and scatter.outputs[0] is gather.inputs[1]
        and scatter.outputs[0].ndim == 1
        and scatter.outputs[0].dtype.kind == "i"
        and node.inputs[0].ndim == node.outputs[0].ndim
    )
    return scatter if is_write else None


def _needed(body: Graph, values: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes that compute the values."""
    needed, kept = set(values), []
    for node in reversed(body.nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return tuple(reversed(kept))


def _first_equal(rows: Value, indices: Value) -> Value:
    """Each index's first place among the rows. That of one out of bounds is out of the window's bounds."""
    count = rows.shape[0]
    matches = equal(reshape(cast(indices, INT64), (*indices.shape, 1)), rows)
    return reduce(
        "min", select(matches, iota(count), constant(count, INT64)), [indices.ndim], keep_dims=False
    )


def _rows_graph(indices: Graph, tables: Iterable[_Table]) -> Graph:
    with Builder() as builder:
        inputs = [builder.input(value.type) for value in indices.inputs]
        remaining, outputs = iter(replay(indices, inputs)), []
        for table in tables:
            parts = [reshape(cast(next(remaining), INT64), (index.type.size,)) for index in table.indices]
            rows = minimum(maximum(concat(parts, 0), 0), table.indexed.shape[0] - 1)
            outputs += [rows, _first_equal(rows, rows)]
        return builder.finish(inputs, outputs)


def _on_windows(body: Graph, rows: Graph, tables: dict[int, _Table]) -> Graph:
    with Builder() as builder:
        types = [tables[place].window if place in tables else x.type for place, x in enumerate(body.inputs)]
        inputs = list(map(builder.input, types))
        values = dict(zip(body.inputs, inputs, strict=True))
        windows = RowWindows.of_trip(rows, list(tables), inputs, replay)
        owners = {version: place for place, table in tables.items() for version in table.versions}
        for node in body.nodes:
            place = next((owners[value] for value in node.inputs if value in owners), None)
            with attributed_to(node.attribution):
                operands = [values[value] for value in node.inputs]
                if place is None:
                    results = bind(node.primitive, operands)
                elif node not in tables[place].accesses:  # a rearrangement, which is done outside the loop
                    results = (operands[0],)
                else:
                    taker, _ = tables[place].accesses[node]
                    slots = _first_equal(windows.indices[place][0], values[taker.inputs[1]])
                    if taker is node:
                        results = (Gather()(operands[0], slots),)
                    else:
                        window, updates = operands[2], values[body.producers[node.inputs[1]].inputs[0]]
                        last = Scatter(window.shape[0], 0, "max")(values[taker.inputs[0]], slots)
                        is_named = reshape(last >= 0, last.shape + (1,) * (window.ndim - 1))
                        results = (select(is_named, Gather()(updates, last), window),)
            values.update(zip(node.outputs, results, strict=True))
        graph = builder.finish(inputs, [values[value] for value in body.outputs])
    # What is left of the writes to whole tables is dead, and the reference interpreter would still run it.
    effects = [value for node in graph.nodes if node.primitive.has_effects for value in node.inputs]
    live = set(_needed(graph, [*graph.outputs, *effects]))
    return replace(
        graph, nodes=tuple(node for node in graph.nodes if node in live or node.primitive.has_effects)
    )
