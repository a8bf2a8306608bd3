"""Functions that rearrange elements."""

import math
from collections.abc import Sequence

from ...common.dtype import Type
from ...common.tensor import Tensor
from ...common.view import broadcasted, is_contiguous, reshaped, transposed
from ...engine.ir.primitives import shape as primitives
from ...engine.ir.types import ShapeError
from .._base import Axes, as_tensor, axes_of, axis_of, int_of, ints_of, lift, one_of, op, promote, view_op
from .creation import positions
from .elementwise import where

__all__ = [
    "broadcast_to", "cat", "concat", "depth_to_space", "diag", "dtype", "expand_dims", "flatten", "meshgrid",
    "moveaxis", "movedim", "permute", "rank", "ravel", "repeat_elements", "reshape", "shape", "size",
    "space_to_depth", "squeeze", "stack", "swapaxes", "tile", "transpose", "tril", "triu", "unsqueeze",
]  # fmt: skip


def shape(x: Tensor) -> tuple[int, ...]:
    return x.shape


def dtype(x: Tensor) -> Type:
    return x.dtype


def rank(x: Tensor) -> int:
    return x.ndim


def size(x: Tensor) -> int:
    return x.size


def _sizes(x: Tensor, shape: Sequence[int]) -> list[int]:
    sizes = list(ints_of(shape, "shape"))
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known and x.size % known == 0:
        sizes[sizes.index(-1)] = x.size // known
    return sizes


@view_op
def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return reshaped(x, _sizes(x, shape))


@view_op
def view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A `reshape` that never copies."""
    return reshaped(x, _sizes(x, shape), may_copy=False)


def contiguous(x: Tensor) -> Tensor:
    return x if is_contiguous(x) else Tensor(x)


@view_op
def flatten(x: Tensor, order: str = "C", *, start_dim: int = 1, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim`: by default all but the batch."""
    one_of(order, "order", "C", "F")
    if x.ndim <= 1 and start_dim in (0, 1, -1):
        return reshape(x, (-1,))
    x = transpose(x) if order == "F" else x
    first, last = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim)
    if first > last:
        raise ValueError(f"'start_dim' {start_dim} should not come after 'end_dim' {end_dim}")
    return reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@view_op
def ravel(x: Tensor) -> Tensor:
    return reshape(x, (x.size,))


@view_op
def transpose(
    x: Tensor, input_perm: Sequence[int] | None = None, *, axes: Sequence[int] | None = None
) -> Tensor:
    """The axes in the given order, or reversed."""
    given = axes if input_perm is None else input_perm
    order = () if given is None else ints_of(given, "input_perm")
    if len(order) not in (0, x.ndim):
        raise ShapeError(f"{order} should name every axis of shape {x.shape}; swapaxes exchanges two")
    return transposed(x, [axis_of(axis, x.ndim) for axis in order or range(x.ndim)[::-1]])


@view_op
def swapaxes(x: Tensor, axis0: int, axis1: int) -> Tensor:
    first, second = axis_of(axis0, x.ndim), axis_of(axis1, x.ndim)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@view_op
def movedim(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    moved, places = (
        [axis_of(axis, x.ndim) for axis in ints_of(axes, "axis")] for axes in (source, destination)
    )
    if not len(moved) == len(places) == len(set(places)):
        raise ValueError(
            f"'destination' {destination} should have a place for each axis of 'source' {source}"
        )
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@view_op
def expand_dims(x: Tensor, axis: int) -> Tensor:
    x = as_tensor(x)
    place = axis_of(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:place], 1, *x.shape[place:]))


@view_op
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Without those of the axes that have size 1."""
    axes = axes_of(axis, x.ndim)
    return reshape(x, [size for place, size in enumerate(x.shape) if size != 1 or place not in axes])


@view_op
def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A size of -1 keeps that of `x`."""
    x, sizes = as_tensor(x), ints_of(shape, "shape", least=-1)
    added = len(sizes) - x.ndim
    if added < 0 or -1 in sizes[:added]:
        raise ShapeError(f"shape {x.shape} can't be broadcast to {sizes}")
    filled = [x.shape[axis] if size == -1 else size for axis, size in enumerate(sizes, -added)]
    return broadcasted(x, filled)


