"""Convolution and its gradients as implicit GEMMs over overlapping views, in a channels-last layout.

No window is copied out (im2col), and no padding is stored: the views reach past the image, and bounds on the K loops
leave out the terms that lie there.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ....ir.graph import constant
from ....ir.primitives.windows import Convolution
from ....ir.types import TensorType
from ..constants import FEW_CHANNELS
from .matmul import matmul
from .orders import channels_last, memory_order
from .statements import KLoop
from .views import Buffer, View

if TYPE_CHECKING:
    from .translation import Translator

# The other loops are n for the batch, g for groups, and c and o for the channels in and out.
_PIXELS, _TAPS = "XYZ", "xyz"


@dataclass(frozen=True)
class _WindowLoop:
    """Along one axis, tap `x` of window `X` finds the element `start + X * stride + x * dilation`."""

    start: int
    count: int
    stride: int
    size: int
    dilation: int

    @property
    def stop(self) -> int:
        return self.start + (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def swapped(self) -> _WindowLoop:
        """The walk with the roles of windows and taps exchanged."""
        return _WindowLoop(self.start, self.size, self.dilation, self.count, self.stride)

    def bounds(self, length: int) -> View:
        """For each window, the first of its taps that is inside an axis of that length, and the first beyond."""
        starts = self.start + self.stride * np.arange(self.count)[:, None]
        edges = -((starts - [0, length]) // self.dilation)
        table = constant(np.clip(edges, 0, self.size).astype(np.int32))
        return View(Buffer(table.type, "constant", table), 0, (self.count,), (2,))


def convolve(translator: Translator, convolution: Convolution, a: View, b: View, result: TensorType) -> View:
    walks = [
        _WindowLoop(-inside.start, window.count, window.stride, window.size, window.dilation)
        for window, inside in zip(convolution.windows, convolution.inside, strict=True)
    ]
    if convolution.result == "image":
        return _image(translator, walks, a, b, result)
    if convolution.result == "features":
        return _features(translator, walks, a, b)
    return _kernel(translator, walks, a, b)


def _features(translator: Translator, walks: Sequence[_WindowLoop], image: View, kernel: View) -> View:
    pixels, taps = _PIXELS[: len(walks)], _TAPS[: len(walks)]
    unfolded, bounds = _unfolded(translator, image, walks)
    factors = (unfolded, f"ngc{pixels}{taps}"), (kernel, f"goc{taps}")
    limits = {taps[axis]: (table, pixels[axis]) for axis, table in bounds.items()}
    return _matmul(translator, factors, limits, f"n{pixels}go", f"{taps}c", f"ngo{pixels}")


def _kernel(translator: Translator, walks: Sequence[_WindowLoop], image: View, features: View) -> View:
    """The weight gradient: the features slide over the image as a kernel would, with a window for each tap."""
    pixels, taps = _PIXELS[: len(walks)], _TAPS[: len(walks)]
    unfolded, bounds = _unfolded(translator, image, [walk.swapped() for walk in walks])
    if not bounds and all(walk.size == 1 for walk in walks):
        # The pixels that a stride picks are few, and side by side they make a plain matrix.
        order = channels_last(len(unfolded.shape), len(walks))
        if not unfolded.transposed(order).is_contiguous:
            translator.assign(picked := Buffer.in_order(unfolded.type, order), unfolded)
            unfolded = picked
    features = translator.laid_out(features, _channels_last(features))
    factors = (unfolded, f"ngc{taps}{pixels}"), (features, f"ngo{pixels}")
    limits = {pixels[axis]: (table, taps[axis]) for axis, table in bounds.items()}
    return _matmul(translator, factors, limits, f"goc{taps}", f"n{pixels}", f"goc{taps}")


def _image(
    translator: Translator, walks: Sequence[_WindowLoop], kernel: View, features: View, result: TensorType
) -> View:
    """The input gradient, by polyphase decomposition.

    Pixels a stride apart are reached by the same taps, so each such phase is a convolution of stride 1: of the features
    with those taps, reversed.
    """
    image = Buffer.in_order(result, _channels_last(features))
    kernel = kernel.transposed([0, 2, 1, *range(3, len(kernel.shape))])
    for phases in itertools.product(*(range(walk.stride) for walk in walks)):
        pixels, taps, back = image, kernel, []
        for axis, (walk, phase) in enumerate(zip(walks, phases, strict=True), 3):
            position, common = phase - walk.start, math.gcd(walk.stride, walk.dilation)
            reaching = [
                tap for tap in range(walk.size) if (position - tap * walk.dilation) % walk.stride == 0
            ]
            last = max(reaching, default=0)
            pixels = pixels.sliced(axis, range(phase, image.shape[axis], walk.stride))
            taps = taps.sliced(axis, range(last, -1, -walk.stride // common)[: len(reaching)])
            first = (position - last * walk.dilation) // walk.stride
            back.append(_WindowLoop(first, pixels.shape[axis], 1, len(reaching), walk.dilation // common))
        if not (pixels.size and taps.size):
            translator.assign(pixels, View.filled(pixels.type, 0))
        elif pixels.shape == image.shape:
            return _features(translator, back, features, taps)
        else:
            translator.assign(pixels, _features(translator, back, features, taps))
    return image


def _channels_last(x: View) -> list[int]:
    return channels_last(len(x.shape), len(x.shape) - 3)


def _unfolded(
    translator: Translator, image: View, walks: Sequence[_WindowLoop]
) -> tuple[View, dict[int, View]]:
    """`[n, g, c, *windows, *taps]`, and the bounds of the taps for each axis along which it leaves the image."""
    lengths, order = image.shape[3:], _channels_last(image)
    leaving = [axis for axis, walk in enumerate(walks) if walk.start < 0 or walk.stop > lengths[axis]]
    is_in_order = image.transposed(order).is_contiguous
    if image.shape[1] * image.shape[2] < FEW_CHANNELS and (leaving or not is_in_order):
        padded = _padded(translator, image, walks)
        return _unfolded(translator, padded, [replace(walk, start=max(0, walk.start)) for walk in walks])

    image = translator.laid_out(image, order)
    within = tuple(stride * walk.dilation for stride, walk in zip(image.strides[3:], walks, strict=True))
    for axis, walk in enumerate(walks, 3):
        image = image.sliced(axis, range(walk.start, walk.start + walk.count * walk.stride, walk.stride))
    unfolded = image._replace(
        shape=(*image.shape, *(walk.size for walk in walks)), strides=image.strides + within
    )
    return unfolded, {axis: walks[axis].bounds(lengths[axis]) for axis in leaving}


def _padded(translator: Translator, image: View, walks: Sequence[_WindowLoop]) -> View:
    """A copy with the channels last, and zeros wherever the windows leave the image."""
    befores = [max(0, -walk.start) for walk in walks]
    lengths = [max(length, walk.stop) for length, walk in zip(image.shape[3:], walks, strict=True)]
    shape = (*image.shape[:3], *map(operator.add, befores, lengths))
    inside = padded = Buffer.in_order(image.type.with_shape(shape), _channels_last(image))
    for axis, before in enumerate(befores, 3):
        stop = before + image.shape[axis]
        for margin in (inside.sliced(axis, span) for span in (range(before), range(stop, shape[axis]))):
            translator.assign(margin, View.filled(margin.type, 0))
        inside = inside.sliced(axis, range(before, stop))
    order = memory_order(image)  # In the copy's order, vectors would be as short as the channels are few.
    translator.emit("convert", inside.transposed(order), image.transposed(order))
    return padded


def _matmul(
    translator: Translator,
    factors: Sequence[tuple[View, str]],
    bounds: dict[str, tuple[View, str]],
    loops: str,
    summed: str,
    result: str,
) -> View:
    """Like `matmul`, with bounds for some of the K loops."""
    sizes = {letter: size for x, letters in factors for letter, size in zip(letters, x.shape, strict=True)}
    a, b = (x.along(letters, summed, sizes) for x, letters in factors)
    windows = factors[0][0].along(factors[0][1], [loop for loop in loops if loop not in "go"], sizes)
    if not bounds and not KLoop.over(a, b).outer and len(windows.flattened().shape) == sizes["g"] == 1:
        return matmul(translator, factors, loops, summed, result)  # a plain GEMM
    *outer, inner = zip(a.shape, zip(a.strides, b.strides, strict=True), strict=True)
    depth = KLoop(*inner, tuple(outer), tuple(map(summed.index, bounds)))
    wide = [x.along(letters, loops, sizes) for x, letters in (*factors, *bounds.values())]
    return translator.apply("matmul", wide[0].type, *wide, depth=depth).along(loops, result, sizes)
