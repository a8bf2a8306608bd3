"""The data-movement primitives: broadcast, reshape, transpose, slice, pad and concat."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..factors import Factor, FactorRule, LocalShard, axis_factors, broadcast_factors
from ..graph import Value, constant
from ..primitive import Cotangents, Primitive
from ..types import Shape, ShapeError, TensorType, broadcast_shapes, region_shape


@dataclass(frozen=True)
class Rearrangement(Primitive):
    def flops(self, *operands: TensorType) -> int:
        return 0


def along(axis: int, part: slice) -> tuple[slice, ...]:
    """The NumPy index that takes `part` of one axis."""
    return (slice(None),) * axis + (part,)


def _all_but(axis: int, *operands: TensorType) -> FactorRule:
    """The factor rule of a linear primitive that can't shard `axis`."""
    rest = axis_factors(operands[0].ndim, replicated=[axis])
    return FactorRule(inputs=[rest] * len(operands), outputs=[rest], linear=[range(len(operands))])


@dataclass(frozen=True)
class Broadcast(Rearrangement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if broadcast_shapes(x.shape, self.shape) != self.shape:
            raise ShapeError(f"shape {x.shape} can't be broadcast to {self.shape}")
        return x.with_shape(self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        from .reduction import sum_to  # each is the other's gradient

        return sum_to(d_out, x.shape)

    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule(
            [broadcast_factors(x.shape, self.shape)], [axis_factors(len(self.shape))], linear=[(0,)]
        )

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        return [broadcast(operands[0], region_shape(shard.outputs[0]))]


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else Broadcast(tuple(shape))(x)


def full(type: TensorType, fill: float) -> Value:
    return broadcast(constant(fill, type.dtype), type.shape)


def zeros_like(x: Value) -> Value:
    return full(x.type, 0)


def or_zeros(cotangents: Cotangents, values: Sequence[Value]) -> list[Value]:
    """The cotangents of `values`, with materialized zeros in place of None."""
    return [
        zeros_like(value) if term is None else term for term, value in zip(cotangents, values, strict=True)
    ]


@dataclass(frozen=True)
class Reshape(Rearrangement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if math.prod(self.shape) != x.size or min(self.shape, default=0) < 0:
            raise ShapeError(f"shape {x.shape}, of {x.size} elements, can't be reshaped to {self.shape}")
        return x.with_shape(self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return reshape(d_out, x.shape)

    def factors(self, x: TensorType) -> FactorRule:
        # Two dimensions share their major factor if the dimensions before each have the same number of elements.
        def outside(shape: Shape) -> list[Factor | None]:
            return [
                math.prod(shape[:axis]) if size > 1 and x.size else None for axis, size in enumerate(shape)
            ]

        before, after = outside(x.shape), outside(self.shape)
        return FactorRule(
            inputs=[[factor if factor in after else None for factor in before]],
            outputs=[[factor if factor in before else None for factor in after]],
            linear=[(0,)],
        )

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        return [reshape(operands[0], region_shape(shard.outputs[0]))]


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


@dataclass(frozen=True)
class Transpose(Rearrangement):
    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.ndim)):
            raise ShapeError(f"{self.order} is not an order of the axes of shape {x.shape}")
        return x.with_shape([x.shape[axis] for axis in self.order])

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return transpose(d_out, [self.order.index(axis) for axis in range(x.ndim)])

    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule(inputs=[axis_factors(x.ndim)], outputs=[self.order], linear=[(0,)])


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.ndim)) else Transpose(tuple(order))(x)


@dataclass(frozen=True)
class Slice(Rearrangement):
    """The elements at `indices` along one axis. They may run backwards."""

    axis: int
    indices: range

    def infer(self, x: TensorType) -> TensorType:
        _check_indices(self.indices, x.shape, self.axis)
        return x.resized(self.axis, len(self.indices))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x[along(self.axis, as_slice(self.indices))]

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return pad(d_out, self.axis, self.indices, x.shape[self.axis])

    def factors(self, x: TensorType) -> FactorRule:
        return _all_but(self.axis, x)


def slice_axis(x: Value, axis: int, indices: range) -> Value:
    return x if indices == range(x.shape[axis]) else Slice(axis, indices)(x)


@dataclass(frozen=True)
class Pad(Rearrangement):
    """Zeros, `size` long on one axis, with the operand's elements at `indices`: the transpose of Slice."""

    axis: int
    indices: range
    size: int

    def infer(self, x: TensorType) -> TensorType:
        result = x.resized(self.axis, self.size)
        _check_indices(self.indices, result.shape, self.axis)
        if len(self.indices) != x.shape[self.axis]:
            raise ShapeError(f"axis {self.axis} of shape {x.shape} doesn't fill {self.indices}")
        return result

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        padded = np.zeros((*x.shape[: self.axis], self.size, *x.shape[self.axis + 1 :]), x.dtype)
        padded[along(self.axis, as_slice(self.indices))] = x
        return padded

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return slice_axis(d_out, self.axis, self.indices)

    def factors(self, x: TensorType) -> FactorRule:
        return _all_but(self.axis, x)


def pad(x: Value, axis: int, indices: range, size: int) -> Value:
    return x if indices == range(size) else Pad(axis, indices, size)(x)


def as_slice(indices: range) -> slice:
    if not indices:
        return slice(0, 0)
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)


def _check_indices(indices: range, shape: Shape, axis: int) -> None:
    if indices and not (0 <= indices[0] < shape[axis] and 0 <= indices[-1] < shape[axis]):
        raise ShapeError(f"{indices} reaches outside axis {axis} of shape {shape}")


@dataclass(frozen=True)
class Concat(Rearrangement):
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        for part in parts:
            if part.dtype != parts[0].dtype:
                raise TypeError(f"{parts[0]} and {part} can't be joined: their dtypes differ")
            if part.ndim != parts[0].ndim or part.resized(self.axis, 0) != parts[0].resized(self.axis, 0):
                raise ShapeError(
                    f"shapes {parts[0].shape} and {part.shape} can't be joined on axis {self.axis}"
                )
        return parts[0].resized(self.axis, sum(part.shape[self.axis] for part in parts))

    def evaluate(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def gradient(self, d_out: Value, out: Value, *parts: Value) -> list[Value]:
        edges = itertools.accumulate((part.shape[self.axis] for part in parts), initial=0)
        return [slice_axis(d_out, self.axis, range(start, stop)) for start, stop in itertools.pairwise(edges)]

    def factors(self, *parts: TensorType) -> FactorRule:
        return _all_but(self.axis, *parts)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else Concat(axis)(*parts)
