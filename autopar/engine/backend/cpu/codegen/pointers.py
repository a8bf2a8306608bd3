"""Pointers of the generated code, through which vectors are loaded and stored."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....ir.types import BOOL, INT64
from .emitter import Index, LLVMFunction
from .vectors import Vector

BYTE = np.dtype(np.uint8)

_SHUFFLED_STRIDES = (-1, 2, 3, 4)
"""The strides at which a dense access and a shuffle are faster than a gather or a scatter."""


@dataclass(frozen=True, eq=False)
class Pointer:
    """A typed pointer, offset in elements. Lanes lie `stride` elements apart, or else at a vector of offsets."""

    function: LLVMFunction
    name: str
    dtype: np.dtype

    def __str__(self) -> str:
        return self.name

    def __add__(self, offset: Index | int) -> Pointer:
        if str(offset) == "0":
            return self
        return Pointer(self.function, self._moved(f"i64 {offset}"), self.dtype)

    def to(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.function, self.name, dtype)

    def replaced(self, condition: str, by: Pointer) -> Pointer:
        return Pointer(
            self.function, self.function.let(f"select i1 {condition}, ptr {by}, ptr {self}"), self.dtype
        )

    @property
    def address(self) -> Index:
        return Index(self.function, self.function.let(f"ptrtoint ptr {self} to i64"))

    def _moved(self, offset: str) -> str:
        return self.function.let(f"getelementptr [{self.dtype.itemsize} x i8], ptr {self}, {offset}")

    def load(self, lanes: int, stride: Vector | int = 1, mask: Vector | None = None) -> Vector:
        """Load a vector. Lanes outside the mask touch no memory, and are 0."""
        if self.dtype == BOOL:
            return self.to(BYTE).load(lanes, stride, mask).to(BOOL)
        if lanes > 1 and isinstance(stride, int) and stride in _SHUFFLED_STRIDES:
            first, lane_at, inside = self._span(lanes, stride, mask)
            return first.load(len(lane_at), mask=inside).shuffled(map(lane_at.index, range(lanes)))
        zeros = Vector.filled(self.function, bytes(self.dtype.itemsize), self.dtype, lanes)
        if stride == 1 and not mask:
            return zeros.let(f"load {zeros.type}, ptr {self}, align 1")
        name, where = self._masked(zeros, stride, mask, "load", "gather")
        result = self.function.call(name, zeros.type, *where, (zeros.type, zeros.name))
        return Vector(self.function, result, self.dtype, lanes)

    def store(self, value: Vector, stride: Vector | int = 1, mask: Vector | None = None) -> None:
        if self.dtype == BOOL:
            value = value.to(BYTE)
        if value.lanes > 1 and isinstance(stride, int) and stride in _SHUFFLED_STRIDES:
            first, lane_at, inside = self._span(value.lanes, stride, mask)
            first.store(value.shuffled(lane_at), mask=inside)
        elif stride == 1 and not mask:
            self.function.do(f"store {value}, ptr {self}, align 1")
        else:
            if stride == 1 and not value.is_float and value.dtype.itemsize < INT64.itemsize:
                # For AVX-512, LLVM 22 merges a truncation into a masked store and then, if the mask has one
                # lane, stores the untruncated element. A zero that it can't see through keeps the two apart.
                zero = Vector.of_index(self.address, 1).equals(0).changed("zext", value.dtype)
                value ^= zero.splat(value.lanes)
            name, where = self._masked(value, stride, mask, "store", "scatter")
            self.function.call(name, "void", (value.type, value.name), *where)

    def _span(self, lanes: int, stride: int, mask: Vector | None) -> tuple[Pointer, list[int], Vector | None]:
        """The dense vector that holds a strided one: its start, the lane at each place or `lanes`, and its mask."""
        start = min(0, (lanes - 1) * stride)
        places = range(start, start + (lanes << (abs(stride) - 1).bit_length()))
        lane_at = [lanes if place % stride else min(place // stride, lanes) for place in places]
        if mask or lanes in lane_at:
            mask = mask or Vector.first_lanes(self.function, lanes, lanes)
            mask = mask.shuffled(lane_at, mask.like(0))
        return self + start, lane_at, mask

    def _masked(
        self, value: Vector, stride: Vector | int, mask: Vector | None, dense: str, scattered: str
    ) -> tuple[str, list[tuple[str, object]]]:
        """The intrinsic for a masked access, and its arguments that say where."""
        lanes = value.lanes
        rest = [("i32", self.dtype.itemsize), (f"<{lanes} x i1>", mask.name if mask else "splat (i1 1)")]
        if stride == 1:
            return f"llvm.masked.{dense}.{value.suffix}.p0", [("ptr", self), *rest]
        offsets = stride if isinstance(stride, Vector) else Vector.counting(self.function, lanes, stride)
        addresses = (f"<{lanes} x ptr>", self._moved(str(offsets)))
        return f"llvm.masked.{scattered}.{value.suffix}.v{lanes}p0", [addresses, *rest]

    def read_index(self) -> Index:
        return Index(self.function, self.function.let(f"load i64, ptr {self}"))

    def read_pointer(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.function, self.function.let(f"load ptr, ptr {self}"), dtype)

    def prefetch(self) -> None:
        """Prefetch its line into the L2 cache. Any address is safe."""
        self.function.call("llvm.prefetch.p0", "void", ("ptr", self), ("i32", 0), ("i32", 2), ("i32", 1))
