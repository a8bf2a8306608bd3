"""Pooling. It runs along one axis at a time, as elementwise ops on strided slices, which fuse."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...common.dtype import float_type, int64
from ...common.tensor import Tensor
from ...engine.ir.primitives.markers import OwnGradient
from ...engine.ir.primitives.windows import Window
from .._base import lift, op, op_named
from .._settings import per_axis
from ._maxima import greatest_along, greatest_among
from ._operands import require_ndim, widened
from ._resampling import NOWHERE, Taps, picked, resampled
from ._spatial import Slide, margins, slides
from .array import broadcast_to, expand_dims, squeeze
from .creation import arange
from .elementwise import first_maximum, where
from .reduction import sum

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]

FindTaps = Callable[[Tensor, Any], list[Tensor]]
"""`(x, fill)` to what the windows along one axis find at each of their places."""


def _require_floats(x: Tensor) -> None:
    if x.dtype not in float_type:
        raise TypeError(f"the input should hold floats, but holds {x.dtype}")


def _greatest_with_indices(x: Tensor, axes: Sequence[FindTaps]) -> tuple[Tensor, Tensor]:
    """The last axis goes first, so that a tie goes to the first element in row-major order."""
    places = broadcast_to(arange(math.prod(x.shape[2:]), dtype=int64).reshape(x.shape[2:]), x.shape)
    for taps in reversed(axes):
        (x, places), *others = zip(taps(x, -math.inf), taps(places, -1), strict=True)
        for other, other_places in others:
            places = where((other > x) | (other != other) | (places < 0), other_places, places)
            x = first_maximum(x, other)
    return x, places


def window_maxima(x: Tensor, ways: Sequence[Slide], return_indices: bool = False) -> Any:
    _require_floats(x)
    if return_indices:
        return _greatest_with_indices(x, [way.taps for way in ways])
    return functools.reduce(greatest_along, reversed(ways), x)


def _sums_along(x: Tensor, way: Slide) -> Tensor:
    transpose = OwnGradient(1, lambda _, __, cotangents: [way.overlap_added(lambda _, x: x, *cotangents)])
    return lift(transpose, x, functools.reduce(operator.add, way.taps(x)))


def window_sums(x: Tensor, ways: Sequence[Slide]) -> Tensor:
    for way in ways:
        is_global = way.window.size == way.window.length and way.window.size > 1
        x = sum(x, way.axis, True) if is_global else _sums_along(x, way)
    return x


def window_means(
    x: Tensor, ways: Sequence[Slide], counted_padding: Any = 0, divisor: int | None = 0
) -> Tensor:
    """Padding adds to the count only as far as `counted_padding` reaches."""
    _require_floats(x)
    sides, counts = margins("padding", counted_padding, len(ways)), np.ones(())
    for way, before, after in zip(ways, sides[::2], sides[1::2], strict=True):
        places = np.array(way.window.taps)
        inside = ((places >= way.inside.start - before) & (places < way.inside.stop + after)).sum(0)
        counts = np.multiply.outer(counts, inside[:1] if len(set(inside)) == 1 else inside)
    sums = window_sums(widened(x), ways)
    return (sums / (divisor or Tensor(counts, sums.dtype))).astype(x.dtype)


def batched(rank: int, function: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Apply a function of images to one that may lack the batch axis."""
    require_ndim("input", x, rank + 1, rank + 2)
    if x.ndim == rank + 2:
        return function(x)
    result = function(expand_dims(x, 0))
    return tuple(squeeze(item, 0) for item in result) if isinstance(result, tuple) else squeeze(result, 0)


@op
def max_pool1d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    return_indices: bool = False,
    ceil_mode: bool = False,
) -> Any:
    return _max_pool(1, x, kernel_size, stride or kernel_size, padding, dilation, ceil_mode, return_indices)


