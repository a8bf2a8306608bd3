"""The inner routines of products that sum over a nest of loops. Each makes one tile, in registers."""

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir.types import INT64
from .emitter import Function, Index, Source
from .prefetch import Fetcher
from .vectors import Pointer, Variable, Vector


class TileShape(NamedTuple):
    dtype: np.dtype
    rows: int
    vectors: int
    lanes: int
    is_depthwise: bool
    is_ragged: bool
    """Whether vectors of the left operand may reach past its last column."""
    fetches: int
    """How many lines to prefetch in each turn of the innermost loop."""


class _Tile:
    """`tile = start + a @ panel`. It prefetches the `count` addresses listed at `wishes` meanwhile."""

    def __init__(self, shape: TileShape, *numbers: str) -> None:
        pointers = ("a", "panel", "start", "tile", "wishes")
        numbers = ("count", "columns", *numbers)
        self.shape = shape
        self.function = function = Function(**dict.fromkeys(pointers, "ptr"), **dict.fromkeys(numbers, "i64"))
        self.a, self.panel, self._start, self._tile, self._wishes = (
            Pointer(function, f"%{name}", shape.dtype) for name in pointers
        )
        self._count, columns, *self.numbers = (Index(function, f"%{name}") for name in numbers)
        self._starts = range(0, shape.vectors * shape.lanes, shape.lanes)
        self._masks = [
            Vector.first_lanes(function, columns - start, shape.lanes) if shape.is_ragged else None
            for start in self._starts
        ]
        zero = Vector.filled(function, 0, shape.dtype, shape.lanes)
        self._sums = [[Variable(zero) for _ in self._starts] for _ in range(shape.rows)]

    def fetcher(self, turns: Index) -> Fetcher:
        return Fetcher(self._wishes, self._count, turns, self.shape.fetches)

    def add_term(self, rows: Sequence[Pointer], panel: Pointer) -> None:
        lanes = self.shape.lanes
        vectors = [(panel + start).load(lanes) for start in self._starts]
        for row, sums in zip(rows, self._sums, strict=True):
            same = None if self.shape.is_depthwise else row.load(1).spread(lanes)
            for start, mask, vector, total in zip(self._starts, self._masks, vectors, sums, strict=True):
                total.set((same or (row + start).load(lanes, mask=mask)).times_plus(vector, total.get()))

    def finish(self, adds: bool) -> Source:
        lanes = self.shape.lanes
        for cell, variable in enumerate(total for row in self._sums for total in row):
            total = variable.get()
            (self._tile + cell * lanes).store(
                total + (self._start + cell * lanes).load(lanes) if adds else total
            )
        return self.function.finish()


def terms_a_turn(length: int) -> int:
    return length if length <= 3 else next((count for count in (2, 3) if length % count == 0), 1)


@functools.cache
def multiply_gathered(shape: TileShape, length: int, stride: int, runs: int) -> Source:
    """Over the runs from `first` to `stop`, each of `length` terms that lie `stride` apart in `a`.

    `a` is a table with the addresses of all `runs` for each row. A run starts `shift` elements after its address.
    """
    tile = _Tile(shape, "first", "stop", "shift")
    function, (first, stop, shift) = tile.function, tile.numbers
    width, together = shape.vectors * shape.lanes, terms_a_turn(length)
    fetcher = tile.fetcher((stop - first) * (length // together))
    with function.loop(stop, start=first) as run:
        entries = tile.a.to(INT64) + run
        rows = [(entries + row * runs).read_pointer(shape.dtype) + shift for row in range(shape.rows)]
        panel = tile.panel + run * (length * width)
        with function.loop(length, together) as turn:
            fetcher.turn()
            for k in (turn + term for term in range(together)):
                tile.add_term([row + k * stride for row in rows], panel + k * width)
    return tile.finish(adds=False)


@functools.cache
def multiply_nested(shape: TileShape, row_stride: int, strides: tuple[tuple[int, int], ...]) -> Source:
    """Over a nest of loops, whose sizes are arguments. Each has a stride in `a` and one in the panel."""
    tile = _Tile(shape, *(f"size{loop}" for loop in range(len(strides))))
    fetcher = tile.fetcher(functools.reduce(Index.__mul__, tile.numbers))
    with contextlib.ExitStack() as nest:
        a, panel = tile.a, tile.panel
        for size, (in_a, in_panel) in zip(tile.numbers, strides, strict=True):
            index = nest.enter_context(tile.function.loop(size))
            a, panel = a + index * in_a, panel + index * in_panel
        fetcher.turn()
        tile.add_term([a + row * row_stride for row in range(shape.rows)], panel)
    return tile.finish(adds=True)
