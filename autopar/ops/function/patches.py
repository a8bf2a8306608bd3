"""Moving an image's pixels into channels, and back."""

import math
from typing import Any

from ...common.tensor import Tensor
from ...engine.ir.primitives.windows import Fold, Unfold
from ...engine.ir.types import ShapeError
from .._base import int_of, ints_of, lift, op
from .._settings import per_axis
from ._spatial import slides
from .pooling import batched
from .slicing import part

__all__ = ["channel_shuffle", "fold", "pixel_shuffle", "pixel_unshuffle", "unfold"]


@op
def unfold(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """The windows of an image as columns: `[batch, channels * window, windows]`."""

    def columns(x: Tensor) -> Tensor:
        for way in slides(x.shape[2:], kernel_size, stride, "pad", padding, dilation):
            x = lift(Unfold(way.axis, way.window), way.padded(x))
        return x.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)

    return batched(2, columns, input)


@op
def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """The transpose of `unfold`: where windows overlap, they are added."""
    lengths = per_axis("output_size", ints_of(output_size, "output_size"), 2)
    ways = slides(lengths, kernel_size, stride, "pad", padding, dilation)
    sizes, counts = [way.window.size for way in ways], [way.window.count for way in ways]

    def image(x: Tensor) -> Tensor:
        if x.shape[1] % math.prod(sizes) or x.shape[2] != math.prod(counts):
            raise ShapeError(f"shape {input.shape} doesn't hold {counts} windows of size {sizes}")
        x = x.reshape(len(x), -1, *sizes, *counts).permute(0, 1, 4, 5, 2, 3)
        for way in reversed(ways):
            x = part(lift(Fold(way.axis, way.window), x), way.axis, way.inside.start, way.inside.stop)
        return x

    return batched(1, image, input)


@op
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    (*batch, channels, height, width), side = input.shape, int_of(upscale_factor, "upscale_factor", least=1)
    if channels % side**2:
        raise ShapeError(f"the square of {side} should divide the channels of shape {input.shape}")
    blocks = input.reshape(*batch, channels // side**2, side, side, height, width).movedim((-4, -3), (-3, -1))
    return blocks.reshape(*batch, channels // side**2, height * side, width * side)


@op
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    (*batch, channels, height, width), side = (
        input.shape,
        int_of(downscale_factor, "downscale_factor", least=1),
    )
    if height % side or width % side:
        raise ShapeError(f"{side} should divide the height and width of shape {input.shape}")
    blocks = input.reshape(*batch, channels, height // side, side, width // side, side)
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3)


@op
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    if x.ndim < 3 or x.shape[1] % int_of(groups, "groups", least=1):
        raise ShapeError(f"axis 1 of shape {x.shape} can't be divided into {groups} groups")
    return x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)