@op
def max_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    return_indices: bool = False,
    ceil_mode: bool = False,
) -> Any:
    """The stride defaults to the window's size. The indices count within each channel's plane."""
    return _max_pool(2, x, kernel_size, stride or kernel_size, padding, dilation, ceil_mode, return_indices)


@op
def max_pool3d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    return _max_pool(3, x, kernel_size, stride or kernel_size, padding, dilation, ceil_mode, return_indices)


def _max_pool(
    rank: int, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, indices: bool
) -> Any:
    def pool(x: Tensor) -> Any:
        return window_maxima(
            x, slides(x.shape[2:], size, stride, "pad", padding, dilation, ceil_mode), indices
        )

    return batched(rank, pool, x)


def _avg_pool(rank: int) -> Any:
    def avg_pool(
        input_x: Tensor,
        kernel_size: Any = 1,
        stride: Any = 1,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = 0,
    ) -> Tensor:
        """The mean of each window. The stride defaults to 1."""

        def pool(x: Tensor) -> Tensor:
            ways = slides(x.shape[2:], kernel_size, stride, "pad", padding, 1, ceil_mode)
            return window_means(x, ways, padding if count_include_pad else 0, divisor_override)

        return batched(rank, pool, input_x)

    return op_named(f"avg_pool{rank}d", avg_pool)


def _bins(x: Tensor, output_size: Any) -> dict[int, np.ndarray]:
    """For each axis, the places `[tap, bin]`, where a short bin repeats its last. A size of None keeps the axis."""
    lengths = x.shape[2:]
    if isinstance(output_size, tuple | list) and len(output_size) == len(lengths):
        output_size = [own if size is None else size for size, own in zip(output_size, lengths, strict=True)]
    found = {}
    for axis, count in enumerate(per_axis("output_size", output_size, len(lengths)), 2):
        edges = np.arange(count + 1) * x.shape[axis]
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        found[axis] = np.minimum(starts + np.arange(max(stops - starts))[:, None], stops - 1)
    return found


def _bin_maxima(x: Tensor, output_size: Any, return_indices: bool) -> Any:
    def taps(axis: int, places: np.ndarray, x: Tensor, fill: Any) -> list[Tensor]:
        return [picked(x, {axis: each}) for each in places]

    _require_floats(x)
    bins = _bins(x, output_size)
    if return_indices:
        return _greatest_with_indices(x, [functools.partial(taps, *each) for each in bins.items()])
    for axis, places in reversed(bins.items()):
        size, length = len(places), x.shape[axis]
        if places.size == length:
            x = greatest_along(x, Slide(axis, Window(length, size, size), range(length)))
        else:
            x = greatest_among(x, axis, places)
    return x


def bin_means(x: Tensor, output_size: Any) -> Tensor:
    _require_floats(x)
    y, bins = widened(x), _bins(x, output_size)
    if whole := [axis for axis, places in bins.items() if places.shape[1] == 1]:
        y = sum(y, whole, True) / math.prod(x.shape[axis] for axis in whole)
    for axis, places in bins.items():
        if axis not in whole:
            is_new = np.diff(places, axis=0, prepend=NOWHERE) > 0
            y = resampled(y, axis, Taps(np.where(is_new, places, NOWHERE), 1 / is_new.sum(0)))
    return y.astype(x.dtype)


def _adaptive_avg_pool(rank: int) -> Any:
    def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
        """The means of `output_size` bins that cover the input, overlapping where they must."""
        return batched(rank, lambda x: bin_means(x, output_size), input)

    return op_named(f"adaptive_avg_pool{rank}d", adaptive_avg_pool)


def _adaptive_max_pool(rank: int) -> Any:
    def adaptive_max_pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        """The maxima of `output_size` bins that cover the input, overlapping where they must."""

        return batched(rank, lambda x: _bin_maxima(x, output_size, return_indices), input)

    return op_named(f"adaptive_max_pool{rank}d", adaptive_max_pool)


avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
