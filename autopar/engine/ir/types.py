"""Tensor types (shape and dtype), and regions of tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]
Region = tuple[range, ...]
"""A rectangular slice of a tensor: its range of indices along each dimension."""

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


class ShapeError(ValueError):
    """Operands whose shapes don't fit together."""


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def region(self) -> Region:
        return tuple(range(size) for size in self.shape)

    def with_shape(self, shape: Sequence[int]) -> "TensorType":
        return TensorType(tuple(shape), self.dtype)

    def resized(self, axis: int, size: int) -> "TensorType":
        return self.with_shape((*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def accumulator(dtype: np.dtype) -> np.dtype:
    """The accumulation dtype for sums of `dtype`: 16-bit floats lose too much precision."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def with_headroom(dtype: np.dtype) -> np.dtype:
    """The dtype for intermediate results that may be far larger than the final one: float16 ends at 65504."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The broadcast shape by NumPy's rule, for sizes of any magnitude."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(f"shapes {' and '.join(map(str, shapes))} can't be broadcast together")
    return tuple(result)


def region_shape(region: Region) -> Shape:
    return tuple(map(len, region))


def region_slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in region)


def region_index(region: Region) -> Any:
    """The NumPy index of a region. Unlike the slices alone, it gives an array even of a scalar."""
    return (*region_slices(region), ...)


def overlap(a: range, b: range) -> range:
    """The intersection of two spans. Map it over two regions for theirs."""
    return range(max(a.start, b.start), min(a.stop, b.stop))


def index_within(part: Region, block: Region) -> Any:
    """The index of `part` in an array that holds only `block`."""
    return (*(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, block, strict=True)), ...)
