"""Joining, cutting and turning tensors along the axes that the function's name gives."""

from collections.abc import Callable, Sequence
from typing import Any

from ...common.dtype import float_type
from ...common.tensor import Tensor
from ...engine.capture.trees import map_leaves
from ...engine.ir.types import ShapeError
from .._base import as_tensor, axis_of, int_of, op, view_op
from .array import cat, expand_dims, movedim, ravel, swapaxes
from .creation import positions
from .elementwise import where
from .indexing import checked, pick_along
from .padding import pad
from .slicing import flip, part, tensor_split

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "column_stack", "diag_embed", "diagflat", "diff", "dsplit",
    "dstack", "expand_as", "fliplr", "flipud", "hsplit", "hstack", "is_floating_point", "is_tensor", "numel",
    "reverse_sequence", "rot90", "row_stack", "swapdims", "t", "type_as", "view_as", "vsplit", "vstack",
]  # fmt: skip

t, numel, expand_as, view_as, type_as = (
    Tensor.t,
    Tensor.numel,
    Tensor.expand_as,
    Tensor.view_as,
    Tensor.type_as,
)


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


def is_floating_point(input: Tensor) -> bool:
    return input.dtype in float_type


def _each(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    return map_leaves(function, tuple(inputs) if isinstance(inputs, list) else inputs)


@view_op
def atleast_1d(inputs: Any) -> Any:
    return _each(lambda x: x if x.ndim else x[None], inputs)


@view_op
def atleast_2d(inputs: Any) -> Any:
    return _each(lambda x: x if x.ndim > 1 else x.reshape(1, x.size), inputs)


@view_op
def atleast_3d(inputs: Any) -> Any:
    return _each(lambda x: x if x.ndim > 2 else atleast_2d(x)[..., None], inputs)


@op
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = atleast_1d(list(map(as_tensor, tensors)))
    return cat(parts, int(any(x.ndim > 1 for x in parts)))


@op
def vstack(inputs: Sequence[Tensor]) -> Tensor:
    return cat(atleast_2d(list(map(as_tensor, inputs))))


@op
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(atleast_3d(list(map(as_tensor, tensors))), 2)


@op
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([x if x.ndim > 1 else x.reshape(x.size, 1) for x in map(as_tensor, tensors)], 1)


def equal_split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int) -> tuple[Tensor, ...]:
    """NumPy's `split`: `tensor_split`, where a number of sections must divide the axis."""
    parts = tensor_split(x, indices_or_sections, axis)
    if isinstance(indices_or_sections, int) and x.shape[axis] % indices_or_sections:
        raise ShapeError(f"axis {axis} of shape {x.shape} has no {indices_or_sections} equal parts")
    return parts


@view_op
def vsplit(x: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    return equal_split(x, indices_or_sections, 0)


@view_op
def hsplit(x: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    return equal_split(x, indices_or_sections, int(x.ndim > 1))


@view_op
def dsplit(x: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    return equal_split(x, indices_or_sections, 2)


@op
def flipud(x: Tensor) -> Tensor:
    return flip(x, 0)


@op
def fliplr(x: Tensor) -> Tensor:
    return flip(x, 1)


@op
def rot90(x: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """`k` quarter turns, from the first of `dims` towards the second."""
    first, second = (axis_of(axis, x.ndim) for axis in dims)
    if first == second:
        raise ValueError(f"'dims' should be two different axes, but got {dims}")
    flipped = flip(x, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@op
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices with the last axis of `x` on a diagonal."""
    square = where(positions(x.shape[-1], 1) == positions(x.shape[-1]), expand_dims(x, -1), False)
    above, below = max(offset, 0), max(-offset, 0)
    return movedim(pad(square, (above, below, below, above)), (-2, -1), (dim1, dim2))


@op
def diagflat(x: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(ravel(x), offset)


@op
def diff(x: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The differences of neighbours, `n` times over."""
    axis = axis_of(axis, x.ndim)
    edge = [1 if place == axis else size for place, size in enumerate(x.shape)]
    pieces = [as_tensor(piece) for piece in (prepend, x, append) if piece is not None]
    x = cat([piece if piece.ndim else piece.astype(x.dtype).broadcast_to(edge) for piece in pieces], axis)
    for _ in range(int_of(n, "n", least=0)):
        later, earlier = part(x, axis, 1), part(x, axis, 0, -1)
        x = later != earlier if x.dtype.dtype.kind == "b" else later - earlier
    return x


@op
def reverse_sequence(x: Tensor, seq_lengths: Tensor, seq_dim: int, batch_dim: int = 0) -> Tensor:
    """Reverse the first `seq_lengths[i]` elements along `seq_dim` of each sample `i` along `batch_dim`."""
    axis, batch = axis_of(seq_dim, x.ndim), axis_of(batch_dim, x.ndim)
    if axis == batch or seq_lengths.shape != (x.shape[batch],):
        raise ShapeError(
            f"lengths of shape {seq_lengths.shape} don't fit axes {batch} and {axis} of {x.shape}"
        )
    lengths = checked(seq_lengths, range(x.shape[axis] + 1)).reshape((-1,) + (1,) * (x.ndim - batch - 1))
    places = positions(x.shape[axis], x.ndim - axis - 1)
    return pick_along(x, where(places < lengths, lengths - 1 - places, places).broadcast_to(x.shape), axis)


row_stack, swapdims = vstack, swapaxes
