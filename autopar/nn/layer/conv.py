"""Convolution layers. They default to `pad_mode="same"` and no bias; `padding` needs `pad_mode="pad"`.

By default weights and biases start uniform within `fan_in ** -0.5`.
"""

from typing import Any, ClassVar

from ... import ops
from ...common.dtype import Type, float32
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from ...ops._base import call_as
from ...ops._settings import at_least, choice, per_axis
from ...ops.function._operands import like, require_ndim
from ...ops.function._spatial import FORMATS, PAD_MODES, margins
from ..cell import Cell
from ._weights import weight_and_bias

__all__ = ["Conv1d", "Conv1dTranspose", "Conv2d", "Conv2dTranspose", "Conv3d", "Conv3dTranspose"]


class _Conv(Cell):
    """A layer of one spatial axis is one of two whose height is 1, in its weight too, as in MindSpore."""

    _rank: ClassVar[int] = 2
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
        data_format: str | None = None,
        dtype: Type = float32,
        *,
        output_padding: Any = 0,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.group = in_channels, out_channels, group
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.pad_mode, self.padding, self.output_padding = pad_mode, padding, output_padding
        self.has_bias, self.data_format = has_bias, data_format or FORMATS[max(2, self._rank)][0]
        call_as(type(self).__name__, self._check)
        whole, grouped = (in_channels, out_channels) if self._transposed else (out_channels, in_channels)
        rest = (grouped // group, *self.kernel_size)
        if self._rank == 1 and isinstance(weight_init, Tensor) and weight_init.ndim == 3:
            weight_init = ops.expand_dims(weight_init, 2)
        shape = (whole, *rest[1:], rest[0]) if self.data_format.endswith("C") else (whole, *rest)
        self.weight, self.bias = weight_and_bias(shape, out_channels, weight_init, bias_init, has_bias, dtype)
        vars(self).update(weight_init=weight_init, bias_init=bias_init)  # a Parameter here is not its own
        self.bias_add = ops.BiasAdd(self.data_format)
        shared = ("kernel_size", "stride", "pad_mode", "dilation", "group", "data_format")
        self._make_op(pad=self._margins, **{name: getattr(self, name) for name in shared})

    def _check(self) -> None:
        rank, missing = self._rank, int(self._rank == 1)
        self.pad_mode = choice("pad_mode", self.pad_mode, PAD_MODES)
        self.data_format = choice("data_format", self.data_format, FORMATS[rank + missing])
        for name in ("kernel_size", "stride", "dilation"):
            setattr(self, name, (1,) * missing + per_axis(name, getattr(self, name), rank))
        self._margins = (0, 0) * missing + margins("padding", self.padding, rank, self.pad_mode)
        self.padding = self._margins if missing else self.padding
        self._extra = (0,) * missing + per_axis("output_padding", self.output_padding, rank, 0)
        if any(self._extra) and not (self._transposed and self.pad_mode == "pad"):
            raise ValueError("'output_padding' is for a transposed convolution whose 'pad_mode' is 'pad'")
        for name in ("in_channels", "out_channels"):
            if at_least(name, getattr(self, name)) % at_least("group", self.group):
                raise ShapeError(
                    f"'{name}', {getattr(self, name)}, can't be divided into {self.group} groups"
                )

    def _make_op(self, **settings: Any) -> None:
        self.conv2d = ops.Conv2D(self.out_channels, **settings)

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.conv2d(x, weight)

    def construct(self, x: Tensor) -> Tensor:
        call_as(type(self).__name__, require_ndim, "x", x, self._rank + 2)
        height = 1 if self.data_format.endswith("C") else 2
        y = self._convolve(ops.expand_dims(x, height) if self._rank == 1 else x, like(self.weight, x))
        y = y if self.bias is None else self.bias_add(y, like(self.bias, y))
        return ops.squeeze(y, height) if self._rank == 1 else y

    def extend_repr(self) -> str:
        shown = (
            "in_channels",
            "out_channels",
            "kernel_size",
            "stride",
            "pad_mode",
            "padding",
            "group",
            "has_bias",
        )
        return ", ".join(f"{name}={getattr(self, name)}" for name in shown)


class Conv1d(_Conv):
    _rank = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Type = float32,
        *,
        data_format: str = "NCHW",
    ) -> None:
        window = kernel_size, stride, pad_mode, padding, dilation
        weights = has_bias, weight_init, bias_init, data_format, dtype
        super().__init__(in_channels, out_channels, *window, group, *weights)


class Conv2d(_Conv):
    pass


class Conv3d(_Conv):
    _rank = 3

    def _make_op(self, **settings: Any) -> None:
        self.conv3d = ops.Conv3D(self.out_channels, **settings)

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.conv3d(x, weight)


class _Transposed(_Conv):
    _transposed = True

    def _make_op(self, **settings: Any) -> None:
        self.conv2d_transpose = ops.Conv2DTranspose(self.in_channels, **settings)

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        op = self.conv2d_transpose
        lengths = op.sweep.image_lengths(op.lengths(x.shape), self.kernel_size, self._extra)
        rest = (
            (*lengths, self.out_channels) if self.data_format.endswith("C") else (self.out_channels, *lengths)
        )
        return op(x, weight, (len(x), *rest))


class Conv1dTranspose(_Transposed, Conv1d):
    pass


class Conv2dTranspose(_Transposed):
    """The weight is `[in, out // group, height, width]`. With "same", the output is `stride` times the input."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Type = float32,
        *,
        data_format: str = "NCHW",
    ) -> None:
        window = kernel_size, stride, pad_mode, padding, dilation
        weights = has_bias, weight_init, bias_init, data_format, dtype
        super().__init__(in_channels, out_channels, *window, group, *weights, output_padding=output_padding)


class Conv3dTranspose(_Conv):
    _rank, _transposed = 3, True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        output_padding: Any = 0,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
        data_format: str = "NCDHW",
        dtype: Type = float32,
    ) -> None:
        window = kernel_size, stride, pad_mode, padding, dilation
        weights = has_bias, weight_init, bias_init, data_format, dtype
        super().__init__(in_channels, out_channels, *window, group, *weights, output_padding=output_padding)

    def _make_op(self, **settings: Any) -> None:
        self.conv3d_transpose = ops.Conv3DTranspose(
            self.in_channels, self.out_channels, output_padding=self._extra, **settings
        )

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.conv3d_transpose(x, weight)
