"""Sampling an image on a grid of positions from -1 to 1, as in spatial transformer networks."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...common.dtype import int64
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import ints_of, op, promote
from .._settings import choice
from ..gradients import stop_gradient
from ._operands import require_ndim, widened
from .array import expand_dims, meshgrid, stack
from .creation import arange, ones_like
from .elementwise import clamp, floor, mul, round, where
from .indexing import pick
from .linear import einsum

__all__ = ["affine_grid", "grid_sample"]


def _pixel_position(position: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    start, span = (0.0, length - 1) if align_corners else (-0.5, length)
    distance = (position + 1) * (span / 2)
    if padding_mode == "reflection" and span:
        distance = span - abs(distance % (2 * span) - span)
    return clamp(start + distance, *((-2, length + 1) if padding_mode == "zeros" else (0, length - 1)))


@op
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """An image or a volume at the positions `(x, y)` or `(x, y, z)` along the grid's last axis. `mode` is
    "bilinear" or "nearest"; `padding_mode` "zeros", "border" or "reflection"."""
    mode = choice("mode", mode, ("bilinear", "nearest"))
    padding_mode = choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_ndim("input", input, 4, 5)
    batch, channels, *lengths = input.shape
    if (grid.ndim, len(grid), grid.shape[-1]) != (input.ndim, batch, len(lengths)):
        raise ShapeError(f"a grid of shape {grid.shape} doesn't fit an input of shape {input.shape}")
    (input,) = promote(input, floating=True)
    table = widened(input).reshape(batch, channels, math.prod(lengths)).swapaxes(1, 2)
    taps = []  # for each axis: the neighbours' offsets in the table, and their weights
    for axis, length in enumerate(lengths):
        at = _pixel_position(widened(grid)[..., -1 - axis], length, padding_mode, bool(align_corners))
        first = (round if mode == "nearest" else floor)(stop_gradient(at))
        near = (
            [(first, ones_like(at))]
            if mode == "nearest"
            else [(first, 1 + first - at), (first + 1, at - first)]
        )
        stride = math.prod(lengths[axis + 1 :])
        taps.append(
            [(place.astype(int64) * stride, (place >= 0) & (place < length), share) for place, share in near]
        )
    total: Any = 0
    for corner in itertools.product(*taps):
        offsets, inside, shares = zip(*corner, strict=True)
        rows = where(functools.reduce(Tensor.__and__, inside), sum(offsets), -1)  # -1 picks zeros
        total = total + pick(table, rows, 1, 1) * expand_dims(functools.reduce(mul, shares), -1)
    return Tensor(total, input.dtype).movedim(-1, 1)


@op
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """The grid for `grid_sample` of matrices `[batch, 2, 3]` or `[batch, 3, 4]`, for a result of shape `size`."""
    batch, _, *lengths = ints_of(size, "size", least=1)
    if theta.shape != (batch, len(lengths), len(lengths) + 1):
        raise ShapeError(f"'theta' of shape {theta.shape} doesn't fit the size {tuple(size)}")
    lines = [(2 * arange(n, dtype=theta.dtype) + 1 - n) / max(n - bool(align_corners), 1) for n in lengths]
    coordinates = meshgrid(*lines, indexing="ij")[::-1]
    return einsum("...k,njk->n...j", stack([*coordinates, ones_like(coordinates[0])], -1), theta)
