"""Layers that resize, rearrange and warp images."""

from collections.abc import Sequence
from typing import Any

from ... import ops
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from ...ops._base import call_as
from ...ops._settings import at_least, choice
from ...ops.function._operands import require_ndim
from ...ops.function._spatial import slides
from ..cell import Cell

__all__ = [
    "ChannelShuffle",
    "Correlation",
    "PixelShuffle",
    "PixelUnshuffle",
    "Resample2D",
    "Unfold",
    "Upsample",
]


class Upsample(Cell):
    """`ops.interpolate`."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def construct(self, x: Tensor) -> Tensor:
        return ops.interpolate(
            x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class Unfold(Cell):
    """Each window of an image as one pixel, whose channels go by row, then column, then the image's channel.

    `ksizes`, `strides` and `rates`, the dilations, are each `[1, rows, columns, 1]`.
    """

    def __init__(
        self, ksizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str = "valid"
    ) -> None:
        super().__init__()
        for name, given in {"ksizes": ksizes, "strides": strides, "rates": rates}.items():
            if not isinstance(given, tuple | list) or len(given) != 4 or (given[0], given[3]) != (1, 1):
                raise ValueError(f"For 'Unfold', '{name}' should be [1, rows, columns, 1], but got {given}")
        self.ksizes, self.strides, self.rates = ksizes, strides, rates
        self.padding = choice("padding", padding, ("valid", "same"))

    def construct(self, input_x: Tensor) -> Tensor:
        call_as("Unfold", require_ndim, "input_x", input_x, 4)
        size, stride, rate = (tuple(each[1:3]) for each in (self.ksizes, self.strides, self.rates))
        down, across = call_as("Unfold", slides, input_x.shape[2:], size, stride, self.padding, 0, rate)
        # One axis at a time, so that the slices number rows plus columns.
        return ops.cat(down.taps(ops.cat(across.taps(input_x), 1)), 1)


def _part(cell: Cell, x: Tensor, axis: int, count: int) -> int:
    """The length of each of `count` equal parts of an axis of images."""
    if x.ndim < 3 or x.shape[axis] % count:
        raise ShapeError(
            f"For '{cell.cls_name}', shape {x.shape} should have 3 or more axes, and axis {axis} a multiple of {count}"
        )
    return x.shape[axis] // count


class PixelShuffle(Cell):
    """`[..., channels * r * r, height, width]` to `[..., channels, height * r, width * r]`."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = at_least("upscale_factor", upscale_factor)

    def construct(self, input: Tensor) -> Tensor:
        r = self.upscale_factor
        channels, (*batch, _, height, width) = _part(self, input, -3, r * r), input.shape
        blocks = input.reshape(-1, r, r, height, width).transpose(0, 3, 1, 4, 2)
        return blocks.reshape(*batch, channels, height * r, width * r)


class PixelUnshuffle(Cell):
    """The inverse of PixelShuffle."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = at_least("downscale_factor", downscale_factor)

    def construct(self, input: Tensor) -> Tensor:
        r = self.downscale_factor
        height, width = _part(self, input, -2, r), _part(self, input, -1, r)
        blocks = input.reshape(-1, height, r, width, r).transpose(0, 2, 4, 1, 3)
        return blocks.reshape(*input.shape[:-3], -1, height, width)


class ChannelShuffle(Cell):
    """Interleaves `groups` groups of channels."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = at_least("groups", groups)

    def construct(self, x: Tensor) -> Tensor:
        size = _part(self, x, 1, self.groups)
        return x.reshape(len(x), self.groups, size, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


class Resample2D(Cell):
    """FlowNet2's warp, `ops.resample2d`."""

    def __init__(self, kernel_size: int = 1, bilinear: bool = True) -> None:
        super().__init__()
        self.resample2d = ops.Resample2D(kernel_size, bilinear)

    def construct(self, image: Tensor, flow: Tensor) -> Tensor:
        return self.resample2d(image, flow)


class Correlation(Cell):
    """FlowNet2's cost volume, `ops.correlation`."""

    def __init__(
        self,
        pad_size: int = 20,
        kernel_size: int = 1,
        max_displacement: int = 20,
        stride1: int = 1,
        stride2: int = 2,
    ) -> None:
        super().__init__()
        self.correlation = ops.Correlation(pad_size, kernel_size, max_displacement, stride1, stride2)

    def construct(self, a: Tensor, b: Tensor) -> Tensor:
        return self.correlation(a, b)
