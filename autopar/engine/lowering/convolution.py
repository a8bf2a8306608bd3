"""Convolution and its gradients as products of overlapping views, with the channels last in memory.

No window is copied out. A kernel row and the channels lie side by side, so together they make one long loop.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..ir.primitives.windows import Convolution, Window
from ..ir.types import TensorType
from .patchwork import Patchwork
from .views import Buffer, View

if TYPE_CHECKING:
    from .translation import Translator

# The other loops are n for the batch, g for groups, and c and o for the channels in and out.
_PLACES, _TAPS = "XYZ", "xyz"


def convolve(translator: Translator, convolution: Convolution, a: View, b: View, result: TensorType) -> View:
    windows = convolution.windows
    places, taps = _PLACES[: len(windows)], _TAPS[: len(windows)]
    if convolution.result == "image":
        return _image(translator, windows, a, b, result)
    image = _unfolded(translator.laid_out(a, _channels_last(a)), windows)
    if convolution.result == "features":
        return _features(translator, image, b)
    features = translator.laid_out(b, _channels_last(b))
    factors = (image, f"ngc{places}{taps}"), (features, f"ngo{places}")
    return translator.product(factors, f"g{taps}co", f"n{places}", f"goc{taps}")


def _features(translator: Translator, unfolded: View, kernel: View) -> View:
    rank = len(kernel.shape) - 3
    places, taps = _PLACES[:rank], _TAPS[:rank]
    kernel = translator.laid_out(kernel, [0, *range(3, 3 + rank), 2, 1])
    factors = (unfolded, f"ngc{places}{taps}"), (kernel, f"goc{taps}")
    return translator.product(factors, f"gn{places}o", f"{taps}c", f"ngo{places}")


def _image(
    translator: Translator, windows: Sequence[Window], kernel: View, features: View, result: TensorType
) -> View:
    """Pixels a stride apart are reached by the same taps, so each such phase is a convolution of stride 1:
    of the padded features with those taps, reversed."""
    order = _channels_last(features)
    image = Buffer.in_order(result, order)
    margins = [(window.span - 1) // window.stride for window in windows]
    padded: View | Patchwork = features
    for axis, (window, margin) in enumerate(zip(windows, margins, strict=True), 3):
        size = margin + math.ceil(window.length / window.stride)
        padded = Patchwork(
            padded.type.resized(axis, size), axis, ((range(margin, margin + window.count), padded),)
        )
    source = Buffer.in_order(padded.type, order)
    translator.assign(source, padded)
    kernel = kernel.transposed([0, 2, 1, *range(3, len(kernel.shape))])

    for phases in itertools.product(*(range(window.stride) for window in windows)):
        pixels, taps, part, slides = image, kernel, source, []
        for axis, (window, margin, phase) in enumerate(zip(windows, margins, phases, strict=True), 3):
            stride, dilation, common = (
                window.stride,
                window.dilation,
                math.gcd(window.stride, window.dilation),
            )
            reaching = [tap for tap in range(window.size) if (tap * dilation - phase) % stride == 0]
            last = max(reaching, default=0)
            pixels = pixels.sliced(axis, range(phase, window.length, stride))
            taps = taps.sliced(axis, range(last, -1, -stride // common)[: len(reaching)])
            length = pixels.shape[axis] + (len(reaching) - 1) * (dilation // common)
            first = margin + (phase - last * dilation) // stride
            part = part.sliced(axis, range(first, first + length))
            slides.append(Window(length, len(reaching), 1, dilation // common))
        if pixels.size and taps.size:
            translator.assign(pixels, _features(translator, _unfolded(part, slides), taps))
        else:
            translator.assign(pixels, View.filled(pixels.type, 0))
    return image


def _channels_last(x: View) -> list[int]:
    return [1, 0, *range(3, len(x.shape)), 2]


def _unfolded(image: View, windows: Sequence[Window]) -> View:
    for axis, window in enumerate(windows, 3):
        image = image.unfolded(axis, window)
    return image
