"""Attention's small GEMMs: on matrices in scratch memory, whose sizes are known only at run time."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....ir.types import INT64
from .body import KernelFrame
from .emitter import Index, LLVMFunction, LLVMSource
from .pointers import Pointer
from .vectors import Vector, VectorVariable


class Matrix(NamedTuple):
    start: Pointer
    row_stride: int
    column_stride: int = 1

    def at(self, row: Index | int, column: Index | int = 0) -> "Matrix":
        offset = self.start.function.dot(list(map(self.start.function.index, (row, column))), self[1:])
        return self._replace(start=self.start + offset)

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.column_stride, self.row_stride)


class Tile(NamedTuple):
    """The register tile of a matmul."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Multiplier:
    """Emits matmuls that work through one prefetch list, each continuing where the last left off."""

    def __init__(self, frame: KernelFrame, tile: Tile) -> None:
        self._function, self._tile = frame.function, tile
        self._queue = frame.scratch(2, INT64)
        """The next entry of the prefetch list, and the list's end."""

    def prefetch(self, prefetches: Pointer, count: Index) -> None:
        for place, pointer in enumerate((prefetches, prefetches + count)):
            self._function.do(f"store ptr {pointer}, ptr {self._queue + place}")

    def __call__(
        self, c: Matrix, a: Matrix, b: Matrix, sizes: Sequence[Index | int], adds: bool = False
    ) -> None:
        """`c = a @ b`, or `c += a @ b`, where `sizes` are M, N and K.

        All three are padded to whole tiles. `b` and `c` are dense within each tile's width of columns.
        """
        numbers = [("i64", number) for number in (*sizes, c.row_stride, b.column_stride)]
        pointers = [("ptr", pointer) for pointer in (c.start, a.start, b.start, self._queue)]
        routine = _multiply(c.start.dtype, self._tile, a.row_stride, a.column_stride, b.row_stride, adds)
        self._function.call(routine, "void", *pointers, *numbers)


@functools.cache
def _multiply(dtype: np.dtype, tile: Tile, a_row: int, a_column: int, b_row: int, adds: bool) -> LLVMSource:
    """The matmul routine. Its inner loop's strides are constants, or it would run out of address registers."""
    numbers = ("rows", "columns", "depth", "c_row", "b_column")
    function = LLVMFunction(**dict.fromkeys(["c", "a", "b", "queue"], "ptr"), **dict.fromkeys(numbers, "i64"))
    c, a, b = (Pointer(function, f"%{name}", dtype) for name in "cab")
    rows, columns, depth, c_row, b_column = (Index(function, f"%{name}") for name in numbers)
    starts, lanes = range(0, tile.width, tile.lanes), tile.lanes

    with function.loop(columns, tile.width) as column, function.loop(rows, tile.rows) as first:
        zero = Vector.filled(function, 0, dtype, lanes)
        sums = [[VectorVariable(zero) for _ in starts] for _ in range(tile.rows)]
        band, panel = a + first * a_row, b + column * b_column

        def add_terms(k: Index, count: int) -> None:
            left, right = band + k * a_column, panel + k * b_row
            for term in range(count):
                vectors = [(right + (term * b_row + start)).load(lanes) for start in starts]
                for i, row in enumerate(sums):
                    factor = (left + (i * a_row + term * a_column)).load(1).splat(lanes)
                    for total, vector in zip(row, vectors, strict=True):
                        total.set(factor.fma(vector, total.get()))

        prefetches, pace = _take(Pointer(function, "%queue", INT64), depth // 2)
        with function.loop(depth // 2) as pair:
            (prefetches + pair * pace).read_pointer(dtype).prefetch()
            add_terms(pair * 2, 2)
        with function.when(depth % 2 >= 1):
            add_terms(depth - 1, 1)

        for i, row in enumerate(sums):
            with function.when(first + i < rows):
                line = c + ((first + i) * c_row + column)
                for total, start in zip(row, starts, strict=True):
                    cell = line + start
                    cell.store(total.get() + cell.load(lanes) if adds else total.get())
    return function.finish()


def _take(queue: Pointer, count: Index) -> tuple[Pointer, Index]:
    """Dequeue `count` prefetch addresses. Returns them and their stride, which is 0 if too few are left."""
    function, prefetches = queue.function, queue.read_pointer(INT64)
    is_spent = (prefetches + count).address >= (queue + 1).read_index()
    pace = function.index(1).replaced(is_spent, 0)
    function.do(f"store ptr {prefetches + count * pace}, ptr {queue}")
    return prefetches.replaced(is_spent, queue), pace
