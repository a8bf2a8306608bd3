"""Functions that combine elements along axes."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

from ...common.dtype import Type, bool_, float32, float64, int32, int64, uint64
from ...common.tensor import Tensor
from ...engine.capture.trees import leaves, map_leaves
from ...engine.ir.factors import Combine
from ...engine.ir.primitives.markers import StopGradient
from ...engine.ir.primitives.reduction import CumulativeSum, reduce
from ...engine.ir.types import ShapeError
from .._base import Axes, Operand, as_tensor, axes_of, axis_of, ints_of, lift, op, promote
from . import elementwise
from ._operands import widened
from .array import cat, ravel, reshape
from .creation import ones, ones_like, positions, zeros_like
from .elementwise import cast, clamp, exp, holds_floats, log, maximum, minimum, sqrt, square
from .indexing import pick_along
from .logic import isfinite, isnan
from .slicing import diagonal, flip, part

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "clip_by_global_norm", "clip_by_value", "count_nonzero",
    "cumprod", "cumsum", "equal_count", "logsumexp", "max", "mean", "min", "norm", "prod", "std", "sum",
    "trace", "var",
]  # fmt: skip


def _reduce(combine: Combine, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    if not isinstance(keepdims, bool):
        raise TypeError(f"'keepdims' should be bool, but got {keepdims!r}")
    x = as_tensor(x)
    return lift(reduce, combine, x, axes_of(axis, x.ndim), keepdims)


def _without(kept: Tensor, axes: Sequence[int]) -> Tensor:
    return reshape(kept, [size for axis, size in enumerate(kept.shape) if axis not in axes])


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[place] for place in axes_of(axis, x.ndim))


def _countable(x: Tensor, dtype: Type | None) -> Tensor:
    """The operand of a sum or a product, in the result's dtype: by default 64 bits for integers."""
    x = as_tensor(x)
    return cast(x, dtype or (x.dtype if holds_floats(x) or x.dtype is uint64 else int64))


@op
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: Type | None = None) -> Tensor:
    """Of integers it is an int64."""
    x = _countable(x, dtype)
    return cast(_reduce("sum", widened(x), axis, keepdims), x.dtype)


@op
def mean(x: Tensor, axis: Axes = None, keep_dims: bool = False, *, dtype: Type | None = None) -> Tensor:
    """Of integers it is a float32."""
    x = as_tensor(x)
    wide = widened(x) if holds_floats(x) and dtype is not float64 else cast(x, float64)
    dtype = dtype or (x.dtype if holds_floats(x) else float32)
    return cast(sum(wide, axis, keep_dims) / _count(x, axis), dtype)


@op
def prod(x: Tensor, axis: Axes = None, keep_dims: bool = False, dtype: Type | None = None) -> Tensor:
    given = _countable(x, dtype)
    x, axes = widened(given), axes_of(axis, given.ndim)
    if not x.size:
        x = ones([1 if place in axes else size for place, size in enumerate(x.shape)], x.dtype)
    # A tree of products, whose gradients need no division, and so are right at zeros.
    for place in axes:
        while (size := x.shape[place]) > 1:
            half = size // 2
            pairs = part(x, place, 0, half) * part(x, place, half, 2 * half)
            x = cat([pairs, part(x, place, -1)], place) if size % 2 else pairs
    return cast(x if keep_dims else _without(x, axes), given.dtype)


def _selected(x: Tensor, initial: Any, where: Any) -> Tensor:
    if where is None or where is True:
        return x
    if initial is None:
        raise ValueError("'where' needs 'initial', the result where it leaves no element")
    return elementwise.where(where, x, initial)


def _extreme(combine: Combine, x: Tensor, axis: Axes, keepdims: bool, initial: Any, where: Any) -> Tensor:
    x = _selected(x, initial, where)
    if initial is None and not _count(as_tensor(x), axis):
        raise ShapeError(f"shape {x.shape} has no elements to choose from")
    found = _reduce(combine, x, axis, keepdims)
    return found if initial is None else (maximum if combine == "max" else minimum)(found, initial)


