"""Row windows, which make a loop's trip cost as much as the rows that it uses, and not as the tensors that hold them.

The body is rewritten to take, in place of a table, a window with one row for each index. The host cuts the window out
before a trip, and puts it back in place after.
Cotangents pass through the same windows, so the gradient needs no rule of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..attribution import attributed_to
from ..builder import Builder, bind, replay
from ..graph import Graph, Value, constant
from ..types import INT64
from .creation import iota
from .elementwise import cast, equal, maximum, minimum, select
from .indexing import CheckIndices, Gather, Scatter
from .reduction import reduce
from .shape import concat, reshape
from .tables import Layout, Table, as_table, needed_for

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


def with_row_windows(body: Graph) -> tuple[Graph, Graph, dict[int, Layout]] | None:
    """A loop's body on windows, the graph of their indices, and each table's layout by its place."""
    found = {
        place: table
        for place in range(len(body.inputs))
        if (table := as_table(body, place)) and table.returned == (place,) * (place < len(body.outputs))
        if table.accesses and 0 < table.window.shape[0] <= min(_LARGEST_WINDOW, table.indexed.shape[0] // 2)
    }
    if not (tables := _not_indexing(body, found)):
        return None
    with Builder() as builder:
        others = {x: builder.input(x.type) for place, x in enumerate(body.inputs) if place not in tables}
        outputs = []
        for table in tables.values():
            window = _clamped(_indices(body, table, others, checks=True), table)
            outputs += [window, _first_equal(window, window)]
        rows = builder.finish(list(others.values()), outputs)
    with Builder() as builder:
        types = [tables[place].window if place in tables else x.type for place, x in enumerate(body.inputs)]
        inputs = list(map(builder.input, types))
        windows = RowWindows.of_trip(rows, list(tables), inputs, replay).indices
        results = _on_windows(body, inputs, tables, {place: windows[place][0] for place in tables})
        windowed = _pruned(builder.finish(inputs, results))
    return windowed, rows, {place: table.layout for place, table in tables.items()}


def branch_on_windows(
    arms: Sequence[Graph], operands: Sequence[Value], choose: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """Bind `choose(arms, operands)` so that the arms get windows, which are cut out before it and put back after.

    A loop around it then sees tables that are only indexed. A window has the rows of both arms, so that it doesn't
    depend on the condition.
    """
    places = range(len(operands))
    found = [
        _not_indexing(arm, {place: table for place in places if (table := as_table(arm, place))})
        for arm in arms
    ]
    operands, rows, cuts = list(operands), {}, {}
    given = [dict(zip(arm.inputs, operands, strict=True)) for arm in arms]
    for place in sorted(found[0].keys() & found[1].keys()):
        used = [
            (arm, own[place], values)
            for arm, own, values in zip(arms, found, given, strict=True)
            if own[place].accesses
        ]
        if (
            found[0][place].returned == found[1][place].returned
            and len({table.layout for _, table, _ in used}) == 1
            and not any(
                node.primitive.bodies for arm, table, _ in used for node in needed_for(arm, table.indices)
            )
        ):
            table = used[0][1]
            # The arm that isn't taken may have indices out of range. The one that is checks its own.
            rows[place] = _clamped([x for each in used for x in _indices(*each, checks=False)], table)
            cuts[place] = table, table.layout.applied(operands[place])
            operands[place] = _take(cuts[place][1], rows[place])
    windowed = []
    for arm, own in zip(arms, found, strict=True):
        with Builder() as builder:
            inputs = [builder.input(value.type) for value in (*operands, *rows.values())]
            own_rows = dict(zip(rows, inputs[len(operands) :], strict=True))
            results = _on_windows(
                arm, inputs[: len(operands)], {place: own[place] for place in rows}, own_rows
            )
            windowed.append(_pruned(builder.finish(inputs, results)))
    outputs = list(choose(windowed, [*operands, *rows.values()]))
    for place, (table, whole) in cuts.items():
        for index in table.returned:
            firsts = _first_equal(rows[place], rows[place])
            outputs[index] = table.layout.undone(_put(whole, rows[place], firsts, outputs[index]))
    return outputs


def _not_indexing(body: Graph, tables: dict[int, Table]) -> dict[int, Table]:
    """Those of the tables from which no index is computed."""
    indices = [index for table in tables.values() for index in table.indices]
    needed = {*indices, *(value for node in needed_for(body, indices) for value in node.inputs)}
    return {place: table for place, table in tables.items() if body.inputs[place] not in needed}


def _first_equal(rows: Value, indices: Value) -> Value:
    """Each index's first place among the rows. That of one out of bounds is out of the window's bounds."""
    count = rows.shape[0]
    matches = equal(reshape(cast(indices, INT64), (*indices.shape, 1)), rows)
    return reduce(
        "min", select(matches, iota(count), constant(count, INT64)), [indices.ndim], keep_dims=False
    )


def _indices(body: Graph, table: Table, operands: dict[Value, Value], checks: bool) -> list[Value]:
    """Bind what computes the table's indices."""
    values = dict(operands)
    for node in needed_for(body, table.indices):
        results = [values[value] for value in node.inputs]
        if checks or not isinstance(node.primitive, CheckIndices):
            with attributed_to(node.attribution):
                results = list(bind(node.primitive, results))
        values.update(zip(node.outputs, results, strict=True))
    return [values[index] for index in table.indices]


def _clamped(indices: Sequence[Value], table: Table) -> Value:
    parts = [reshape(cast(index, INT64), (index.type.size,)) for index in indices]
    return minimum(maximum(concat(parts, 0), 0), table.indexed.shape[0] - 1)


def _on_windows(
    body: Graph, operands: Sequence[Value], tables: dict[int, Table], rows: dict[int, Value]
) -> list[Value]:
    """Bind the body's nodes, with the window of those `rows` in the place of each table."""
    values = dict(zip(body.inputs, operands, strict=True))
    owners = {version: place for place, table in tables.items() for version in table.versions}
    for node in body.nodes:
        place = next((owners[value] for value in node.inputs if value in owners), None)
        with attributed_to(node.attribution):
            operands = [values[value] for value in node.inputs]
            if place is None:
                results = bind(node.primitive, operands)
            elif node not in tables[place].accesses:  # a rearrangement, which is done outside
                results = (operands[0],)
            else:
                taker, _ = tables[place].accesses[node]
                slots = _first_equal(rows[place], values[taker.inputs[1]])
                if taker is node:
                    results = (Gather()(operands[0], slots),)
                else:
                    updates = values[body.producers[node.inputs[1]].inputs[0]]
                    results = (_put(operands[2], slots, values[taker.inputs[0]], updates),)
        values.update(zip(node.outputs, results, strict=True))
    return [values[value] for value in body.outputs]


def _pruned(graph: Graph) -> Graph:
    """Without what is left of the writes to whole tables, which the reference interpreter would still run."""
    effects = [value for node in graph.nodes if node.primitive.has_effects for value in node.inputs]
    live = set(needed_for(graph, [*graph.outputs, *effects]))
    return replace(
        graph, nodes=tuple(node for node in graph.nodes if node in live or node.primitive.has_effects)
    )
