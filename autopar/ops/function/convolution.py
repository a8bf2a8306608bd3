"""Convolutions and their transposes. A weight is `[out, in // groups, *sizes]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...common.tensor import Tensor
from ...engine.ir.primitives.windows import Convolution, ConvTensor
from ...engine.ir.types import ShapeError
from .._base import lift, op_named, promote
from .._settings import at_least, per_axis
from ._operands import require_ndim
from ._spatial import Slide, margins, slides
from .affine import bias_add

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


@dataclass(frozen=True)
class Sweep:
    """How a kernel passes over an image to make features."""

    stride: Any = 1
    pad_mode: str = "valid"
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1

    def features(self, image: Tensor, kernel: Tensor) -> Tensor:
        if image.shape[1] != kernel.shape[1] * self.groups:
            raise ShapeError(
                f"the input of shape {image.shape} has {image.shape[1]} channels, but a weight of shape "
                f"{kernel.shape} in {self.groups} group(s) takes {kernel.shape[1] * self.groups}"
            )
        ways = self._slides(image.shape[2:], kernel.shape[2:])
        return self._apply(ways, "features", self._grouped(image, 1), self._grouped(kernel, 0))

    def image(self, features: Tensor, kernel: Tensor, lengths: Sequence[int]) -> Tensor:
        """The transposed convolution, which is the gradient of an image with those `lengths`."""
        ways = self._slides(lengths, kernel.shape[2:])
        return self._apply(ways, "image", self._grouped(kernel, 0), self._grouped(features, 1))

    def image_lengths(self, counts: Sequence[int], sizes: Sequence[int], extra: Any = 0) -> list[int]:
        """Of the transposed convolution. Several lengths give as many windows: `extra` chooses among them."""
        rank, lengths = len(counts), []
        strides, dilations = per_axis("stride", self.stride, rank), per_axis("dilation", self.dilation, rank)
        sides, extras = margins("padding", self.padding, rank), per_axis("output_padding", extra, rank, 0)
        for axis, (count, size, stride, more) in enumerate(zip(counts, sizes, strides, extras, strict=True)):
            if more >= stride:
                raise ValueError(
                    f"'output_padding' should be less than the stride {strides}, but got {extra}"
                )
            reach = (count - 1) * stride + (size - 1) * dilations[axis] + 1
            by_mode = {
                "same": count * stride,
                "valid": max(reach, count * stride),
                "pad": reach - sum(sides[2 * axis : 2 * axis + 2]) + more,
            }
            lengths.append(by_mode[self.pad_mode])
        return lengths

    def _slides(self, lengths: Sequence[int], sizes: Sequence[int]) -> list[Slide]:
        return slides(lengths, tuple(sizes), self.stride, self.pad_mode, self.padding, self.dilation)

    def _grouped(self, x: Tensor, axis: int) -> Tensor:
        if x.shape[axis] % at_least("groups", self.groups):
            raise ShapeError(f"axis {axis} of shape {x.shape} can't be divided into {self.groups} groups")
        return x.reshape(*x.shape[:axis], self.groups, x.shape[axis] // self.groups, *x.shape[axis + 1 :])

    def _apply(self, ways: Sequence[Slide], result: ConvTensor, a: Tensor, b: Tensor) -> Tensor:
        padding = tuple((way.inside.start, way.window.length - way.inside.stop) for way in ways)
        y = lift(Convolution(tuple(way.window for way in ways), result, padding), *promote(a, b))
        return y.reshape(len(y), y.shape[1] * y.shape[2], *y.shape[3:])


def _convolution(rank: int) -> Any:
    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        pad_mode: str = "valid",
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """`pad_mode` is "valid", "same" (any odd padding goes last), or "pad" to use `padding`."""
        require_ndim("input", input, rank + 2)
        require_ndim("weight", weight, rank + 2)
        y = Sweep(stride, pad_mode, padding, dilation, groups).features(input, weight)
        return y if bias is None else bias_add(y, bias)

    return op_named(f"conv{rank}d", convolution)


def _transposed(rank: int) -> Any:
    def transposed(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        """A convolution's gradient by its input. The weight is `[in, out // groups, *sizes]`."""
        require_ndim("input", input, rank + 2)
        require_ndim("weight", weight, rank + 2)
        sweep = Sweep(stride, "pad", padding, dilation, groups)
        y = sweep.image(input, weight, sweep.image_lengths(input.shape[2:], weight.shape[2:], output_padding))
        return y if bias is None else bias_add(y, bias)

    return op_named(f"conv_transpose{rank}d", transposed)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
