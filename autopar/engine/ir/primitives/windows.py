"""Sliding windows (im2col and col2im), and convolution."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..factors import Factor, FactorRule, axis_factors
from ..graph import Value
from ..primitive import Backward, Cotangents, Primitive
from ..types import ShapeError, TensorType, accumulator
from .contraction import Contract
from .elementwise import cast
from .shape import Rearrangement, along, as_slice


@dataclass(frozen=True)
class Window:
    """A window that slides along an axis of `length` elements, padding included."""

    length: int
    size: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        if self.span > self.length:
            raise ShapeError(f"a window that spans {self.span} elements doesn't fit an axis of {self.length}")
        return (self.length - self.span) // self.stride + 1

    @property
    def taps(self) -> list[range]:
        """For each offset in the window, the indices that the successive windows read at it."""
        starts = range(0, self.span, self.dilation)
        return [range(start, start + (self.count - 1) * self.stride + 1, self.stride) for start in starts]


@dataclass(frozen=True)
class Unfold(Rearrangement):
    """The windows along `axis` (im2col): that axis counts the windows, and a new last axis runs within each."""

    axis: int
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape((*x.resized(self.axis, self.window.count).shape, self.window.size))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        every = sliding_window_view(x, self.window.span, self.axis)
        return every[along(self.axis, slice(None, None, self.window.stride))][..., :: self.window.dilation]

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return Fold(self.axis, self.window)(d_out)

    def factors(self, x: TensorType) -> FactorRule:
        rest = axis_factors(x.ndim, replicated=[self.axis])
        return FactorRule(inputs=[rest], outputs=[[*rest, None]], linear=[(0,)])


@dataclass(frozen=True)
class Fold(Primitive):
    """Overlap-add of windows (col2im): the transpose of Unfold."""

    axis: int
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(x.shape[:-1]).resized(self.axis, self.window.length)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        total = np.zeros(self.infer(TensorType(x.shape, x.dtype)).shape, accumulator(x.dtype))
        for offset, indices in enumerate(self.window.taps):
            total[along(self.axis, as_slice(indices))] += x[..., offset]
        return total.astype(x.dtype, copy=False)

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return Unfold(self.axis, self.window)(d_out)

    def factors(self, x: TensorType) -> FactorRule:
        rest = axis_factors(x.ndim - 1, replicated=[self.axis])
        return FactorRule(inputs=[[*rest, None]], outputs=[rest], linear=[(0,)])


ConvTensor = Literal["image", "kernel", "features"]
_CHANNELS: dict[ConvTensor, str] = {"image": "ngc", "kernel": "goc", "features": "ngo"}


@dataclass(frozen=True)
class Convolution(Primitive):
    """A convolution, or either of its gradients.

    Three tensors take part: an image `[batch, groups, in, *lengths]`, a kernel `[groups, out, in, *sizes]`
    and features `[batch, groups, out, *counts]`. The primitive computes the one named by `result` from the
    other two, in that order, so its gradients are the same primitive with another `result`.
    """

    windows: tuple[Window, ...]
    result: ConvTensor = "features"
    padding: tuple[tuple[int, int], ...] = ()
    """The zeros before and after the image along each axis, which the windows' lengths include."""
    dtype: np.dtype | None = None
    """As Contract's: float32, for a result of 16-bit operands that isn't rounded."""

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in super().attributes.items() if value is not None}

    @property
    def inside(self) -> list[range]:
        """Where the image lies along each padded axis."""
        sides = zip(self.windows, self.padding or [(0, 0)] * len(self.windows), strict=True)
        return [range(before, window.length - after) for window, (before, after) in sides]

    @property
    def operands(self) -> list[ConvTensor]:
        return [role for role in _CHANNELS if role != self.result]

    def _extent(self, role: ConvTensor) -> tuple[int, ...]:
        if role == "image":
            return tuple(map(len, self.inside))
        return tuple(window.size if role == "kernel" else window.count for window in self.windows)

    def _channels(self, a: TensorType, b: TensorType) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for role, operand in zip(self.operands, (a, b), strict=True):
            pairs = zip(_CHANNELS[role], operand.shape, strict=False)
            if operand.shape[3:] != self._extent(role) or any(sizes.setdefault(c, n) != n for c, n in pairs):
                first, second = self.operands
                raise ShapeError(f"{first} {a.shape} and {second} {b.shape} don't make a convolution")
        return sizes

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if a.dtype != b.dtype:
            raise TypeError(f"{a} and {b} can't be convolved: their dtypes differ")
        sizes = self._channels(a, b)
        shape = (*(sizes[letter] for letter in _CHANNELS[self.result]), *self._extent(self.result))
        return TensorType(shape, a.dtype if self.dtype is None else self.dtype)

    def as_contraction(self) -> Contract:
        """The equivalent matmul, over an image that has been unfolded along each of its spatial axes in turn."""
        counts, sizes = "XYZ"[: len(self.windows)], "xyz"[: len(self.windows)]
        spatial: dict[ConvTensor, str] = {"image": counts + sizes, "kernel": sizes, "features": counts}
        left, right, result = (_CHANNELS[role] + spatial[role] for role in (*self.operands, self.result))
        return Contract(left, right, result)

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        # Each matmul is arranged so that copies into or out of the image move whole rows.
        matmul = self.as_contraction()
        if self.dtype is not None:
            a, b = a.astype(self.dtype), b.astype(self.dtype)
        if self.result == "image":
            return self._folded(matmul.evaluate(a, b))
        if any(map(any, self.padding)):
            a = np.pad(a, [(0, 0)] * 3 + list(self.padding))
        for axis, window in enumerate(self.windows, 3):
            a = Unfold(axis, window).evaluate(a)
        if self.result == "features":
            return Contract(matmul.right, matmul.left, matmul.result).evaluate(b, a)
        return matmul.evaluate(a, b)

    def _folded(self, patches: np.ndarray) -> np.ndarray:
        """Fold along every axis at once."""
        image = np.zeros(
            patches.shape[:3] + tuple(window.length for window in self.windows), accumulator(patches.dtype)
        )
        taps = [list(map(as_slice, window.taps)) for window in self.windows]
        for offsets in np.ndindex(self._extent("kernel")):
            indices = (slices[offset] for slices, offset in zip(taps, offsets, strict=True))
            image[(..., *indices)] += patches[(..., *offsets)]
        return image[(slice(None),) * 3 + tuple(map(as_slice, self.inside))].astype(patches.dtype, copy=False)

    def pull_back(self, backward: Backward) -> Cotangents:
        (d_out,) = backward.cotangents
        assert d_out is not None
        known = dict(zip(self.operands, backward.inputs, strict=True))
        transposes = [
            replace(
                self, result=role, dtype=None if (wide := backward.cotangent_dtype(x)) == x.dtype else wide
            )
            for role, x in known.items()
        ]
        known[self.result] = cast(d_out, backward.inputs[0].dtype)
        return [
            transpose(*(known[role] for role in transpose.operands)) if wanted else None
            for transpose, wanted in zip(transposes, backward.wanted, strict=True)
        ]

    def factors(self, a: TensorType, b: TensorType) -> FactorRule:
        def dimensions(role: ConvTensor) -> list[Factor | None]:
            return [*_CHANNELS[role], *[None] * len(self.windows)]

        return FactorRule(
            list(map(dimensions, self.operands)), [dimensions(self.result)], linear=[(0,), (1,)]
        )

    def flops(self, *operands: TensorType) -> int:
        steps = (*self._channels(*operands).values(), *self._extent("kernel"), *self._extent("features"))
        return 2 * math.prod(steps)
