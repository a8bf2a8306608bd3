"""Copies of a tensor with other contents at some places."""

from collections.abc import Sequence
from typing import Any

from ...common.dtype import bool_
from ...common.tensor import Tensor
from ...engine.capture.state import read, write
from ...engine.ir.types import broadcast_shapes
from .._base import Operand, as_tensor, axis_of, op
from .array import movedim
from .elementwise import where
from .indexing import as_rows, checked, from_front, nonzero, pick
from .scattering import updated

__all__ = ["index_add", "index_fill", "select_scatter", "slice_scatter"]


def _replaced(x: Tensor, axis: int, index: Any, value: Operand) -> Tensor:
    result = x.copy()
    result[(slice(None),) * axis_of(axis, x.ndim) + (index,)] = value
    return result


@op
def index_fill(x: Tensor, axis: int, index: Tensor, value: Operand) -> Tensor:
    return _replaced(x, axis, index, value)


@op
def select_scatter(x: Tensor, src: Tensor, axis: int, index: int) -> Tensor:
    return _replaced(x, axis, index, src)


@op
def slice_scatter(
    x: Tensor, src: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return _replaced(x, axis, slice(start, end, step), src)


@op
def with_index_added(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """PyTorch's `index_add`, which leaves `x` as it is."""
    table, terms = movedim(x, dim, 0), movedim(source if alpha == 1 else source * alpha, dim, 0)
    return movedim(updated(table, from_front(index, len(table)), terms, "add"), 0, dim)


@op
def index_put(x: Tensor, indices: Sequence[Tensor], values: Operand, accumulate: bool = False) -> Tensor:
    """`x[indices] = values` on a copy. With `accumulate` they are added, each time that a place is named."""
    if not accumulate:
        result = x.copy()
        result[tuple(indices)] = values
        return result
    named = [
        own
        for index in indices
        for own in (nonzero(index, as_tuple=True) if index.dtype is bool_ else [index])
    ]
    table, rows = as_rows(x, [from_front(index, size) for index, size in zip(named, x.shape, strict=False)])
    return updated(table, rows, as_tensor(values).broadcast_to(rows.shape + table.shape[1:]), "add").reshape(
        x.shape
    )


@op
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The elements of `source`, in turn, where `mask` is true."""
    mask = mask.broadcast_to(broadcast_shapes(x.shape, mask.shape))
    turns = where(mask, mask.ravel().cumsum(0).reshape(mask.shape) - 1, 0)
    return where(mask, pick(source.ravel(), checked(turns, range(max(source.size, 1)))).astype(x.dtype), x)


@op
def index_add(
    x: Tensor, indices: Tensor, y: Tensor, axis: int, use_lock: bool = True, check_index_bound: bool = True
) -> Tensor:
    """Add the slices of `y` to the Parameter `x`, at `indices` along `axis`."""
    result = with_index_added(x, axis, indices, y)
    write(x, read(result))
    return result
