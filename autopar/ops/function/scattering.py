"""Writing elements at positions that are data.

Updates that name one place all count, as if they were applied in turn: so of replacements, the last wins.
"""

import math
from collections.abc import Callable, Sequence

from ...common.dtype import float32, float64, int64
from ...common.tensor import Tensor
from ...engine.capture.state import read, write
from ...engine.ir.factors import Combine
from ...engine.ir.primitives.indexing import Scatter
from ...engine.ir.types import ShapeError
from .._base import as_tensor, axis_of, int_of, lift, one_of, op, op_named
from .array import broadcast_to, cat, movedim, reshape
from .creation import ones_like, positions, zeros
from .elementwise import add, cast, holds_floats, maximum, minimum, mul, real_div, sub, where
from .indexing import as_indices, checked, cropped_to, from_front, nd_rows, pick
from .logic import largest_float
from .slicing import part

__all__ = [
    "scatter", "scatter_add", "scatter_div", "scatter_max", "scatter_min", "scatter_mul", "scatter_nd",
    "scatter_nd_add", "scatter_nd_div", "scatter_nd_max", "scatter_nd_min", "scatter_nd_mul",
    "scatter_nd_sub", "scatter_nd_update", "scatter_sub", "scatter_update", "sparse_to_dense",
    "tensor_scatter_add", "tensor_scatter_div", "tensor_scatter_elements", "tensor_scatter_max",
    "tensor_scatter_min", "tensor_scatter_mul", "tensor_scatter_sub", "tensor_scatter_update",
    "unsorted_segment_max", "unsorted_segment_min", "unsorted_segment_sum",
]  # fmt: skip

# How the updates to one place combine, and how what they come to meets the old value.
_RULES: dict[str, tuple[Combine, Callable[[Tensor, Tensor], Tensor]]] = {
    "add": ("sum", add),
    "sub": ("sum", sub),
    "mul": ("prod", mul),
    "div": ("prod", real_div),
    "min": ("min", minimum),
    "max": ("max", maximum),
}


def updated(table: Tensor, rows: Tensor, updates: Tensor, rule: str = "update", batch: int = 0) -> Tensor:
    """A table `[*batch, rows, *features]` after updates `[*batch, *picks, *features]` to the given rows."""
    updates, size, features = cast(updates, table.dtype), table.shape[batch], table.shape[batch + 1 :]
    if updates.shape != rows.shape + features:
        raise ShapeError(f"the updates should have shape {rows.shape + features}, but have {updates.shape}")
    if rule == "update":
        flat = (*rows.shape[:batch], math.prod(rows.shape[batch:]))
        turns = broadcast_to(positions(flat[-1]), flat)
        last = lift(Scatter(size, batch, "max"), turns, reshape(rows, flat))
        is_named = reshape(last >= 0, last.shape + (1,) * len(features))
        return where(is_named, pick(reshape(updates, flat + features), last, batch, batch), table)
    if rule == "div":
        # The product of the divisors may overflow where no quotient on the way would.
        updates = cast(
            updates, (float64 if table.dtype is float32 else table.dtype) if holds_floats(table) else int64
        )
    combine, meet = _RULES[rule]
    return cast(meet(table, lift(Scatter(size, batch, combine), updates, rows)), table.dtype)


def _by_rows(x: Tensor, indices: Tensor, updates: Tensor, rule: str) -> Tensor:
    if not x.ndim:
        raise ShapeError("a tensor with no dimensions has no rows to update")
    return updated(x, checked(indices, range(x.shape[0])), updates, rule)


def _by_coordinates(x: Tensor, indices: Tensor, updates: Tensor, rule: str) -> Tensor:
    return reshape(updated(*nd_rows(x, as_indices(indices)), updates, rule), x.shape)


def _scatter(name: str) -> Callable[..., Tensor]:
    """The op of that name, which says how it finds places, whether it writes to `x`, and by which rule."""
    family, rule = name.rsplit("_", 1)

    def function(x: Tensor, indices: Tensor, updates: Tensor, use_locking: bool = False) -> Tensor:
        result = (_by_rows if family == "scatter" else _by_coordinates)(x, indices, updates, rule)
        if family != "tensor_scatter":
            write(x, read(result))
        return result

    return op_named(name, function)


