"""Reading elements at positions that are data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...common.dtype import as_numpy, bool_, int32, int64
from ...common.tensor import Tensor
from ...engine.ir.attribution import current_origin
from ...engine.ir.primitives import indexing
from ...engine.ir.types import ShapeError, broadcast_shapes
from .._base import Operand, as_tensor, axis_of, int_of, ints_of, known, lift, one_of, op
from .array import broadcast_to, expand_dims, movedim, ravel, repeat_elements, reshape
from .creation import positions, zeros
from .elementwise import cast, clamp, where
from .slicing import part, unstack

__all__ = [
    "embedding_lookup", "gather", "gather_d", "gather_elements", "gather_nd", "index_select", "masked_select",
    "nonzero", "one_hot", "repeat_interleave", "sequence_mask", "take",
]  # fmt: skip


def as_indices(indices: Any) -> Tensor:
    """Signed integers that are wide enough to compute positions with."""
    tensor = as_tensor(indices)
    if as_numpy(tensor.dtype).kind not in "iu":
        raise TypeError(f"indices should be integers, but these are {tensor.dtype}")
    return tensor if tensor.dtype is int32 else cast(tensor, int64)


def checked(indices: Tensor, allowed: range) -> Tensor:
    """The indices, which end the step with an IndexError at the user's line if any is outside `allowed`."""
    return lift(indexing.CheckIndices(allowed, current_origin().blame), as_indices(indices))


def from_front(indices: Tensor, size: int) -> Tensor:
    """Checked indices into an axis of `size`, of which the negative ones counted from its end."""
    indices = checked(indices, range(-size, size))
    return where(indices < 0, indices + size, indices)


def as_rows(x: Tensor, coordinates: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`x` with one axis for those that the coordinates index, its first; and the rows of it that they name."""
    count = len(coordinates)
    rows = coordinates[0] if count == 1 else cast(coordinates[0], int64) if count else zeros((), int64)
    for axis in range(1, count):
        rows = rows * x.shape[axis] + coordinates[axis]
    return reshape(x, (math.prod(x.shape[:count]), *x.shape[count:])), rows


def nd_rows(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`as_rows`, for coordinates that lie along the last axis of `indices`."""
    if not indices.ndim or indices.shape[-1] > x.ndim:
        raise ShapeError(
            f"the last axis of indices {indices.shape} should hold coordinates in shape {x.shape}"
        )
    table, rows = as_rows(
        x, [checked(item, range(x.shape[axis])) for axis, item in enumerate(unstack(indices, -1))]
    )
    return table, broadcast_to(rows, indices.shape[:-1])


def pick(x: Tensor, indices: Tensor, axis: int = 0, batch: int = 0) -> Tensor:
    """`gather`, unchecked: an index that is out of range picks zeros."""
    picks = indices.ndim - batch
    picked = lift(indexing.Gather(batch), movedim(x, axis, batch), indices)
    return movedim(picked, range(batch, batch + picks), range(axis, axis + picks))


def pick_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`gather_elements`, unchecked."""
    last = x.ndim - 1
    return movedim(pick(movedim(x, axis, last), movedim(indices, axis, last), last, last), last, axis)


@op
def gather(params: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    """NumPy's `take`, for each place along the first `batch_dims` axes, which the indices share."""
    axis, indices = axis_of(axis, params.ndim), as_indices(indices)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if not 0 <= batch <= axis:
        raise ValueError(f"'batch_dims' should be from 0 to 'axis', {axis}, but got {batch_dims}")
    return pick(params, checked(indices, range(params.shape[axis])), axis, batch)


@op
def index_select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return gather(x, from_front(index, x.shape[axis_of(axis, x.ndim)]), axis)


@op
def take(x: Tensor, indices: Tensor, axis: int | None = None, mode: str = "clip") -> Tensor:
    """A negative index counts from the end, in every mode."""
    one_of(mode, "mode", "raise", "wrap", "clip")
    x, axis = (ravel(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    indices, size = as_indices(indices), x.shape[axis]
    if mode != "raise":
        indices = indices % size if mode == "wrap" else clamp(indices, -size, size - 1)
    return index_select(x, axis, indices)


@op
def embedding_lookup(params: Tensor, indices: Tensor, offset: int = 0) -> Tensor:
    """Rows of a table that starts at row `offset` of a larger one. Those that it lacks are zeros."""
    return pick(params, as_indices(indices) - offset)


@op
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return pick(*nd_rows(x, as_indices(indices)))


def cropped_to(x: Tensor, index: Tensor, whole: int | None = None) -> Tensor:
    """The corner of `x` that has the shape of `index`, apart from one axis that stays whole."""
    if index.ndim != x.ndim or any(
        index.shape[axis] > x.shape[axis] for axis in range(x.ndim) if axis != whole
    ):
        raise ShapeError(f"an index of shape {index.shape} doesn't fit into shape {x.shape}")
    for axis, size in enumerate(index.shape):
        x = x if axis == whole else part(x, axis, 0, size)
    return x


@op
def gather_elements(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Each element from the place that `index` gives along `dim`, and its own along the other axes."""
    axis = axis_of(dim, x.ndim)
    return pick_along(cropped_to(x, index, axis), from_front(index, x.shape[axis]), axis)


@op
def one_hot(
    indices: Tensor, depth: int, on_value: Operand = 1, off_value: Operand = 0, axis: int = -1
) -> Tensor:
    indices = as_indices(indices)
    axis = axis_of(axis, indices.ndim + 1)
    classes = positions(int_of(depth, "depth", least=0), indices.ndim - axis, indices.dtype)
    return where(expand_dims(indices, axis) == classes, on_value, off_value)


@op
def sequence_mask(lengths: Tensor, maxlen: int | None = None) -> Tensor:
    width = known(lengths).max(initial=0) if maxlen is None else maxlen
    return positions(int_of(width, "maxlen", least=0)) < expand_dims(lengths, -1)


@op
def repeat_interleave(x: Tensor, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """NumPy's `repeat`."""
    x, axis = (ravel(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    counts = ints_of(repeats, "repeats", least=0)
    if len(counts) == 1:
        return repeat_elements(x, counts[0], axis)
    if len(counts) != x.shape[axis]:
        raise ShapeError(f"{len(counts)} repeats don't fit axis {axis} of shape {x.shape}")
    return pick(x, Tensor(np.repeat(np.arange(len(counts)), counts)), axis)


# The shapes of these results depend on the data, so a function that uses them runs op by op.


@op
def nonzero(x: Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of the elements that aren't zero: a row for each, or a tensor for each axis."""
    found = Tensor(np.argwhere(known(x)))
    return unstack(found, 1) if as_tuple else found


@op
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not bool_:
        raise TypeError(f"'mask' should hold booleans, but holds {mask.dtype}")
    shape = broadcast_shapes(x.shape, mask.shape)
    return pick(ravel(broadcast_to(x, shape)), Tensor(np.flatnonzero(np.broadcast_to(known(mask), shape))))


gather_d = gather_elements
