"""Convolutions and biases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ....common.tensor import Tensor
from ....engine.ir.types import ShapeError
from ..._settings import Configured, at_least, choice, per_axis
from ...function._operands import per_channel, require_ndim
from ...function._spatial import FORMATS, PAD_MODES, channels_first, in_format, margins
from ...function.convolution import Sweep

__all__ = ["BiasAdd", "Conv2D", "Conv2DTranspose", "Conv3D", "Conv3DTranspose"]


class Convolving(Configured):
    """What these ops share. Each lists its own settings, since their order differs."""

    rank: ClassVar[int] = 2

    def check(self: Any) -> None:
        self.pad_mode = choice("pad_mode", self.pad_mode, PAD_MODES)
        self.data_format = choice("data_format", self.data_format, FORMATS[self.rank])
        for name in ("kernel_size", "stride", "dilation"):
            setattr(self, name, per_axis(name, getattr(self, name), self.rank))
        at_least("out_channel", self.out_channel)
        if self.mode != 1:
            raise ValueError(f"'mode' should be 1, but got {self.mode}")
        mode, sides = self.pad_mode, margins("pad", self.pad, self.rank, self.pad_mode)
        if any(getattr(self, "pad_list", None) or ()):
            mode, sides = "pad", margins("pad_list", self.pad_list, self.rank)
        self.sweep = Sweep(self.stride, mode, sides, self.dilation, at_least("group", self.group))

    sweep: Sweep

    def arranged(self: Any, **operands: Tensor) -> list[Tensor]:
        for name, operand in operands.items():
            require_ndim(name, operand, self.rank + 2)
        return [channels_first(operand, self.data_format) for operand in operands.values()]

    def lengths(self: Any, shape: Sequence[int]) -> list[int]:
        if len(shape) != self.rank + 2:
            raise ShapeError(f"the shape should have {self.rank + 2} sizes, but got {shape}")
        return list(map(int, shape[1:-1] if self.data_format.endswith("C") else shape[2:]))

    def check_weight(self: Any, weight: Tensor, out_channel: int) -> None:
        if weight.shape[2:] != self.kernel_size:
            raise ShapeError(f"'kernel_size' is {self.kernel_size}, but the weight's is {weight.shape[2:]}")
        if out_channel != self.out_channel:
            raise ShapeError(f"'out_channel' is {self.out_channel}, but the weight has {out_channel}")


@dataclass(eq=False)
class Conv2D(Convolving):
    """The weight is `[out, in // group, height, width]`, or for "NHWC" `[out, height, width, in // group]`."""

    out_channel: int
    kernel_size: Any
    mode: int = 1
    pad_mode: str = "valid"
    pad: Any = 0
    stride: Any = 1
    dilation: Any = 1
    group: int = 1
    data_format: str = "NCHW"

    def compute(self, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = self.arranged(x=x, weight=weight)
        self.check_weight(weight, len(weight))
        return in_format(self.sweep.features(x, weight), self.data_format)


@dataclass(eq=False)
class Conv3D(Conv2D):
    data_format: str = "NCDHW"

    rank = 3


@dataclass(eq=False)
class Conv2DTranspose(Convolving):
    """The gradient of Conv2D by an input of shape `input_size`. The weight's own shape is what counts."""

    out_channel: int
    kernel_size: Any
    pad_mode: str = "valid"
    pad: Any = 0
    pad_list: Any = None
    mode: int = 1
    stride: Any = 1
    dilation: Any = 1
    group: int = 1
    data_format: str = "NCHW"

    def compute(self, dout: Tensor, weight: Tensor, input_size: Sequence[int]) -> Tensor:
        dout, weight = self.arranged(dout=dout, weight=weight)
        return in_format(self.sweep.image(dout, weight, self.lengths(input_size)), self.data_format)


@dataclass(eq=False)
class Conv3DTranspose(Convolving):
    in_channel: int
    out_channel: int
    kernel_size: Any
    mode: int = 1
    pad_mode: str = "valid"
    pad: Any = 0
    stride: Any = 1
    dilation: Any = 1
    group: int = 1
    output_padding: Any = 0
    data_format: str = "NCDHW"

    rank = 3

    def check(self) -> None:
        super().check()
        margins("output_padding", self.output_padding, self.rank, self.pad_mode)

    def compute(self, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = self.arranged(x=x, weight=weight)
        self.check_weight(weight, weight.shape[1] * self.group)
        lengths = self.sweep.image_lengths(x.shape[2:], self.kernel_size, self.output_padding)
        return in_format(self.sweep.image(x, weight, lengths), self.data_format)


@dataclass(eq=False)
class BiasAdd(Configured):
    """Adds along axis 1, or for "NHWC" along the last, whatever the number of axes."""

    data_format: str = "NCHW"

    def check(self) -> None:
        self.data_format = choice("data_format", self.data_format, FORMATS[2] + FORMATS[3])
        self.axis = -1 if self.data_format.endswith("C") else 1

    def compute(self, x: Tensor, bias: Tensor) -> Tensor:
        return x + per_channel("bias", bias, x, self.axis)
