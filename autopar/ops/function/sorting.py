"""Putting elements in order, and finding their places in one. Equal elements keep their order."""

import numpy as np

from ... import context
from ...common.dtype import int32, int64
from ...common.tensor import Tensor
from ...engine.ir.primitives.reduction import Argsort
from ...engine.ir.types import ShapeError
from .._base import Operand, axis_of, has_data, int_of, known, lift, one_of, op, promote, refuse_when_run
from .array import ravel
from .creation import zeros
from .elementwise import cast, where
from .indexing import pick, pick_along
from .logic import isnan

__all__ = ["argsort", "searchsorted", "sort", "top_k", "topk", "unique"]


@op
def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    return cast(lift(Argsort(axis_of(axis, x.ndim), bool(descending)), x), int32)


@op
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The sorted values, and where they came from."""
    order = argsort(x, axis, descending)
    return pick_along(x, order, axis_of(axis, x.ndim)), order


@op
def topk(
    x: Tensor, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values, and their positions. Unless `sorted`, they keep their order in `x`."""
    axis, k = axis_of(-1 if dim is None else dim, x.ndim), int_of(k, "k", least=0)
    if k > x.shape[axis]:
        raise ValueError(f"'k' is {k}, but axis {axis} of shape {x.shape} has fewer elements")
    best = cast(lift(Argsort(axis, bool(largest), k), x), int32)
    order = best if sorted else sort(best, axis)[0]
    return pick_along(x, order, axis), order


@op
def searchsorted(
    sorted_sequence: Tensor,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    """Where along the sequence's last axis each value would go: before its equals, or after them if `right`."""
    one_of(side, "side", None, "left", "right")
    sequence, values = promote(sorted_sequence, values)
    if not sequence.ndim or (sequence.ndim > 1 and sequence.shape[:-1] != values.shape[:-1]):
        raise ShapeError(f"shapes {sequence.shape} and {values.shape} should differ only in their last axis")
    axis, size = sequence.ndim - 1, sequence.shape[-1]
    count = zeros(values.shape, int32 if out_int32 else int64)
    # A binary search, which settles one bit of every count at a time.
    for bit in reversed(range(size.bit_length())):
        trial = count + (1 << bit)
        last = pick(sequence, trial - 1, axis, batch=axis)
        if right or side == "right":
            comes_before = (last <= values) | isnan(values)
        else:
            comes_before = (last < values) | (isnan(values) & ~isnan(last))
        count = where((trial <= size) & comes_before, trial, count)
    return count


@op
def unique(x: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct elements in order of first appearance, and each element's place among them.

    How many there are depends on the data, so a function that uses it runs op by op, and a graph of the automatic
    modes can be planned but not run.
    """
    flat, index_type = ravel(x), int64 if x.dtype is int64 else int32
    if context._tensors_are_global() and not has_data(x):
        refuse_when_run("the result's shape depends on a tensor's values. Call Unique outside the graph.")
        return flat, cast(x, index_type)  # of the largest shapes
    _, first, inverse = np.unique(known(flat), return_index=True, return_inverse=True)
    sources, places = Tensor(np.sort(first)), Tensor(np.argsort(np.argsort(first))[inverse])
    return pick(flat, sources), cast(places, index_type).reshape(x.shape)


@op
def top_k(x: Tensor, k: int, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """`topk` of the largest values along the last axis."""
    return topk(x, k, sorted=sorted)