@op
def amax(
    x: Tensor, axis: Axes = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    """Equal maxima share the gradient."""
    return _extreme("max", x, axis, keepdims, initial, where)


@op
def amin(
    x: Tensor, axis: Axes = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Tensor:
    return _extreme("min", x, axis, keepdims, initial, where)


@op
def all(x: Tensor, axis: Axes = None, keep_dims: bool = False) -> Tensor:
    return _reduce("min", cast(x, bool_), axis, keep_dims)


@op
def any(x: Tensor, axis: Axes = None, keep_dims: bool = False) -> Tensor:
    return _reduce("max", cast(x, bool_), axis, keep_dims)


@op
def count_nonzero(x: Tensor, axis: Axes = (), keep_dims: bool = False, dtype: Type = int32) -> Tensor:
    return cast(sum(x != 0, axis, keep_dims), dtype)


@op
def equal_count(x: Tensor, y: Tensor) -> Tensor:
    """How many elements are equal, with shape (1,) and the operands' dtype."""
    if x.shape != y.shape:
        raise ShapeError(f"shapes {x.shape} and {y.shape} should be the same")
    return reshape(count_nonzero(x == y, dtype=x.dtype), (1,))


def _first_extreme(combine: Combine, x: Tensor, axis: int | None, keepdims: bool) -> tuple[Tensor, Tensor]:
    """Its value and its position. NaN counts as the extreme."""
    if axis is None or not x.ndim:
        value, position = _first_extreme(combine, ravel(x), 0, False)
        shape = (1,) * x.ndim if keepdims else ()
        return reshape(value, shape), reshape(position, shape)
    axis = axis_of(axis, x.ndim)
    is_best = (x == _extreme(combine, x, axis, True, None, None)) | isnan(x)
    position = amin(
        elementwise.where(is_best, positions(x.shape[axis], x.ndim - axis - 1), x.shape[axis]), axis, True
    )
    value = pick_along(x, position, axis)
    position = cast(position, int64)
    return (value, position) if keepdims else (_without(value, [axis]), _without(position, [axis]))


def _bounded_extreme(
    combine: Combine, x: Tensor, axis: int | None, keepdims: bool, initial: Any, where: Any
) -> tuple[Tensor, Tensor]:
    x = _selected(x, initial, where)
    if initial is not None:
        x = clamp(x, initial, None) if combine == "max" else clamp(x, None, initial)
    return _first_extreme(combine, x, axis, keepdims)


@op
def max(
    x: Tensor, axis: int | None = None, keepdims: bool = False, *, initial: Any = None, where: Any = None
) -> tuple[Tensor, Tensor]:
    """The first maximum, which takes all of the gradient, and its position."""
    return _bounded_extreme("max", x, axis, keepdims, initial, where)


@op
def min(
    x: Tensor, axis: int | None = None, keepdims: bool = False, *, initial: Any = None, where: Any = None
) -> tuple[Tensor, Tensor]:
    """The first minimum, which takes all of the gradient, and its position."""
    return _bounded_extreme("min", x, axis, keepdims, initial, where)


@op
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return max(x, axis, keepdims)[1]


@op
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """An int32, unlike `argmax`, as in MindSpore."""
    return cast(min(x, axis, keepdims)[1], int32)


@op
def var(x: Tensor, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The divisor is the number of elements less `ddof`."""
    (x,) = promote(x, floating=True)
    wide = widened(x)
    squares = sum(square(wide - mean(wide, axis, True)), axis, keepdims)
    return cast(squares / builtins.max(_count(x, axis) - ddof, 0), x.dtype)


@op
def std(x: Tensor, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    (x,) = promote(x, floating=True)
    return cast(_root(var(widened(x), axis, ddof, keepdims), 2), x.dtype)


@op
def logsumexp(x: Tensor, axis: Axes, keepdims: bool = False) -> Tensor:
    (x,) = promote(x, floating=True)
    top = lift(StopGradient(), amax(x, axis, True))
    shift = elementwise.where(isfinite(top), top, 0)
    terms = exp(x - shift)
    kept = cast(log(sum(widened(terms), axis, True)) + shift, terms.dtype)
    return kept if keepdims else _without(kept, axes_of(axis, x.ndim))


def _root(total: Tensor, degree: float) -> Tensor:
    """Its gradient at zero is zero, and not NaN."""
    safe = elementwise.where(total == 0, 1, total)
    return elementwise.where(total == 0, 0, sqrt(safe) if degree == 2 else safe ** (1 / degree))


@op
def norm(
    x: Tensor,
    ord: float | str | None = None,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: Type | None = None,
) -> Tensor:
    """NumPy's `linalg.norm`, without the norms that need singular values."""
    (x,) = promote(x if dtype is None else cast(x, dtype), floating=True)
    axes = [axis_of(axis, x.ndim) for axis in (range(x.ndim) if dim is None else ints_of(dim, "dim"))]
    sizes = abs(widened(x))
    if ord is None or (ord, len(axes)) in (("fro", 2), (2, 1)):
        kept = _root(sum(square(widened(x)), axes, True), 2)
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        summed, compared = axes if ord in (1, -1) else axes[::-1]
        kept = (amax if float(ord) > 0 else amin)(sum(sizes, summed, True), compared, True)
    elif len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"there is no norm of order {ord!r} over {len(axes)} axes here")
    elif math.isinf(ord):
        kept = (amax if ord > 0 else amin)(sizes, axes, True)
    elif ord == 0:
        kept = sum(x != 0, axes, True)
    else:
        kept = _root(sum(_root(sizes, 1 / ord) if 0 < ord < 1 else sizes**ord, axes, True), ord)
    return cast(kept if keepdim else _without(kept, axes), x.dtype)


@op
def trace(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Type | None = None) -> Tensor:
    """Unlike the method, it keeps int32."""
    return sum(diagonal(x, offset, axis1, axis2), -1, dtype=dtype or (int32 if x.dtype is int32 else None))


@op
def cumsum(
    x: Tensor,
    axis: int | None = None,
    dtype: Type | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    """With `exclusive` an element doesn't count in its own sum, and with `reverse` sums run from the end."""
    x, axis = (ravel(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    dtype = dtype or (x.dtype if holds_floats(x) or x.itemsize >= 4 else int32)
    if reverse:
        return flip(cumsum(flip(x, axis), axis, dtype, exclusive=exclusive), axis)
    if exclusive:
        x = cat([zeros_like(part(x, axis, 0, 1)), part(x, axis, 0, -1)], axis)
    return lift(CumulativeSum(axis), _countable(x, dtype))


@op
def cumprod(x: Tensor, dim: int, dtype: Type | None = None) -> Tensor:
    given = _countable(x, dtype)
    x, axis, reach = widened(given), axis_of(dim, x.ndim), 1
    while reach < x.shape[axis]:
        x = x * cat([ones_like(part(x, axis, 0, reach)), part(x, axis, 0, -reach)], axis)
        reach *= 2
    return cast(x, given.dtype)


@op
def clip_by_value(
    x: Any, clip_value_min: Operand | None = None, clip_value_max: Operand | None = None
) -> Any:
    """`clamp` a tensor, or each of several, in its own dtype. An element at a bound gets half the gradient."""
    if clip_value_min is None and clip_value_max is None:
        raise ValueError("give a lower bound, an upper bound or both")

    def clipped(leaf: Tensor) -> Tensor:
        raised = leaf if clip_value_min is None else maximum(leaf, clip_value_min)
        return cast(raised if clip_value_max is None else minimum(raised, clip_value_max), leaf.dtype)

    return map_leaves(clipped, x)


@op
def clip_by_global_norm(x: Any, clip_norm: float = 1.0, use_norm: None = None) -> Any:
    """Scale tensors alike, so that the norm of all their elements together is at most `clip_norm`."""
    if use_norm is not None:
        raise ValueError(f"'use_norm' should be None, but got {use_norm!r}")
    if not isinstance(clip_norm, Tensor) and clip_norm <= 0:
        raise ValueError(f"'clip_norm' should be positive, but got {clip_norm}")
    total = builtins.sum(sum(square(widened(promote(leaf, floating=True)[0]))) for leaf in leaves(x))
    scale = clip_norm / sqrt(maximum(total, clip_norm * clip_norm * 1.0))
    return map_leaves(lambda leaf: cast(leaf * scale, leaf.dtype), tuple(x) if isinstance(x, list) else x)
