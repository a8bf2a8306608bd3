"""Layer ops that only old scripts use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...common.dtype import int32, uint8
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .. import function as F
from .._base import Operand
from .._classes import class_for
from .._settings import Configured
from ..function._operands import require_ndim
from ..function._spatial import extended
from ..function.dropouts import own_stream, survivors
from ..operations.nn_ops.activation import GeLU
from ..operations.nn_ops.convolution import Conv2DTranspose
from ..operations.nn_ops.image import Resizing
from ..primitive import Primitive

__all__ = [
    "Conv2DBackpropInput",
    "DropoutDoMask",
    "DropoutGenMask",
    "FastGelu",
    "Gelu",
    "ReLUV2",
    "ResizeBilinear",
]

_BIT_VALUES = [1 << place for place in range(8)]


def _packed(bits: Tensor) -> Tensor:
    """Bytes from booleans whose last axis has 8, lowest first."""
    return F.sum(F.where(bits, Tensor(_BIT_VALUES, int32), 0), -1).astype(uint8)


class Gelu(GeLU):
    pass


FastGelu = class_for("FastGelu", F.fast_gelu)


class Conv2DBackpropInput(Conv2DTranspose):
    pass


class ResizeBilinear(Resizing):
    def compute(self, x: Tensor) -> Tensor:
        return F.resize_bilinear(x, self.size, self.align_corners, self.half_pixel_centers)


class ReLUV2(Primitive):
    """ReLU of an NCHW tensor, and where it is positive: a bit each, in blocks of 16 channels (32 of bytes)."""

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        require_ndim("x", x, 4)
        (batch, channels, height, width), block = x.shape, 32 if x.itemsize == 1 else 16
        bits = extended(x > 0, 1, 0, -channels % block).reshape(batch, -1, block, height, width)
        return F.relu(x), _packed(
            F.transpose(bits, (0, 1, 3, 4, 2)).reshape(batch, -1, height, width, block // 8, 8)
        )


@dataclass(eq=False)
class DropoutGenMask(Configured):
    """A bit for each element of `shape`, in a flat tensor of bytes that is rounded up to 128 bits."""

    Seed0: int = 0
    Seed1: int = 0

    def check(self) -> None:
        self._stream = own_stream(self.Seed0, self.Seed1)

    def compute(self, shape: Sequence[int], keep_prob: Operand) -> Tensor:
        return _packed(survivors((16 * math.ceil(math.prod(shape) / 128), 8), 1 - keep_prob, self._stream))


class DropoutDoMask(Primitive):
    """Dropout by a mask from DropoutGenMask."""

    def compute(self, x: Tensor, mask: Tensor, keep_prob: Operand) -> Tensor:
        if mask.dtype is not uint8:
            raise TypeError(f"the mask should hold UInt8, but holds {mask.dtype}")
        if 8 * mask.size < x.size:
            raise ShapeError(f"a mask of {mask.size} bytes is too short for shape {x.shape}")
        bits = (mask.reshape(-1, 1) & Tensor(_BIT_VALUES, uint8)) != 0
        kept = bits.reshape(-1)[: x.size].reshape(x.shape)
        return F.where(kept, x / keep_prob, 0).astype(x.dtype)