# These write to rows of a Parameter.
scatter_update = _scatter("scatter_update")
scatter_add = _scatter("scatter_add")
scatter_sub = _scatter("scatter_sub")
scatter_mul = _scatter("scatter_mul")
scatter_div = _scatter("scatter_div")
scatter_min = _scatter("scatter_min")
scatter_max = _scatter("scatter_max")

# These write to a Parameter, at the coordinates that lie along the last axis of the indices.
scatter_nd_update = _scatter("scatter_nd_update")
scatter_nd_add = _scatter("scatter_nd_add")
scatter_nd_sub = _scatter("scatter_nd_sub")
scatter_nd_mul = _scatter("scatter_nd_mul")
scatter_nd_div = _scatter("scatter_nd_div")
scatter_nd_min = _scatter("scatter_nd_min")
scatter_nd_max = _scatter("scatter_nd_max")

# These take coordinates too, and give a new tensor.
tensor_scatter_update = _scatter("tensor_scatter_update")
tensor_scatter_add = _scatter("tensor_scatter_add")
tensor_scatter_sub = _scatter("tensor_scatter_sub")
tensor_scatter_mul = _scatter("tensor_scatter_mul")
tensor_scatter_div = _scatter("tensor_scatter_div")
tensor_scatter_min = _scatter("tensor_scatter_min")
tensor_scatter_max = _scatter("tensor_scatter_max")


@op
def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros, with the updates added at the given coordinates."""
    return tensor_scatter_add(zeros(shape, updates.dtype), indices, updates)


@op
def sparse_to_dense(indices: Tensor, values: Tensor, sparse_shape: Sequence[int]) -> Tensor:
    return tensor_scatter_update(zeros(sparse_shape, values.dtype), indices, values)


@op
def tensor_scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    """Each update goes where `gather_elements` would have read it."""
    one_of(reduction, "reduction", "none", "add", "mul")
    axis, updates = axis_of(axis, x.ndim), cast(updates, x.dtype)
    updates = cropped_to(updates, indices) if updates.ndim else broadcast_to(updates, indices.shape)
    operands = cropped_to(x, indices, axis), from_front(indices, x.shape[axis]), updates
    table, rows, updates = (movedim(operand, axis, -1) for operand in operands)
    corner = movedim(updated(table, rows, updates, reduction.replace("none", "update"), x.ndim - 1), -1, axis)
    for other, size in enumerate(corner.shape):
        if size < x.shape[other]:
            rest = part(x, other, size)
            for later in range(other + 1, x.ndim):
                rest = part(rest, later, 0, corner.shape[later])
            corner = cat([corner, rest], other)
    return corner


@op
def scatter(x: Tensor, axis: int, index: Tensor, src: Tensor) -> Tensor:
    return tensor_scatter_elements(x, index, src, axis)


def add_elements(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return tensor_scatter_elements(x, index, src, dim, "add")


def _segments(combine: Combine, x: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    count = int_of(num_segments, "num_segments", least=1)
    return lift(Scatter(count, combine=combine), as_tensor(x), as_indices(segment_ids))


def _extremes(combine: Combine, x: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    found = _segments(combine, x, segment_ids, num_segments)
    if not holds_floats(x):
        return found
    is_empty = _segments("max", ones_like(as_indices(segment_ids)), segment_ids, num_segments) < 1
    bound = largest_float(x) if combine == "min" else -largest_float(x)
    return where(reshape(is_empty, is_empty.shape + (1,) * (found.ndim - 1)), bound, found)


@op
def unsorted_segment_sum(x: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    """Row i sums the rows whose id is i. Rows with an id out of range are left out, as in the next two."""
    return _segments("sum", x, segment_ids, num_segments)


@op
def unsorted_segment_min(x: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    """An empty segment gets the largest finite number."""
    return _extremes("min", x, segment_ids, num_segments)


@op
def unsorted_segment_max(x: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    """An empty segment gets the lowest finite number."""
    return _extremes("max", x, segment_ids, num_segments)
