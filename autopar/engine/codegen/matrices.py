"""Small matrices in scratch memory, whose sizes are known only at run time: copying and multiplying them."""

import functools
from typing import NamedTuple

import numpy as np

from ..ir.types import INT64
from .body import Frame
from .emitter import Function, Index, Source
from .vectors import Pointer, Variable, Vector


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
    """The part of a product that stays in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Multiplier:
    """Its products work through a list of addresses to prefetch, each going on where the last left off."""

    def __init__(self, frame: Frame, tile: Tile) -> None:
        self._function, self._tile = frame.function, tile
        self._queue = frame.scratch(2, INT64)
        """The next wish, and the end of the list."""

    def prefetch(self, wishes: Pointer, count: Index) -> None:
        for place, pointer in enumerate((wishes, wishes + count)):
            self._function.do(f"store ptr {pointer}, ptr {self._queue + place}")

    def __call__(self, c: Matrix, a: Matrix, b: Matrix, *sizes: Index | int, adds: bool = False) -> None:
        """`c = a @ b`, or `c += a @ b`, for `sizes` of rows, columns and depth.

        `b` and `c` are dense within each tile's width of columns, and have room for a whole number of those.
        """
        numbers = [("i64", number) for number in (*sizes, c.row_stride, *a[1:], *b[1:], int(adds))]
        pointers = [("ptr", pointer) for pointer in (c.start, a.start, b.start, self._queue)]
        self._function.call(_multiply(c.start.dtype, self._tile), "void", *pointers, *numbers)


@functools.cache
def _multiply(dtype: np.dtype, tile: Tile) -> Source:
    numbers = ("rows", "columns", "depth", "c_row", "a_row", "a_column", "b_row", "b_column", "adds")
    function = Function(**dict.fromkeys("cab", "ptr"), queue="ptr", **dict.fromkeys(numbers, "i64"))
    c, a, b = (Pointer(function, f"%{name}", dtype) for name in "cab")
    rows, columns, depth, c_row, a_row, a_column, b_row, b_column, adds = (
        Index(function, f"%{name}") for name in numbers
    )
    queue = Pointer(function, "%queue", INT64)
    starts = range(0, tile.width, tile.lanes)

    with function.loop(columns, tile.width) as column, function.loop(rows, tile.rows) as first:

        def row(i: int) -> Index:
            """Those past the last repeat it, and store the same sums again."""
            return (first + i).at_most(rows - 1)

        def cells() -> list[Pointer]:
            lines = [c + (row(i) * c_row + column) for i in range(tile.rows)]
            return [line + start for line in lines for start in starts]

        zero = Vector.filled(function, 0, dtype, tile.lanes)
        sums = [Variable(zero) for _ in range(tile.rows * tile.vectors)]
        with function.when(adds >= 1):
            for total, cell in zip(sums, cells(), strict=True):
                total.set(cell.load(tile.lanes))
        a_rows, panel = [a + row(i) * a_row for i in range(tile.rows)], b + column * b_column

        def add_term(k: Index) -> None:
            along, line = k * a_column, panel + k * b_row
            vectors = [(line + start).load(tile.lanes) for start in starts]
            for i, start in enumerate(a_rows):
                factor = (start + along).load(1).spread(tile.lanes)
                for total, vector in zip(sums[i * tile.vectors :], vectors, strict=False):
                    total.set(factor.times_plus(vector, total.get()))

        wishes, pairs = queue.read_pointer(INT64), depth // 2
        is_spent = (wishes + pairs).address >= (queue + 1).read_index()
        pace = function.index(1).replaced(is_spent, 0)
        function.do(f"store ptr {wishes + pairs * pace}, ptr {queue}")
        wishes = wishes.replaced(is_spent, queue)
        with function.loop(pairs) as pair:
            (wishes + pair * pace).read_pointer(dtype).prefetch()
            add_term(pair * 2)
            add_term(pair * 2 + 1)
        with function.when(depth % 2 >= 1):
            add_term(depth - 1)
        for total, cell in zip(sums, cells(), strict=True):
            cell.store(total.get())
    return function.finish()
