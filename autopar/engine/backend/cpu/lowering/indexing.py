"""Gathers and scatters, as statements that find a table's row by an index."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ....ir.primitives.indexing import Scatter
from ....ir.primitives.reduction import neutral
from ....ir.types import BOOL, INT64, TensorType
from .orders import shared_order
from .statements import IndexedRows
from .views import Buffer, View

if TYPE_CHECKING:
    from .translation import Translator


def gather(translator: Translator, batch: int, table: View, indices: View, result: TensorType) -> View:
    if not table.size:
        return View.filled(result, 0)
    first_row, rows, picks = _indexed(table, indices, batch)
    # The result lies as the table does, with the picks in place of its rows.
    count = len(indices.shape) - batch
    order = [
        each
        for axis in shared_order([table])
        for each in (range(batch, batch + count) if axis == batch else [axis + (count - 1) * (axis > batch)])
    ]
    target = Buffer.in_order(result, order)
    translator.emit("gather", *(view.transposed(order) for view in (target, first_row, picks)), table=rows)
    return target


def scatter(
    translator: Translator, primitive: Scatter, updates: View, indices: View, result: TensorType
) -> View:
    untouched = View.filled(result, neutral(primitive.combine, result.dtype))
    if not updates.size or not result.size:
        return untouched
    batch, features = primitive.batch, updates.shape[len(indices.shape) :]
    if math.prod(indices.shape[batch:]) == 1:
        # One update per table, as in the gradient of a cross-entropy: a select, which fuses with its consumers.
        column = (*indices.shape[:batch], 1) + (1,) * len(features)
        index = translator.apply("convert", TensorType(indices.shape, INT64), indices).reshaped(column)
        update = updates.reshaped((*indices.shape[:batch], 1, *features))
        assert index and update
        rows = translator.apply("position", TensorType((primitive.rows,) + (1,) * len(features), INT64))
        chosen = translator.apply("equal", TensorType(result.shape, BOOL), rows, index)
        return translator.apply("select", result, chosen, update, untouched)
    order = shared_order([updates])
    # The table lies as the updates do, with its rows in place of the picks.
    axes = (axis if axis < batch else max(batch, axis - len(indices.shape) + batch + 1) for axis in order)
    target = Buffer.in_order(result, list(dict.fromkeys(axes)))
    first_row, table, picks = _indexed(target, indices, batch)
    views = (view.transposed(order) for view in (first_row, updates, picks))
    translator.emit("combine", *views, combine=primitive.combine, table=table)
    return target


def _indexed(table: View, indices: View, batch: int) -> tuple[View, IndexedRows, View]:
    """The table's row 0, its row axis and the indices; the views have the shape of what is picked."""
    features = table.shape[batch + 1 :]
    row = table.transposed([axis for axis in range(len(table.shape)) if axis != batch])
    rows = IndexedRows(table.shape[batch], table.strides[batch])
    return row.with_axes(batch, indices.shape[batch:]), rows, indices.with_axes(len(indices.shape), features)
