"""Rearranging and indexing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..common.tensor import Tensor
from ..ops.function.stacking import equal_split
from .array_creations import asarray

__all__ = [
    "append", "argwhere", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays",
    "broadcast_to", "choose", "column_stack", "concatenate", "dsplit", "dstack", "expand_dims", "flip", "fliplr",
    "flipud", "hsplit", "hstack", "moveaxis", "ravel", "repeat", "reshape", "roll", "rollaxis", "rot90", "select",
    "size", "split", "squeeze", "stack", "swapaxes", "take", "take_along_axis", "tile", "transpose", "unique",
    "vsplit", "vstack", "where",
]  # fmt: skip


def _of_each(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arys: op(asarray(arys[0]) if len(arys) == 1 else list(map(asarray, arys)))


def _joining(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda tup: op(list(map(asarray, tup)))


def _cutting(op: Callable[..., Sequence[Tensor]]) -> Callable[..., list[Tensor]]:
    return lambda x, indices_or_sections: list(op(asarray(x), indices_or_sections))


atleast_1d, atleast_2d, atleast_3d = map(_of_each, (ops.atleast_1d, ops.atleast_2d, ops.atleast_3d))
hstack, vstack, dstack, column_stack = map(_joining, (ops.hstack, ops.vstack, ops.dstack, ops.column_stack))
hsplit, vsplit, dsplit = map(_cutting, (ops.hsplit, ops.vsplit, ops.dsplit))


def concatenate(arrays: Any, axis: int | None = 0) -> Tensor:
    return ops.cat(list(map(ravel if axis is None else asarray, arrays)), axis or 0)


def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return concatenate((arr, values), axis)


def stack(arrays: Any, axis: int = 0) -> Tensor:
    return ops.stack(list(map(asarray, arrays)), axis)


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return list(equal_split(asarray(x), indices_or_sections, axis))


def array_split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return list(ops.tensor_split(asarray(x), indices_or_sections, axis))


def reshape(x: Any, new_shape: Any) -> Tensor:
    return asarray(x).reshape(new_shape)


def ravel(x: Any) -> Tensor:
    return asarray(x).ravel()


def size(a: Any, axis: int | None = None) -> int:
    return asarray(a).size if axis is None else asarray(a).shape[axis]


def expand_dims(a: Any, axis: Any) -> Tensor:
    return (x := asarray(a)).reshape(np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)


def squeeze(a: Any, axis: Any = None) -> Tensor:
    return asarray(a).squeeze(axis)


def transpose(a: Any, axes: Any = None) -> Tensor:
    return ops.transpose(asarray(a), axes)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    return asarray(x).swapaxes(axis1, axis2)


def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    return asarray(a).movedim(source, destination)


def rollaxis(x: Any, axis: int, start: int = 0) -> Tensor:
    axis, start = (place + asarray(x).ndim if place < 0 else place for place in (axis, start))
    return moveaxis(x, axis, start - (axis < start))


def broadcast_to(array: Any, shape: Any) -> Tensor:
    return asarray(array).broadcast_to(shape)


def broadcast_arrays(*args: Any) -> list[Tensor]:
    return [broadcast_to(x, np.broadcast_shapes(*(asarray(each).shape for each in args))) for x in args]


def flip(m: Any, axis: Any = None) -> Tensor:
    return asarray(m).flip(axis)


def fliplr(m: Any) -> Tensor:
    return flip(m, 1)


def flipud(m: Any) -> Tensor:
    return flip(m, 0)


def rot90(a: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    return ops.rot90(asarray(a), k, axes)


def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return ops.roll(asarray(a), int(np.sum(shift)))
    shifts, axes = (each.tolist() for each in np.broadcast_arrays(shift, axis))
    return ops.roll(asarray(a), shifts, axes)


def tile(a: Any, reps: Any) -> Tensor:
    return ops.tile(asarray(a), reps)


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    return ops.repeat_interleave(asarray(a), repeats, axis)


def take(a: Any, indices: Any, axis: int | None = None, mode: str = "clip") -> Tensor:
    return ops.take(asarray(a), asarray(indices), axis, mode)


def take_along_axis(arr: Any, indices: Any, axis: int | None) -> Tensor:
    x, index, axis = (ravel(arr) if axis is None else asarray(arr)), asarray(indices), axis or 0
    x, index = x.movedim(axis, -1), index.movedim(axis, -1)
    outer = np.broadcast_shapes(x.shape[:-1], index.shape[:-1])
    return ops.gather_elements(x.expand(*outer, -1), -1, index.expand(*outer, -1)).movedim(-1, axis)


def choose(a: Any, choices: Any, mode: str = "clip") -> Tensor:
    return asarray(a).choose(list(map(asarray, choices)), mode)


def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return ops.nonzero(asarray(condition), as_tuple=True)
    return ops.where(condition, x, y)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = ops.where(condition, choice, default)
    return default


def argwhere(a: Any) -> Tensor:
    return ops.nonzero(asarray(a))


def unique(x: Any, return_inverse: bool = False) -> Any:
    """As in MindSpore, they are in order of first appearance."""
    found = ops.unique(ravel(x))
    return found if return_inverse else found[0]
