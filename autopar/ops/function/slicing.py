"""Parts of a tensor, at positions that are known when the graph is built."""

import builtins
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ...common.tensor import Tensor
from ...common.view import boxed
from ...engine.ir.types import ShapeError
from .._base import Axes, axes_of, axis_of, int_of, ints_of, op, view_op
from .array import cat, movedim, ravel, reshape, squeeze, view

__all__ = [
    "chunk", "diagonal", "flip", "narrow", "reverse", "roll", "slice", "split", "strided_slice",
    "tensor_split", "unbind", "unstack",
]  # fmt: skip


def part(x: Tensor, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Tensor:
    """`x[start:stop:step]`, along any axis."""
    box = list(map(range, x.shape))
    box[axis] = box[axis][start:stop:step]
    return boxed(x, box)


@view_op
def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    axis, start, length = axis_of(axis, x.ndim), int_of(start, "start"), int_of(length, "length", least=0)
    first = start + x.shape[axis] if start < 0 else start
    if first < 0 or first + length > x.shape[axis]:
        raise ShapeError(f"{length} elements from {start} reach outside axis {axis} of shape {x.shape}")
    return part(x, axis, first, first + length)


@view_op
def slice(x: Tensor, begin: Sequence[int], size: Sequence[int]) -> Tensor:
    """A size of -1 takes the rest of the axis."""
    starts, lengths = ints_of(begin, "begin"), ints_of(size, "size", least=-1)
    if not len(starts) == len(lengths) == x.ndim:
        raise ShapeError(
            f"'begin' {starts} and 'size' {lengths} should each cover the axes of shape {x.shape}"
        )
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        rest = -start if start < 0 else x.shape[axis] - start
        x = narrow(x, axis, start, rest if length == -1 else length)
    return x


@view_op
def strided_slice(
    x: Tensor,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """A subscript of slices. Bit i of a mask opens an end of the i-th, or makes it `...`, None or an int."""
    starts, stops, steps = ints_of(begin, "begin"), ints_of(end, "end"), ints_of(strides, "strides")
    if not len(starts) == len(stops) == len(steps) or 0 in steps:
        raise ValueError(
            f"{starts}, {stops} and {steps} should be equally long, and no stride should be zero"
        )

    def item(place: int) -> Any:
        bit = 1 << place
        if bit & (ellipsis_mask | new_axis_mask):
            return ... if bit & ellipsis_mask else None
        if bit & shrink_axis_mask:
            return starts[place]
        start, stop = None if bit & begin_mask else starts[place], None if bit & end_mask else stops[place]
        return builtins.slice(start, stop, steps[place])

    return x[tuple(map(item, range(len(starts))))]


def _cut(x: Tensor, axis: int, edges: Iterable[int]) -> tuple[Tensor, ...]:
    return tuple(part(x, axis, start, stop) for start, stop in itertools.pairwise([0, *edges, x.shape[axis]]))


@view_op
def split(x: Tensor, split_size_or_sections: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
    """Parts of one size, of which the last may be smaller, or of the listed sizes."""
    axis = axis_of(axis, x.ndim)
    if not isinstance(split_size_or_sections, tuple | list):
        size = int_of(split_size_or_sections, "split_size_or_sections", least=1)
        return _cut(x, axis, range(size, x.shape[axis], size))
    sizes = ints_of(split_size_or_sections, "split_size_or_sections", least=0)
    if sum(sizes) != x.shape[axis]:
        raise ShapeError(f"sizes {sizes} should add up to axis {axis} of shape {x.shape}")
    return _cut(x, axis, itertools.accumulate(sizes[:-1]))


@view_op
def chunk(x: Tensor, chunks: int, axis: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` parts of one size, of which the last may be smaller."""
    length = x.shape[axis_of(axis, x.ndim)]
    return split(x, max(1, -(-length // int_of(chunks, "chunks", least=1))), axis)


@view_op
def tensor_split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
    """NumPy's `array_split`."""
    axis = axis_of(axis, x.ndim)
    if isinstance(indices_or_sections, tuple | list):
        return _cut(x, axis, ints_of(indices_or_sections, "indices_or_sections"))
    count = int_of(indices_or_sections, "indices_or_sections", least=1)
    size, longer = divmod(x.shape[axis], count)
    return split(x, [size + (place < longer) for place in range(count)], axis)


@view_op
def unstack(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.ndim)
    return tuple(squeeze(part(x, axis, place, place + 1), axis) for place in range(x.shape[axis]))


@op
def flip(x: Tensor, dims: Axes) -> Tensor:
    for axis in axes_of(dims, x.ndim) if dims is None or ints_of(dims, "dims") else ():
        x = part(x, axis, step=-1)
    return Tensor(x)


@op
def roll(x: Tensor, shifts: int | Sequence[int], dims: Axes = None) -> Tensor:
    if dims is None:
        return reshape(roll(ravel(x), shifts, 0), x.shape)
    distances, axes = ints_of(shifts, "shifts"), [axis_of(axis, x.ndim) for axis in ints_of(dims, "dims")]
    if len(distances) != len(axes):
        raise ValueError(f"'shifts' {shifts} and 'dims' {dims} should be equally long")
    for distance, axis in zip(distances, axes, strict=True):
        if edge := -distance % max(x.shape[axis], 1):
            x = cat([part(x, axis, edge), part(x, axis, 0, edge)], axis)
    return Tensor(x)


@view_op
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """It becomes the last axis."""
    matrices = movedim(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    *batch, rows, columns = matrices.shape
    flat = view(matrices, (*batch, rows * columns))
    return part(flat, len(batch), 0, min(rows, columns) * (columns + 1), columns + 1)


unbind, reverse = unstack, flip
