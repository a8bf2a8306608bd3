"""Gathers and scatters, as statements that find a table's row by an index."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ....ir.primitives.indexing import Scatter
from ....ir.primitives.reduction import neutral
from ....ir.types import BOOL, INT64, TensorType
from .statements import IndexedRows
from .views import Buffer, View

if TYPE_CHECKING:
    from .translation import Translator


def gather(translator: Translator, batch: int, table: View, indices: View, result: TensorType) -> View:
    if not table.size:
        return View.filled(result, 0)
    first_row, rows, picks = _indexed(table, indices, batch)
    return translator.apply("gather", result, first_row, picks, table=rows)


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
    target = Buffer(result).view
    first_row, table, picks = _indexed(target, indices, batch)
    translator.emit("combine", first_row, updates, picks, combine=primitive.combine, table=table)
    return target


def _indexed(table: View, indices: View, batch: int) -> tuple[View, IndexedRows, View]:
    """The table's row 0, its row axis and the indices; the views have the shape of what is picked."""
    features = table.shape[batch + 1 :]
    row = table.transposed([axis for axis in range(len(table.shape)) if axis != batch])
    rows = IndexedRows(table.shape[batch], table.strides[batch])
    return row.with_axes(batch, indices.shape[batch:]), rows, indices.with_axes(len(indices.shape), features)
