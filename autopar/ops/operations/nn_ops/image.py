"""Flattening, padding, resizing and sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....common.tensor import Tensor
from ... import function as F
from ..._settings import Configured, choice, per_axis
from ...function.padding import check_pairs, pad_each_axis
from ...function.sampling import CROP_METHODS
from ...primitive import Primitive

__all__ = [
    "Correlation",
    "CropAndResize",
    "Flatten",
    "MirrorPad",
    "Pad",
    "Resample2D",
    "ResizeBilinearV2",
    "ResizeNearestNeighbor",
]


class Flatten(Primitive):
    """A row for each sample."""

    def compute(self, x: Tensor) -> Tensor:
        return F.reshape(x, (len(x), math.prod(x.shape[1:])))


@dataclass(eq=False)
class Pad(Configured):
    """Zeros: `paddings` has `(before, after)` for each axis."""

    paddings: Any

    def check(self) -> None:
        check_pairs(self.paddings)

    def compute(self, x: Tensor) -> Tensor:
        return pad_each_axis(x, self.paddings, "constant")


@dataclass(eq=False)
class MirrorPad(Configured):
    mode: str = "REFLECT"

    def check(self) -> None:
        self.mode = choice("mode", self.mode, ("REFLECT", "SYMMETRIC"))

    def compute(self, x: Tensor, paddings: Any) -> Tensor:
        return F.mirror_pad(x, paddings, self.mode)


@dataclass(eq=False)
class Resizing(Configured):
    size: Any
    align_corners: bool = False
    half_pixel_centers: bool = False

    def check(self) -> None:
        if not isinstance(self.size, tuple | list):
            raise TypeError(f"'size' should be a tuple or list of 2 ints, but got {self.size!r}")
        if len(self.size) != 2:
            raise ValueError(f"'size' should have 2 ints, but got {self.size}")
        self.size = per_axis("size", self.size, 2)


class ResizeNearestNeighbor(Resizing):
    def compute(self, x: Tensor) -> Tensor:
        return F.resize_nearest_neighbor(x, self.size, self.align_corners, self.half_pixel_centers)


@dataclass(eq=False)
class ResizeBilinearV2(Configured):
    align_corners: bool = False
    half_pixel_centers: bool = False

    def compute(self, x: Tensor, size: Any) -> Tensor:
        return F.resize_bilinear(x, [int(item) for item in size], self.align_corners, self.half_pixel_centers)


@dataclass(eq=False)
class CropAndResize(Configured):
    method: str = "bilinear"
    extrapolation_value: float = 0.0

    def check(self) -> None:
        self.method = choice("method", self.method, CROP_METHODS)

    def compute(self, x: Tensor, boxes: Tensor, box_index: Tensor, crop_size: Sequence[int]) -> Tensor:
        return F.crop_and_resize(x, boxes, box_index, crop_size, self.method, self.extrapolation_value)


@dataclass(eq=False)
class Resample2D(Configured):
    kernel_size: int = 1
    bilinear: bool = True

    def compute(self, image: Tensor, flow: Tensor) -> Tensor:
        return F.resample2d(image, flow, self.kernel_size, self.bilinear)


@dataclass(eq=False)
class Correlation(Configured):
    """The defaults are FlowNet2's."""

    pad_size: int = 20
    kernel_size: int = 1
    max_displacement: int = 20
    stride1: int = 1
    stride2: int = 2

    def compute(self, a: Tensor, b: Tensor) -> Tensor:
        return F.correlation(
            a, b, self.pad_size, self.kernel_size, self.max_displacement, self.stride1, self.stride2
        )
