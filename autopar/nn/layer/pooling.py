"""Pooling layers. The stride defaults to 1, and `padding` needs `pad_mode="pad"`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from ... import ops
from ...common.tensor import Tensor
from ...engine.capture.trees import map_leaves
from ...ops._settings import Configured, choice, per_axis
from ...ops.function._spatial import FORMATS, PAD_MODES, channels_first, in_format, margins, slides
from ...ops.function.pooling import batched, window_maxima, window_means
from ..cell import Cell

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]


@dataclass(eq=False)
class _Pool(Configured):
    """The op of a layer, which has more settings than ops.MaxPool and ops.AvgPool."""

    name: str
    rank: int
    combine: Callable[..., Any]
    kernel_size: Any
    stride: Any
    pad_mode: str
    padding: Any
    dilation: Any
    ceil_mode: bool
    data_format: Any

    def check(self) -> None:
        self.pad_mode = choice("pad_mode", self.pad_mode, PAD_MODES)
        self.data_format = choice(
            "data_format", self.data_format or FORMATS[self.rank][0], FORMATS[self.rank]
        )
        for name in ("kernel_size", "stride", "dilation"):
            per_axis(name, getattr(self, name), self.rank)
        margins("padding", self.padding, self.rank, self.pad_mode)

    def compute(self, x: Tensor) -> Any:
        return batched(self.rank, self._pool, x)

    def _pool(self, x: Tensor) -> Any:
        x = channels_first(x, self.data_format)
        ways = slides(
            x.shape[2:],
            self.kernel_size,
            self.stride,
            self.pad_mode,
            self.padding,
            self.dilation,
            self.ceil_mode,
        )
        return map_leaves(lambda y: in_format(y, self.data_format), self.combine(x, ways))


def _format_by_position(padding: Any, data_format: str | None) -> tuple[Any, str | None]:
    """The fourth argument is `data_format` in MindSpore 1.x, and `padding` in 2.x."""
    return (0, padding) if isinstance(padding, str) else (padding, data_format)


class MaxPool2d(Cell):
    _rank: ClassVar[int] = 2

    def __init__(
        self,
        kernel_size: Any = 1,
        stride: Any = 1,
        pad_mode: str = "valid",
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        data_format: str | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.pad_mode = kernel_size, stride, str(pad_mode).upper()
        padding, data_format = _format_by_position(padding, data_format)
        self.format, self.return_indices = data_format or "NCHW", return_indices
        combine = functools.partial(window_maxima, return_indices=return_indices)
        self.max_pool = _Pool(
            "MaxPool",
            self._rank,
            combine,
            kernel_size,
            stride,
            pad_mode,
            padding,
            dilation,
            ceil_mode,
            data_format,
        )

    def construct(self, x: Tensor) -> Any:
        return self.max_pool(x)


class MaxPool1d(MaxPool2d):
    _rank = 1


class MaxPool3d(MaxPool2d):
    _rank = 3


class AvgPool2d(Cell):
    """As in MindSpore, the padding of "same" counts only in 3-D, or with `ceil_mode`."""

    _rank: ClassVar[int] = 2

    def __init__(
        self,
        kernel_size: Any = 1,
        stride: Any = 1,
        pad_mode: str = "valid",
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.pad_mode = kernel_size, stride, str(pad_mode).upper()
        padding, data_format = _format_by_position(padding, data_format)
        self.format = data_format or "NCHW"
        is_same = self.pad_mode == "SAME" and (self._rank == 3 or ceil_mode)
        counted = (kernel_size if is_same else padding) if count_include_pad else 0
        combine = functools.partial(window_means, counted_padding=counted, divisor=divisor_override)
        self.avg_pool = _Pool(
            "AvgPool", self._rank, combine, kernel_size, stride, pad_mode, padding, 1, ceil_mode, data_format
        )

    def construct(self, x: Tensor) -> Tensor:
        return self.avg_pool(x)


class AvgPool1d(AvgPool2d):
    _rank = 1


class AvgPool3d(AvgPool2d):
    _rank = 3


class AdaptiveAvgPool2d(Cell):
    _pool = staticmethod(ops.adaptive_avg_pool2d)

    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.output_size = output_size

    def construct(self, x: Tensor) -> Tensor:
        return self._pool(x, self.output_size)


class AdaptiveAvgPool1d(AdaptiveAvgPool2d):
    _pool = staticmethod(ops.adaptive_avg_pool1d)


class AdaptiveAvgPool3d(AdaptiveAvgPool2d):
    _pool = staticmethod(ops.adaptive_avg_pool3d)


class AdaptiveMaxPool2d(Cell):
    _pool = staticmethod(ops.adaptive_max_pool2d)

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def construct(self, x: Tensor) -> Any:
        return self._pool(x, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(AdaptiveMaxPool2d):
    _pool = staticmethod(ops.adaptive_max_pool1d)


class AdaptiveMaxPool3d(AdaptiveMaxPool2d):
    _pool = staticmethod(ops.adaptive_max_pool3d)
