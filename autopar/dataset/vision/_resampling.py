"""Resizing and warping arrays as OpenCV does: pixel centers at halves, no antialiasing, and its cubic kernel."""

import functools

import numpy as np

from ._images import Color, Image, by_pillow, color_for, height_and_width, is_pil, like, pillow
from .utils import Inter

Taps = tuple[np.ndarray, np.ndarray]
"""For each tap and each output, the input's index and its weight."""

_PILLOWS = {
    Inter.NEAREST: "NEAREST",
    Inter.ANTIALIAS: "LANCZOS",
    Inter.BILINEAR: "BILINEAR",
    Inter.BICUBIC: "BICUBIC",
    Inter.AREA: "BOX",
    Inter.PILCUBIC: "BICUBIC",
}
_CUBIC = -0.75
_ONE = 2048
"""The unit of bilinear weights for uint8."""
_STRIP = 40_000
"""How many elements are resized at once, so that they stay in the cache."""
_SUBPIXELS = 32
"""A warp's positions are multiples of one over this."""


def pillows(mode: Inter) -> int:
    return pillow().Image.Resampling[_PILLOWS[mode]]


def _taps(positions: np.ndarray, mode: Inter) -> Taps:
    left = np.floor(positions)
    offsets = (np.arange(-1, 3) if mode == Inter.BICUBIC else np.arange(2)).reshape(-1, *[1] * positions.ndim)
    far = np.abs(positions - left - offsets).astype(np.float32)
    if mode == Inter.BICUBIC:
        inner = ((_CUBIC + 2) * far - (_CUBIC + 3)) * far * far + 1
        weights = np.where(far <= 1, inner, _CUBIC * (((far - 5) * far + 8) * far - 4))
    else:
        weights = 1 - far
    return left.astype(np.intp) + offsets, weights


@functools.lru_cache(maxsize=1024)
def _axis_taps(old: int, new: int, mode: Inter, shrinks: bool) -> Taps:
    scale, outputs = 1 / (new / old), np.arange(new)
    if mode == Inter.AREA and shrinks:
        indices = (outputs * scale).astype(np.intp) + np.arange(int(scale) + 2)[:, None]
        overlaps = np.minimum(indices + 1, (outputs + 1) * scale) - np.maximum(indices, outputs * scale)
        weights = (overlaps.clip(0) / scale).astype(np.float32)
    elif mode == Inter.AREA:
        left = np.floor(outputs * scale)
        indices, weights = _taps(left + (outputs + 1 - (left + 1) * (new / old)).clip(0) % 1, Inter.BILINEAR)
    else:
        indices, weights = _taps((outputs + 0.5) * scale - 0.5, mode)
    return indices.clip(0, old - 1), weights


def resized(image: Image, size: tuple[int, int], mode: Inter) -> Image:
    (height, width), (new_height, new_width) = height_and_width(image), size
    if is_pil(image) or mode in (Inter.ANTIALIAS, Inter.PILCUBIC):
        if not is_pil(image) and image.ndim == 3 and image.dtype != np.uint8:  # PIL's floats have one channel
            return np.stack([resized(plane, size, mode) for plane in np.moveaxis(image, 2, 0)], 2)
        return by_pillow(lambda each: each.resize(size[::-1], pillows(mode)), image)
    if (height, width) == size:
        return image.copy()
    if mode == Inter.NEAREST:
        for axis, new in enumerate(size):
            image = image.take((np.arange(new) * (1 / (new / image.shape[axis]))).astype(np.intp), axis)
        return image
    shrinks = new_height <= height and new_width <= width
    rows, down = _axis_taps(height, new_height, mode, shrinks)
    columns, across = _axis_taps(width, new_width, mode, shrinks)
    if is_fixed_point := image.dtype == np.uint8 and len(rows) == 2:
        across, down = (np.rint(weights * _ONE).astype(np.int32) for weights in (across, down))
    pixels, channels = np.atleast_3d(image), image[0, 0].size
    # A weight for each channel, since NumPy is slow to broadcast along a last dimension of 3.
    across, down = across[..., None].repeat(channels, 2), down[..., None, None]
    result = np.empty((*size, channels), image.dtype)
    step = max(_STRIP // (new_width * channels), 1)
    for strip in (slice(top, top + step) for top in range(0, new_height, step)):
        taps, weights = rows[:, strip], down[:, strip]
        if taps[-1, -1] - taps[0, 0] < taps.size:
            needed, places = pixels[taps[0, 0] : taps[-1, -1] + 1], taps - taps[0, 0]
        else:
            needed, places = pixels[taps.ravel()], np.arange(taps.size).reshape(taps.shape)
        wide = _weighted(needed, columns, across, 1)
        result[strip] = (
            _fixed_point(wide, places, weights)
            if is_fixed_point
            else like(_weighted(wide, places, weights, 0), image)
        )
    return result.reshape(size + image.shape[2:])


def _fixed_point(wide: np.ndarray, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The second pass of a bilinear resize, which drops bits where OpenCV does."""
    wide >>= 4
    terms = wide.take(places, 0)
    terms *= weights
    terms >>= 16
    return (terms[0] + terms[1] + 2) >> 2


def _weighted(values: np.ndarray, indices: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    total = values.take(indices[0], axis) * weights[0]
    for index, weight in zip(indices[1:], weights[1:], strict=True):
        total += values.take(index, axis) * weight
    return total


def warped(
    image: np.ndarray, inverse: np.ndarray, size: tuple[int, int], mode: Inter, fill: Color
) -> np.ndarray:
    """The image of this `size` whose pixel (x, y) is the old one's at `inverse @ (x, y, 1)`."""
    height, width = image.shape[:2]
    framed = np.full((height + 2, width + 2, *image.shape[2:]), color_for(image, fill), image.dtype)
    framed[1:-1, 1:-1] = image
    flat = framed.reshape((height + 2) * (width + 2), -1)
    x, y = (
        row[0] * np.arange(size[1]) + row[1] * np.arange(size[0])[:, None] + row[2] for row in inverse[:2]
    )

    def pixels(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return flat.take((rows.clip(-1, height) + 1) * (width + 2) + columns.clip(-1, width) + 1, 0)

    if mode == Inter.NEAREST:
        result = pixels(*(np.floor(each + 0.5 + 2**-11).astype(np.intp) for each in (y, x)))
    else:
        mode = Inter.BILINEAR if mode in (Inter.BILINEAR, Inter.AREA) else Inter.BICUBIC
        down, across = (_taps(np.rint(each * _SUBPIXELS) / _SUBPIXELS, mode) for each in (y, x))
        terms = (
            pixels(rows, columns) * (first * second)[..., None]
            for rows, first in zip(*down, strict=True)
            for columns, second in zip(*across, strict=True)
        )
        result = like(functools.reduce(np.add, terms), image)
    return result.reshape(size + image.shape[2:])


def filtered(image: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """The floats of a separable filter, with the image reflected at its edges."""
    for axis, kernel in enumerate((down, across)):
        length = image.shape[axis]
        reflected = np.pad(np.arange(length), len(kernel) // 2, "reflect")
        indices = np.lib.stride_tricks.sliding_window_view(reflected, length)
        image = _weighted(image, indices, kernel.astype(np.float32), axis)
    return image
