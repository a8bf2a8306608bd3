"""Provenance: whether the result of an eager op is a global tensor, or one rank's rows of a batch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .factors import FactorRule
from .graph import Rows, Value
from .types import Shape, ShapeError

if TYPE_CHECKING:
    from .primitive import Primitive


def inherit(primitive: Primitive, operands: Sequence[Value], results: Sequence[Value]) -> None:
    """Mark the results with what follows from their operands' marks."""
    if passed := getattr(
        primitive, "passed", None
    ):  # A marker hands some operands on, and has no factor rule.
        for value, result in zip(passed(operands), results, strict=True):
            result.is_global, result.rows = value.is_global, value.rows
        return None
    for value in operands:
        if value.rows is not None:
            return _inherit_rows(primitive, operands, results, value.rows)
    if any(value.is_global for value in operands) and not _may_be_rows(primitive, operands):
        for result in results:
            result.is_global = True
    return None


def _rule(primitive: Primitive, operands: Sequence[Value]) -> FactorRule:
    return primitive.factors(*(value.type for value in operands))


def _may_be_rows(primitive: Primitive, operands: Sequence[Value]) -> bool:
    """Whether the results' first axis comes only from operands of unknown origin, as in `x @ weight`."""
    if all(value.is_global or not value.ndim for value in operands):
        return False
    rule = _rule(primitive, operands)
    first = {factors[0] for factors in rule.outputs if factors} - {None}
    carriers = [value for value, factors in zip(operands, rule.inputs, strict=True) if first & {*factors}]
    return bool(carriers) and not any(value.is_global for value in carriers)


def _inherit_rows(
    primitive: Primitive, operands: Sequence[Value], results: Sequence[Value], rows: Rows
) -> None:
    """Follow the rows' axis through the factor rule. A result that lacks its factor has combined rows."""
    rule = _rule(primitive, operands)
    factors = {
        None if value.rows.axis is None else dimensions[value.rows.axis]
        for value, dimensions in zip(operands, rule.inputs, strict=True)
        if value.rows is not None
    }
    factor = factors.pop() if len(factors) == 1 else None
    if rows.length == 1:
        _refuse_broadcast(operands, results[0].shape)
    for result, dimensions in zip(results, rule.outputs, strict=True):
        axis = list(dimensions).index(factor) if factor is not None and factor in dimensions else None
        # Rules may give no factor to an axis of one row, or of none, so there the sizes have to tell.
        if rows.length < 2 and (axis is None or result.shape[0] == rows.length):
            sizes = enumerate(result.shape)
            axis = next((place for place, size in sizes if bool(size) == bool(rows.length)), None)
        result.rows = rows._replace(axis=axis)


def _refuse_broadcast(operands: Sequence[Value], shape: Shape) -> None:
    """Refuse to pair one rank's single row with every row of a global result. With more rows, shapes don't fit."""
    for own, other in itertools.permutations(operands, 2):
        if not (own.rows and own.rows.axis == 0 and other.is_global and other.shape == shape):
            continue
        if own.ndim and own.shape == (1, *shape[1:]) and 1 < shape[0] <= own.rows.shards:
            raise ShapeError(
                f"shape {shape} is that of all ranks' rows, but {own.shape} is this rank's one row. "
                "Combine them in a Cell or a compiled function."
            )


class RowCount(int):
    """The size of a tensor's axis of rows, as its `shape` gives it. A tensor that is made with it is rows too."""

    rows: Rows


def marked_shape(value: Value) -> Shape:
    if value.rows is None or value.rows.axis is None:
        return value.shape
    count = RowCount(value.shape[axis := value.rows.axis])
    count.rows = value.rows
    return (*value.shape[:axis], count, *value.shape[axis + 1 :])


def rows_of(sizes: object) -> Rows | None:
    """The mark of a tensor that is made with these sizes."""
    for axis, size in enumerate(sizes if isinstance(sizes, tuple | list) else [sizes]):
        if isinstance(size, RowCount):
            return size.rows._replace(axis=axis)
    return None
