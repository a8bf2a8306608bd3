"""Pooling."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ....common.dtype import int32
from ....common.tensor import Tensor
from ... import function as F
from ..._settings import Configured, choice, per_axis
from ...function._operands import require_ndim
from ...function._spatial import FORMATS, PAD_MODES, Slide, channels_first, in_format, margins, slides
from ...function.pooling import window_maxima, window_means

__all__ = ["AdaptiveAvgPool2D", "AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D", "MaxPoolWithArgmax"]


class Pooling(Configured):
    rank: ClassVar[int] = 2

    def check(self: Any) -> None:
        self.kernel_size = per_axis("kernel_size", self.kernel_size, self.rank)
        self.strides = per_axis("strides", self.strides, self.rank)
        self.pad_mode = choice("pad_mode", self.pad_mode, PAD_MODES if self.rank == 3 else ("valid", "same"))
        self.data_format = choice("data_format", self.data_format, FORMATS[self.rank])

    def windows(
        self: Any, x: Tensor, padding: Any = 0, ceil_mode: bool = False
    ) -> tuple[Tensor, list[Slide]]:
        require_ndim("x", x, self.rank + 2)
        x = channels_first(x, self.data_format)
        return x, slides(x.shape[2:], self.kernel_size, self.strides, self.pad_mode, padding, 1, ceil_mode)


@dataclass(eq=False)
class _Pooling2D(Pooling):
    kernel_size: Any = 1
    strides: Any = 1
    pad_mode: str = "valid"
    data_format: str = "NCHW"


class MaxPool(_Pooling2D):
    """A tie's gradient goes to the first."""

    def compute(self, x: Tensor) -> Tensor:
        return in_format(window_maxima(*self.windows(x)), self.data_format)


class MaxPoolWithArgmax(_Pooling2D):
    """Also gives each maximum's place in its sample, flattened as channels, rows, columns."""

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, ways = self.windows(x)
        maxima, places = window_maxima(x, ways, return_indices=True)
        places = places + F.arange(x.shape[1]).reshape(-1, 1, 1) * (x.shape[2] * x.shape[3])
        return in_format(maxima, self.data_format), in_format(places.astype(int32), self.data_format)


class AvgPool(_Pooling2D):
    """The padding of "same" doesn't count."""

    def compute(self, x: Tensor) -> Tensor:
        return in_format(window_means(*self.windows(x)), self.data_format)


@dataclass(eq=False)
class MaxPool3D(Pooling):
    kernel_size: Any = 1
    strides: Any = 1
    pad_mode: str = "valid"
    pad_list: Any = 0
    ceil_mode: bool | None = None
    data_format: str = "NCDHW"

    rank = 3

    def check(self) -> None:
        super().check()
        margins("pad_list", self.pad_list, self.rank, self.pad_mode)

    def compute(self, x: Tensor) -> Tensor:
        return in_format(
            window_maxima(*self.windows(x, self.pad_list, bool(self.ceil_mode))), self.data_format
        )


@dataclass(eq=False)
class AvgPool3D(Pooling):
    kernel_size: Any = 1
    strides: Any = 1
    pad_mode: str = "valid"
    pad: Any = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int = 0
    data_format: str = "NCDHW"

    rank = 3

    def check(self) -> None:
        super().check()
        margins("pad", self.pad, self.rank, self.pad_mode)

    def compute(self, x: Tensor) -> Tensor:
        x, ways = self.windows(x, self.pad, self.ceil_mode)
        padding = self.kernel_size if self.pad_mode == "same" else self.pad  # "same" pads less than that
        means = window_means(x, ways, padding if self.count_include_pad else 0, self.divisor_override)
        return in_format(means, self.data_format)


@dataclass(eq=False)
class AdaptiveAvgPool2D(Configured):
    output_size: Any

    def compute(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, self.output_size)
