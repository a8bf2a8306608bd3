"""Order statistics, counts, norms and distances."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...common.dtype import Type, float32, int32, int64
from ...common.tensor import Tensor
from ...engine.capture.trees import leaves, map_leaves
from .._base import Axes, axes_of, axis_of, int_of, known, op, promote
from ._operands import require_ndim, widened
from .array import cat, expand_dims, stack
from .creation import ones, positions
from .elementwise import cast, clamp, holds_floats, where
from .indexing import checked, nonzero, pick_along
from .logic import isnan
from .reduction import amax, amin, mean, norm, std, sum, var
from .scattering import unsorted_segment_sum
from .slicing import part
from .sorting import argsort, searchsorted

__all__ = [
    "aminmax", "argwhere", "bincount", "bucketize", "cdist", "clip_by_norm", "cosine_similarity", "cummax",
    "cummin", "dist", "median", "nanmean", "nansum", "std_mean", "var_mean", "vector_norm",
]  # fmt: skip

Pair = tuple[Tensor, Tensor]
argwhere = nonzero


@op
def aminmax(x: Tensor, *, axis: int | None = 0, keepdims: bool = False) -> Pair:
    return amin(x, axis, keepdims), amax(x, axis, keepdims)


@op
def var_mean(x: Tensor, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Pair:
    return var(x, axis, ddof, keepdims), mean(x, axis, keepdims)


@op
def std_mean(x: Tensor, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Pair:
    return std(x, axis, ddof, keepdims), mean(x, axis, keepdims)


@op
def nansum(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: Type | None = None) -> Tensor:
    return sum(
        where(isnan(x), False, x), axis, keepdims, dtype=dtype or (int32 if x.dtype is int32 else None)
    )


@op
def nanmean(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: Type | None = None) -> Tensor:
    (x,) = promote(x, floating=True)
    return cast(nansum(widened(x), axis, keepdims) / sum(~isnan(x), axis, keepdims), dtype or x.dtype)


def at_rank(x: Tensor, rank: Tensor | int, axis: int, keepdims: bool) -> Pair:
    """The element that sorting would put at `rank`, and its position."""
    order = argsort(x, axis)
    place = part(order, axis, rank, rank + 1) if isinstance(rank, int) else pick_along(order, rank, axis)
    value, place = pick_along(x, place, axis), cast(place, int64)
    return (value, place) if keepdims else (value.squeeze(axis), place.squeeze(axis))


@op
def median(x: Tensor, axis: int = -1, keepdims: bool = False) -> Pair:
    """The lower of the middle elements, or NaN if there is one, and its position."""
    axis = axis_of(axis, x.ndim)
    last = x.shape[axis] - 1
    rank = where(isnan(x).any(axis, True), last, last // 2) if holds_floats(x) else last // 2
    return at_rank(x, rank, axis, keepdims)


def _running_best(x: Tensor, axis: int, beats: Callable[[Tensor, Tensor], Tensor]) -> Pair:
    """A scan that doubles its reach. Of equal elements the last wins, and NaN beats numbers."""
    axis, reach = axis_of(axis, x.ndim), 1
    places = positions(x.shape[axis], x.ndim - axis - 1, int64).broadcast_to(x.shape)
    while reach < x.shape[axis]:
        earlier, sources = (
            cat([part(z, axis, 0, reach), part(z, axis, 0, -reach)], axis) for z in (x, places)
        )
        stays = beats(x, earlier) | isnan(x)
        x, places, reach = where(stays, x, earlier), where(stays, places, sources), 2 * reach
    return x.copy(), places.copy()


@op
def cummax(x: Tensor, axis: int) -> Pair:
    """The greatest element so far, and its position."""
    return _running_best(x, axis, lambda own, other: own >= other)


@op
def cummin(x: Tensor, axis: int) -> Pair:
    """The least element so far, and its position, which is an int32 as in MindSpore."""
    values, places = _running_best(x, axis, lambda own, other: own <= other)
    return values, cast(places, int32)


@op
def bucketize(x: Tensor, boundaries: Tensor | Sequence[float], *, right: bool = False) -> Tensor:
    return searchsorted(Tensor(boundaries), x, out_int32=True, right=right)


def bin_sums(x: Tensor, weights: Tensor, least: int) -> Tensor:
    require_ndim("input", x, 1)
    bins = max(int_of(least, "minlength", least=0), int(known(x).max(initial=-1)) + 1)
    return unsorted_segment_sum(weights, checked(x, range(bins)), max(bins, 1))[:bins]


@op
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer occurs, in float32. The result's length depends on the data."""
    return bin_sums(x, ones(x.shape, float32) if weights is None else weights, minlength)


@op
def vector_norm(
    x: Tensor, ord: float = 2, axis: Axes = None, keepdims: bool = False, *, dtype: Type | None = None
) -> Tensor:
    """The norm of the elements along any number of axes, as one vector."""
    axes = axes_of(axis, x.ndim)
    if ord == 2 or not axes:
        return norm(x, None, axes, keepdims, dtype=dtype)
    kept = [size for place, size in enumerate(x.shape) if place not in axes]
    vectors = x.movedim(axes, range(-len(axes), 0)).reshape(*kept, math.prod(x.shape[each] for each in axes))
    ones_kept = [1 if place in axes else size for place, size in enumerate(x.shape)]
    return norm(vectors, ord, -1, dtype=dtype).reshape(ones_kept if keepdims else kept)


@op
def dist(x: Tensor, y: Tensor, p: float = 2) -> Tensor:
    return vector_norm(x - y, p)


@op
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The distance of each row of `x1` from each row of `x2`."""
    return vector_norm(expand_dims(x1, -2) - expand_dims(x2, -3), p, -1)


@op
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = promote(x1, x2, floating=True)
    shape = (x1 * x2).shape
    first, second = (
        x / clamp(norm(x, 2, dim, True), eps) for x in (widened(z).expand(shape) for z in (x1, x2))
    )
    return cast(sum(first * second, dim), x1.dtype)


@op
def clip_by_norm(x: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False) -> Any:
    """Scale tensors alike, so that the norm of all their elements together is at most `max_norm`."""
    total = vector_norm(stack([vector_norm(widened(leaf), norm_type) for leaf in leaves(x)]), norm_type)
    if error_if_nonfinite and not math.isfinite(known(total)):
        raise RuntimeError(f"For 'clip_by_norm', the total norm is {total}, so it can't be clipped")
    scale = clamp(max_norm / (total + 1e-6), None, 1)
    return map_leaves(lambda leaf: cast(leaf * scale, leaf.dtype), tuple(x) if isinstance(x, list) else x)
