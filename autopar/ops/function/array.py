"""Functions that rearrange elements."""

import math
import operator
from collections.abc import Sequence

from ...common.tensor import Tensor
from ...engine.ir.primitives import shape as primitives
from .._base import Axes, axes_of, axis_of, lift, op, promote
from .creation import arange
from .elementwise import where

__all__ = [
    "broadcast_to",
    "cat",
    "concat",
    "expand_dims",
    "reshape",
    "squeeze",
    "swapaxes",
    "transpose",
    "tril",
]


@op
def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = list(map(operator.index, shape))
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known and x.size % known == 0:
        sizes[sizes.index(-1)] = x.size // known
    return lift(primitives.reshape, x, sizes)


@op
def transpose(x: Tensor, order: Sequence[int] = ()) -> Tensor:
    return lift(primitives.transpose, x, [axis_of(axis, x.ndim) for axis in order or range(x.ndim)[::-1]])


@op
def swapaxes(x: Tensor, axis0: int, axis1: int) -> Tensor:
    first, second = axis_of(axis0, x.ndim), axis_of(axis1, x.ndim)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@op
def expand_dims(x: Tensor, axis: int) -> Tensor:
    place = axis_of(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:place], 1, *x.shape[place:]))


@op
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    axes = axes_of(axis, x.ndim)
    return reshape(x, [size for place, size in enumerate(x.shape) if size != 1 or place not in axes])


@op
def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    return lift(primitives.broadcast, x, shape)


@op
def cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return lift(primitives.concat, promote(*tensors), axis_of(axis, tensors[0].ndim))


concat = cat


@op
def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    rows, columns = x.shape[-2:]
    return where(arange(columns) <= expand_dims(arange(rows), 1) + diagonal, x, False)
