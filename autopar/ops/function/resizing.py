"""Resizing images, one axis at a time, by positions that are known when the graph is built."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import op, promote
from .._settings import choice, per_axis
from ._operands import require_ndim, widened
from ._resampling import Taps, at_places, picked, resampled, with_gradient_of
from ._spatial import along
from .pooling import bin_means

__all__ = ["interpolate", "resize_bilinear", "resize_nearest_neighbor"]

_TAPS = np.arange(-1, 3)[:, None]


def _positions(
    length: int, count: int, align_corners: bool, half_pixel: bool, scale: Any = None
) -> np.ndarray:
    """Where in an axis of `length` each of `count` new elements lies."""
    steps = np.arange(count)
    if align_corners:
        return steps * (length - 1) / max(1, count - 1)
    shifted = steps + 0.5 * half_pixel
    return (shifted / scale if scale else shifted * length / count) - 0.5 * half_pixel


def _places(positions: np.ndarray, length: int) -> np.ndarray:
    return np.clip(np.floor(positions), 0, length - 1).astype(int)


def _linear(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    places, share = _places(np.stack([positions, np.ceil(positions)]), x.shape[axis]), positions % 1
    low, high = (at_places(x, axis, each) for each in places)
    blend = low + (high - low) * along(share, axis, x)  # Unlike a weighted sum, it keeps a constant exactly.
    return with_gradient_of(Taps(places, np.stack([1 - share, share])), x, axis, blend)


def _keys_weights(positions: np.ndarray, a: float) -> np.ndarray:
    """The weights of the four elements around each position, by Keys' cubic kernel."""
    distances = np.abs(np.rint(positions % 1 * 1024) / 1024 - _TAPS)  # MindSpore has a table of 1024
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distances), a * np.polyval([1, -5, 8, -4], distances)
    return np.where(distances <= 1, near, far)


def _blended(x: Tensor, axis: int, positions: np.ndarray, weights: np.ndarray) -> Tensor:
    return resampled(x, axis, Taps(_places(np.floor(positions) + _TAPS, x.shape[axis]), weights))


def _cubic(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    """MindSpore's kernel for aligned corners, which repeats the edge."""
    return _blended(x, axis, positions, _keys_weights(positions, -0.75))


def _half_pixel_cubic(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    """MindSpore's kernel for half-pixel centres, which leaves out what lies past the edge."""
    places = np.floor(positions) + _TAPS
    weights = _keys_weights(positions, -0.5) * ((places >= 0) & (places < x.shape[axis]))
    return _blended(x, axis, positions, weights / weights.sum(0))


def _resized(
    x: Tensor,
    sizes: Sequence[int],
    sample: Callable[[Tensor, int, np.ndarray], Tensor] | None,
    align_corners: bool,
    half_pixel: bool,
    scales: Sequence[float] = (),
) -> Tensor:
    """Without a function to `sample` with, each new element is the nearest old one."""
    if align_corners and half_pixel:
        raise ValueError("'align_corners' and 'half_pixel_centers' can't both be True")
    positions = {
        axis: _positions(
            x.shape[axis], count, align_corners, half_pixel, scales[axis - 2] if scales else None
        )
        for axis, count in enumerate(sizes, 2)
    }
    if not sample:
        rounding = 0.5 if align_corners or half_pixel else 0
        return picked(x, {axis: _places(at + rounding, x.shape[axis]) for axis, at in positions.items()})
    (x,) = promote(x, floating=True)
    y = widened(x)
    for axis, at in reversed(positions.items()):
        y = sample(y, axis, at)
    return y.astype(x.dtype)


@op
def resize_nearest_neighbor(
    x: Tensor, size: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    require_ndim("x", x, 4)
    return _resized(x, per_axis("size", size, 2), None, align_corners, half_pixel_centers)


@op
def resize_bilinear(
    x: Tensor, size: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """With neither flag, new pixel `i` lies at `i * old / new`; `interpolate` has half-pixel centres."""
    require_ndim("x", x, 4)
    return _resized(x, per_axis("size", size, 2), _linear, align_corners, half_pixel_centers)


_RANKS = {"linear": [1], "bilinear": [2], "bicubic": [2], "trilinear": [3]}
_SAMPLERS = {"nearest": None, "nearest-exact": None, "bicubic": _cubic}


@op
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the axes after the first two, to `size` or by `scale_factor`. `mode` is "nearest", "nearest-exact",
    "area", "linear", "bilinear", "trilinear" or "bicubic"."""
    mode = choice("mode", mode, ["nearest", "nearest-exact", "area", *_RANKS])
    require_ndim("input", input, *(rank + 2 for rank in _RANKS.get(mode, [1, 2, 3])))
    if (size is None) == (scale_factor is None):
        raise ValueError("give either 'size' or 'scale_factor'")
    if align_corners is not None and mode not in _RANKS:
        raise ValueError(f"'align_corners' is for the modes {list(_RANKS)}, but the mode is {mode!r}")
    lengths, scales = input.shape[2:], []
    if size is None:
        scales = (
            list(scale_factor) if isinstance(scale_factor, tuple | list) else [scale_factor] * len(lengths)
        )
        if len(scales) != len(lengths):
            raise ShapeError(f"'scale_factor' {scale_factor} doesn't fit shape {input.shape}")
        size = [math.floor(length * scale) for length, scale in zip(lengths, scales, strict=True)]
    sizes = per_axis("size", size, len(lengths))
    if mode == "area":
        return bin_means(input, sizes)
    half_pixel, scales = mode != "nearest" and not align_corners, [] if recompute_scale_factor else scales
    sample = _half_pixel_cubic if mode == "bicubic" and half_pixel else _SAMPLERS.get(mode, _linear)
    return _resized(input, sizes, sample, bool(align_corners), half_pixel, scales)
