"""What the ops on images share. An image is `[batch, channels, *lengths]`, with any number of lengths."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.tensor import Tensor
from ...engine.ir.graph import Value
from ...engine.ir.primitives import shape
from ...engine.ir.primitives.windows import Window
from .._base import lift
from .._settings import at_least, choice, per_axis
from .array import cat, transpose
from .creation import full

PAD_MODES = ("valid", "same", "pad")
FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def channels_first(x: Tensor, data_format: str) -> Tensor:
    return transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1))) if data_format.endswith("C") else x


def in_format(x: Tensor, data_format: str) -> Tensor:
    """The inverse of `channels_first`."""
    return transpose(x, (0, *range(2, x.ndim), 1)) if data_format.endswith("C") else x


def along(vector: Any, axis: int, x: Tensor) -> Tensor:
    """A vector, in `x`'s dtype and shaped to broadcast along one of its axes."""
    return Tensor(vector, x.dtype).reshape((-1,) + (1,) * (x.ndim - axis - 1))


def extended(x: Tensor, axis: int, before: int, after: int, fill: Any = 0) -> Tensor:
    """`x` with `fill` at both ends of an axis."""
    length = x.shape[axis]
    if isinstance(fill, int | float) and fill == 0:
        return lift(shape.pad, x, axis, range(before, before + length), before + length + after)
    first, last = (
        [full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill, dtype=x.dtype)] if size else []
        for size in (before, after)
    )
    return cat([*first, x, *last], axis)


def margins(name: str, padding: Any, rank: int, pad_mode: str = "pad") -> tuple[int, ...]:
    """The padding before and after each axis in turn: from one number, one an axis, or two an axis."""
    if isinstance(padding, tuple | list) and len(padding) == 2 * rank:
        sides = tuple(at_least(name, side, 0) for side in padding)
    else:
        sides = tuple(side for side in per_axis(name, padding, rank, 0) for _ in range(2))
    if any(sides) and pad_mode != "pad":
        raise ValueError(
            f"the '{name}' must be zero when 'pad_mode' is not 'pad', but got {padding} with {pad_mode!r}"
        )
    return sides


@dataclass(frozen=True)
class Slide:
    """A window's way along one axis of an image."""

    axis: int
    window: Window
    """Over the padded axis."""
    inside: range
    """Where the image lies in the padded axis."""

    def padded(self, x: Tensor, fill: Any = 0) -> Tensor:
        return extended(x, self.axis, self.inside.start, self.window.length - self.inside.stop, fill)

    def taps(self, x: Tensor, fill: Any = 0) -> list[Tensor]:
        """For each place in the window, what every window finds there."""
        padded = self.padded(x, fill)
        return [lift(shape.slice_axis, padded, self.axis, places) for places in self.window.taps]

    def overlap_added(self, share: Callable[..., Value], *per_window: Value) -> Value | None:
        """The transpose of `taps`, in one pass: each element's sum of `share(tap, *per_window)` over its windows.

        Elements a stride apart are found by the same taps, so each such phase is a sum of shifted slices.
        """
        axis, window, length = self.axis, self.window, len(self.inside)
        before = max(0, (window.span - 1 - self.inside.start) // window.stride)
        size = before + max(window.count, (self.inside.stop - 1) // window.stride + 1)
        padded = [shape.pad(x, axis, range(before, before + window.count), size) for x in per_window]
        phases = []
        for phase in range(min(window.stride, length)):
            places, shares = range(phase, length, window.stride), []
            for tap in range(window.size):
                first, miss = divmod(self.inside.start + phase - tap * window.dilation, window.stride)
                if not miss:
                    finders = range(before + first, before + first + len(places))
                    shares.append(share(tap, *(shape.slice_axis(x, axis, finders) for x in padded)))
            if shares:
                phases.append(shape.pad(functools.reduce(operator.add, shares), axis, places, length))
        return functools.reduce(operator.add, phases) if phases else None


def slides(
    lengths: Sequence[int],
    kernel_size: Any,
    stride: Any,
    pad_mode: str,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Slide]:
    """With `ceil_mode`, there is more padding for a last window that would stick out."""
    rank, pad_mode = len(lengths), choice("pad_mode", pad_mode, PAD_MODES)
    settings = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    sizes, strides, dilations = (per_axis(name, value, rank) for name, value in settings.items())
    sides, found = margins("padding", padding, rank, pad_mode), []
    for place, (length, size, step, gap) in enumerate(zip(lengths, sizes, strides, dilations, strict=True)):
        span, (before, after) = Window(length, size, step, gap).span, sides[2 * place : 2 * place + 2]
        if pad_mode == "same":
            needed = max(0, (length - 1) // step * step + span - length)
            before, after = needed // 2, needed - needed // 2
        total = before + length + after
        overhang = -(total - span) % step
        if ceil_mode and total + overhang - span < before + length:
            total += overhang
        found.append(Slide(place + 2, Window(total, size, step, gap), range(before, before + length)))
    return found
