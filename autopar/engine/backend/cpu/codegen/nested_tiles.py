"""The inner routines of products that sum over a nest of loops. Each makes one tile, in registers."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ....ir.types import INT64
from .emitter import Index, LLVMFunction, LLVMSource
from .pointers import Pointer
from .prefetch import Fetcher
from .vectors import Vector, VectorVariable


class TileShape(NamedTuple):
    dtype: np.dtype
    rows: int
    """Of registers."""
    vectors: int
    lanes: int
    abreast: int
    is_depthwise: bool
    is_ragged: bool
    """Whether vectors of the left operand may reach past its last column."""
    fetches: int
    """How many lines to prefetch in each turn of the innermost loop."""


class _RegisterTile:
    """`tile = start + a @ panel`. It prefetches the `count` addresses listed at `wishes` meanwhile."""

    def __init__(self, shape: TileShape, *numbers: str) -> None:
        pointers = ("a", "panel", "start", "tile", "wishes")
        numbers = ("count", "columns", *numbers)
        self.shape = shape
        self.function = function = LLVMFunction(
            **dict.fromkeys(pointers, "ptr"), **dict.fromkeys(numbers, "i64")
        )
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
        self._sums = [[VectorVariable(zero) for _ in self._starts] for _ in range(shape.rows)]

    def fetcher(self, turns: Index) -> Fetcher:
        return Fetcher(self._wishes, self._count, turns, self.shape.fetches)

    def add_term(self, rows: Sequence[Pointer], panel: Pointer) -> None:
        lanes, abreast = self.shape.lanes, self.shape.abreast
        vectors = [(panel + start).load(lanes) for start in self._starts]
        for row, sums in zip(rows, self._sums, strict=True):
            same = (
                None
                if self.shape.is_depthwise
                else row.load(abreast).shuffled([*range(abreast)] * (lanes // abreast))
            )
            for start, mask, vector, total in zip(self._starts, self._masks, vectors, sums, strict=True):
                total.set((same or (row + start).load(lanes, mask=mask)).times_plus(vector, total.get()))

    def sums(self) -> list[list[list[Vector]]]:
        """For each row of registers, and each of the elements abreast in it, the sums of all columns."""
        return [_untangled([total.get() for total in row], self.shape.abreast) for row in self._sums]

    def finish(self, rows: Iterable[Iterable[Vector]], adds: bool) -> LLVMSource:
        for cell, total in enumerate(itertools.chain.from_iterable(rows)):
            place = cell * total.lanes
            (self._tile + place).store(total + (self._start + place).load(total.lanes) if adds else total)
        return self.function.finish()


def _untangled(vectors: list[Vector], count: int) -> list[list[Vector]]:
    """Every `count`th of their lanes, starting from each of the first `count`."""
    if count == 1:
        return [vectors]
    lanes, pairs = vectors[0].lanes, list(itertools.zip_longest(vectors[::2], vectors[1::2]))
    evens, odds = (
        _untangled([a.shuffled(range(first, 2 * lanes if b else lanes, 2), b) for a, b in pairs], count // 2)
        for first in (0, 1)
    )
    return [part for both in zip(evens, odds, strict=True) for part in both]


def terms_a_turn(length: int, abreast: int) -> int:
    return next(count * abreast for count in (2, 3, 1) if length % (count * abreast) == 0)


@functools.cache
def multiply_gathered(shape: TileShape, length: int, stride: int, runs: int) -> LLVMSource:
    """Over the runs from `first` to `stop`, each of `length` terms that lie `stride` apart in `a`.

    `a` is a table with the addresses of all `runs` for each row. A run starts `shift` elements after its address.
    """
    tile = _RegisterTile(shape, "first", "stop", "shift")
    function, (first, stop, shift) = tile.function, tile.numbers
    width, together = shape.vectors * shape.lanes // shape.abreast, terms_a_turn(length, shape.abreast)
    fetcher = tile.fetcher((stop - first) * (length // together))
    with function.loop(stop, start=first) as run:
        entries = tile.a.to(INT64) + run
        rows = [(entries + row * runs).read_pointer(shape.dtype) + shift for row in range(shape.rows)]
        panel = tile.panel + run * (length * width)
        with function.loop(length, together) as turn:
            fetcher.turn()
            for k in (turn + term for term in range(0, together, shape.abreast)):
                tile.add_term([row + k * stride for row in rows], panel + k * width)
    totals = (
        [functools.reduce(operator.add, parts) for parts in zip(*row, strict=True)] for row in tile.sums()
    )
    return tile.finish(totals, adds=False)


@functools.cache
def multiply_nested(shape: TileShape, row_stride: int, strides: tuple[tuple[int, int], ...]) -> LLVMSource:
    """Over a nest of loops, whose sizes are arguments. Each has a stride in `a` and one in the panel."""
    tile = _RegisterTile(shape, *(f"size{loop}" for loop in range(len(strides))))
    fetcher = tile.fetcher(functools.reduce(Index.__mul__, tile.numbers))
    with contextlib.ExitStack() as nest:
        a, panel = tile.a, tile.panel
        for size, (in_a, in_panel) in zip(tile.numbers, strides, strict=True):
            index = nest.enter_context(tile.function.loop(size))
            a, panel = a + index * in_a, panel + index * in_panel
        fetcher.turn()
        tile.add_term([a + row * shape.abreast * row_stride for row in range(shape.rows)], panel)
    return tile.finish(itertools.chain.from_iterable(tile.sums()), adds=True)