def _joinable(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"it takes a tuple or list of tensors, but got {type(tensors).__name__}")
    if not tensors:
        raise ValueError("it takes at least one tensor")
    return promote(*tensors)


@op
def cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    parts = _joinable(tensors)
    return lift(primitives.concat, parts, axis_of(axis, parts[0].ndim))


@op
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    parts = _joinable(tensors)
    if len({part.shape for part in parts}) > 1:
        raise ShapeError(f"it takes tensors of one shape, but got {[part.shape for part in parts]}")
    return cat([expand_dims(part, axis) for part in parts], axis)


def _repeated(x: Tensor, outer: Sequence[int], inner: Sequence[int]) -> Tensor:
    """Along each axis, each element `inner` times, and the whole `outer` times."""
    triples = list(zip(outer, x.shape, inner, strict=True))
    factors = [(count, place == 1) for triple in triples for place, count in enumerate(triple) if count != 1]
    spaced = reshape(x, [count if is_own else 1 for count, is_own in factors])
    return reshape(broadcast_to(spaced, [count for count, _ in factors]), list(map(math.prod, triples)))


@op
def tile(x: Tensor, dims: Sequence[int]) -> Tensor:
    counts = ints_of(dims, "multiples", least=0)
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return _repeated(x, (1,) * (x.ndim - len(counts)) + counts, (1,) * x.ndim)


@op
def repeat_elements(x: Tensor, rep: int, axis: int = 0) -> Tensor:
    axis, count = axis_of(axis, x.ndim), int_of(rep, "rep", least=0)
    return _repeated(x, (1,) * x.ndim, [count if place == axis else 1 for place in range(x.ndim)])


@op
def meshgrid(*inputs: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    one_of(indexing, "indexing", "xy", "ij")
    sizes = [line.size for line in inputs]
    grids = [
        broadcast_to(reshape(line, (line.size,) + (1,) * (len(inputs) - 1 - axis)), sizes)
        for axis, line in enumerate(inputs)
    ]
    return tuple(swapaxes(grid, 0, 1) if indexing == "xy" and len(inputs) > 1 else grid for grid in grids)


def _height(x: Tensor) -> Tensor:
    """How far each element of a matrix lies above the main diagonal."""
    if x.ndim < 2:
        raise ShapeError(f"it takes matrices, but got shape {x.shape}")
    return positions(x.shape[-1]) - positions(x.shape[-2], 1)


@op
def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return where(_height(x) <= diagonal, x, False)


@op
def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return where(_height(x) >= diagonal, x, False)


@op
def diag(x: Tensor) -> Tensor:
    """Of shape `x.shape + x.shape`, with `x` on its diagonal."""
    if not x.ndim:
        raise ShapeError("it takes a tensor of at least one dimension")
    return reshape(where(positions(x.size, 1) == positions(x.size), ravel(x), False), x.shape * 2)


def _image_sizes(x: Tensor, block_size: int) -> tuple[int, ...]:
    int_of(block_size, "block_size", least=2)
    if x.ndim != 4:
        raise ShapeError(f"it takes a tensor [batch, channels, height, width], but got shape {x.shape}")
    return x.shape


@op
def space_to_depth(x: Tensor, block_size: int) -> Tensor:
    batch, channels, height, width = _image_sizes(x, block_size)
    if height % block_size or width % block_size:
        raise ShapeError(f"'block_size' {block_size} should divide the height and width of shape {x.shape}")
    rows, columns = height // block_size, width // block_size
    blocks = reshape(x, (batch, channels, rows, block_size, columns, block_size))
    return reshape(transpose(blocks, (0, 3, 5, 1, 2, 4)), (batch, channels * block_size**2, rows, columns))


@op
def depth_to_space(x: Tensor, block_size: int) -> Tensor:
    batch, depth, rows, columns = _image_sizes(x, block_size)
    channels, left_over = divmod(depth, block_size**2)
    if left_over:
        raise ShapeError(
            f"the square of 'block_size' {block_size} should divide the channels of shape {x.shape}"
        )
    blocks = reshape(x, (batch, block_size, block_size, channels, rows, columns))
    return reshape(
        transpose(blocks, (0, 3, 4, 1, 5, 2)), (batch, channels, rows * block_size, columns * block_size)
    )


concat, permute, moveaxis, unsqueeze = cat, transpose, movedim, expand_dims
