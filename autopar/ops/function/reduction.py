"""Functions that combine elements along axes."""

import math

from ...common.dtype import bool_, int32, int64
from ...common.tensor import Tensor
from ...engine.ir.primitives.reduction import reduce
from .._base import Axes, axes_of, axis_of, lift, op, promote
from .array import reshape
from .creation import arange
from .elementwise import cast, where

__all__ = ["amax", "amin", "argmax", "mean", "sum"]


@op
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return lift(reduce, "sum", cast(x, int64) if x.dtype is bool_ else x, axes_of(axis, x.ndim), keepdims)


@op
def mean(x: Tensor, axis: Axes = None, keep_dims: bool = False) -> Tensor:
    (x,) = promote(x, floating=True)
    return sum(x, axis, keep_dims) / math.prod(x.shape[place] for place in axes_of(axis, x.ndim))


@op
def amax(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return lift(reduce, "max", x, axes_of(axis, x.ndim), keepdims)


@op
def amin(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return lift(reduce, "min", x, axes_of(axis, x.ndim), keepdims)


@op
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first maximum."""
    x, axis = (reshape(x, (-1,)), 0) if axis is None else (x, axis_of(axis, x.ndim))
    positions = reshape(arange(x.shape[axis], dtype=int32), (-1,) + (1,) * (x.ndim - axis - 1))
    is_best = (x == amax(x, axis, keepdims=True)) | (x != x)
    return amin(where(is_best, positions, x.shape[axis]), axis, keepdims)
