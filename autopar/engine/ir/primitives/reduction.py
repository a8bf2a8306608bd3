"""Primitives that run along axes: reductions, the cumulative sum and sorting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..factors import Combine, FactorRule, axis_factors
from ..graph import Value
from ..primitive import Primitive
from ..types import BOOL, FLOAT64, INT64, Shape, ShapeError, TensorType, accumulator, is_float, with_headroom
from .shape import along, broadcast, reshape, slice_axis

COMBINERS: dict[Combine, np.ufunc] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
}


def neutral(combine: Combine, dtype: np.dtype) -> Any:
    """The identity element of a reduce op, which is what an empty shard contributes."""
    if combine in ("sum", "prod"):
        return int(combine == "prod")
    if dtype == BOOL:
        return combine == "min"
    if is_float(dtype):
        return math.inf if combine == "min" else -math.inf
    return np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min


def running_total(dtype: np.dtype) -> np.dtype:
    """The dtype in which NumPy adds one term after another. A float32 total stops growing after 2**24 terms."""
    return FLOAT64 if is_float(dtype) else dtype


@dataclass(frozen=True)
class Reduce(Primitive):
    """The sum, maximum or minimum over some axes, which stay in the result with size 1."""

    combine: Combine
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if not all(0 <= axis < x.ndim for axis in self.axes):
            raise ShapeError(f"shape {x.shape} has no axes {self.axes}")
        return x.with_shape([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        wide = x.astype(accumulator(x.dtype), copy=False)
        dtype = running_total(x.dtype) if self.combine == "sum" else None
        start = neutral(self.combine, x.dtype)
        found = COMBINERS[self.combine].reduce(wide, self.axes, dtype, keepdims=True, initial=start)
        return found.astype(x.dtype)

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        from .elementwise import cast, equal  # imported late: its gradients use reductions

        if self.combine == "sum":
            return broadcast(d_out, x.shape)
        winners = cast(equal(x, out), accumulator(x.dtype))
        return cast(winners * (cast(d_out, winners.dtype) / Reduce("sum", self.axes)(winners)), x.dtype)

    def factors(self, x: TensorType) -> FactorRule:
        linear = [(0,)] if self.combine == "sum" else []
        return FactorRule(
            [axis_factors(x.ndim)], [axis_factors(x.ndim, replicated=self.axes)], self.combine, linear
        )


def reduce(combine: Combine, x: Value, axes: Iterable[int], keep_dims: bool = True) -> Value:
    from .elementwise import cast  # imported late: its gradients use reductions

    axes = tuple(sorted(axes))
    # One rank's partial sum may overflow where the whole sum doesn't.
    dtype = with_headroom(x.dtype) if combine == "sum" else x.dtype
    kept = cast(Reduce(combine, axes)(cast(x, dtype)), x.dtype) if axes else x
    return (
        kept if keep_dims else reshape(kept, [size for axis, size in enumerate(x.shape) if axis not in axes])
    )


def sum_to(x: Value, shape: Shape) -> Value:
    """Sum `x` down to `shape`: the transpose of broadcasting from it."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("sum", x, [axis for axis in range(x.ndim) if padded[axis] != x.shape[axis]]), shape)


@dataclass(frozen=True)
class CumulativeSum(Primitive):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.cumsum(x, self.axis, running_total(x.dtype)).astype(x.dtype)

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        backwards = range(x.shape[self.axis])[::-1]
        return slice_axis(self(slice_axis(d_out, self.axis, backwards)), self.axis, backwards)

    def factors(self, x: TensorType) -> FactorRule:
        rest = axis_factors(x.ndim, replicated=[self.axis])
        return FactorRule(inputs=[rest], outputs=[rest], linear=[(0,)])


@dataclass(frozen=True)
class Argsort(Primitive):
    """The indices of a stable sort along one axis. NaN is the greatest number, and -0.0 equals 0.0."""

    axis: int
    descending: bool = False
    count: int | None = None
    """How many of the first indices are wanted, if not all."""

    def infer(self, x: TensorType) -> TensorType:
        indices = TensorType(x.shape, INT64)
        return indices if self.count is None else indices.resized(self.axis, self.count)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        wide = x.astype(accumulator(x.dtype), copy=False)  # one NaN would derail a sort of bfloat16
        if self.descending:  # Reversed twice, equal elements keep their order.
            backwards = np.argsort(np.flip(wide, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backwards, self.axis)
        else:
            order = np.argsort(wide, self.axis, kind="stable")
        return order[along(self.axis, slice(self.count))].astype(INT64, copy=False)

    def factors(self, x: TensorType) -> FactorRule:
        rest = axis_factors(x.ndim, replicated=[self.axis])
        return FactorRule(inputs=[rest], outputs=[rest])


ALONG_AXIS = (Argsort, CumulativeSum)
"""The primitives each of whose results depends on other elements of its row, but on no other row."""
