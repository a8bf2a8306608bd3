"""Reading elements by position."""

from typing import Any

from ...common.tensor import Tensor
from ...engine.ir.origin import current_origin
from ...engine.ir.primitives import indexing, shape
from .._base import Operand, axis_of, lift, op
from .array import expand_dims, reshape, transpose
from .creation import arange
from .elementwise import where

__all__ = ["gather", "one_hot"]


def checked(indices: Tensor, allowed: range) -> Tensor:
    """The indices, which end the step with an IndexError at the user's line if any is outside `allowed`."""
    return lift(indexing.CheckIndices(allowed, str(current_origin())), indices)


@op
def gather(params: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """NumPy's `take`."""
    axis, picks = axis_of(axis, params.ndim), indices.ndim
    table = transpose(params, [axis, *range(axis), *range(axis + 1, params.ndim)])
    picked = lift(indexing.Gather(), table, checked(indices, range(params.shape[axis])))
    return transpose(picked, [*range(picks, picks + axis), *range(picks), *range(picks + axis, picked.ndim)])


@op
def one_hot(
    indices: Tensor, depth: int, on_value: Operand = 1.0, off_value: Operand = 0.0, axis: int = -1
) -> Tensor:
    axis = axis_of(axis, indices.ndim + 1)
    classes = reshape(arange(depth, dtype=indices.dtype), (depth,) + (1,) * (indices.ndim - axis))
    return where(expand_dims(indices, axis) == classes, on_value, off_value)


@op
def getitem(x: Tensor, index: Any) -> Tensor:
    items = list(index) if isinstance(index, tuple) else [index]
    missing = x.ndim - sum(item is not None and item is not ... for item in items)
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = [slice(None)] * missing
    sizes, axis = [], 0
    for item in items:
        if item is None:
            sizes.append(1)
            continue
        chosen = range(x.shape[axis])[item]
        if isinstance(chosen, range):
            sizes.append(len(chosen))
        x = lift(
            shape.slice_axis, x, axis, chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
        )
        axis += 1
    return reshape(x, sizes)
