"""Layer ops that only old scripts use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..._keys import warn_of_no_effect
from ...common.dtype import float32, int32, uint8
from ...common.tensor import Tensor, wrap
from ...engine.ir import random
from ...engine.ir.types import FLOAT64, ShapeError
from .. import function as F
from .._base import Operand, refuse_when_run
from .._classes import class_for
from .._settings import Configured, at_least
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
    "NPUAllocFloatStatus",
    "NPUClearFloatStatus",
    "NPUGetFloatStatus",
    "ResizeBilinear",
    "UniformCandidateSampler",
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


@dataclass(eq=False)
class DropoutGenMask(Configured):
    """A bit for each element of `shape`, in a flat tensor of bytes that is rounded up to 128 bits."""

    Seed0: int = 0
    Seed1: int = 0

    def check(self) -> None:
        self._stream = own_stream(self.Seed0, self.Seed1)

    def compute(self, shape: Sequence[int], keep_prob: Operand) -> Tensor:
        return _packed(survivors((16 * math.ceil(math.prod(shape) / 128), 8), 1 - keep_prob, self._stream))

    def _compute_pinned(self, *args: Any, **kwargs: Any) -> Tensor:
        warn_of_no_effect("the pin of DropoutGenMask", ": pin DropoutDoMask instead")
        return self.compute(*args, **kwargs)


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


@dataclass(eq=False)
class UniformCandidateSampler(Configured):
    """`num_sampled` classes below `range_max`, and how often each true and each sampled one is expected among them.

    `remove_accidental_hits` needs `unique`, and draws a true class only when no other is left.
    """

    num_true: int
    num_sampled: int
    unique: bool
    range_max: int
    seed: int = 0
    remove_accidental_hits: bool = False

    def check(self) -> None:
        at_least("num_true", self.num_true), at_least("num_sampled", self.num_sampled)
        at_least("range_max", self.range_max, self.num_sampled if self.unique else 1)
        if self.remove_accidental_hits and not self.unique:
            raise ValueError("'remove_accidental_hits' needs unique=True")
        self._stream = own_stream(self.seed, self.seed)

    def compute(self, true_classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if true_classes.shape[1:] != (self.num_true,):
            raise ShapeError(
                f"'true_classes' should be (batch, {self.num_true}), but is {true_classes.shape}"
            )
        count = self.range_max if self.unique else self.num_sampled
        draws = wrap(random.uniform(random.bits(self._stream.draw(), (count,)), FLOAT64))
        if self.unique and self.remove_accidental_hits:
            draws = draws - (true_classes.reshape(-1, 1) == F.arange(count)).any(0)
        sampled = F.topk(draws, self.num_sampled)[1] if self.unique else draws * self.range_max
        expected = self.num_sampled / self.range_max
        counts = (F.full(shape, expected, dtype=float32) for shape in (true_classes.shape, sampled.shape))
        return sampled.astype(true_classes.dtype), next(counts), next(counts)


class NPUAllocFloatStatus(Primitive):
    """Eight zeros, for `NPUGetFloatStatus`."""

    def compute(self, status: Tensor | None = None) -> Tensor:
        return F.zeros((8,), float32)


class NPUClearFloatStatus(NPUAllocFloatStatus):
    pass


class NPUGetFloatStatus(NPUAllocFloatStatus):
    """It can be compiled, but not run: only an Ascend has a register of overflows."""

    def compute(self, status: Tensor | None = None) -> Tensor:
        refuse_when_run("only an Ascend records overflows: check the gradients with ops.isfinite")
        return super().compute(status)
