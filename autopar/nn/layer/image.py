"""Layers that resize and warp images."""

from typing import Any

from ... import ops
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["Correlation", "Resample2D", "Upsample"]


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
        self.settings = (size, scale_factor, mode, align_corners, recompute_scale_factor)

    def construct(self, x: Tensor) -> Tensor:
        return ops.interpolate(x, *self.settings)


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
