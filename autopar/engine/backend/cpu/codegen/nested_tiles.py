"""The micro-kernels of matmuls whose K is a loop nest. Each computes one tile in registers."""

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
from .prefetch import Prefetcher
from .vectors import Vector, VectorVariable


class TileShape(NamedTuple):
    dtype: np.dtype
    rows: int
    """The number of rows of accumulator registers."""
    vectors: int
    lanes: int
    interleave: int
    is_depthwise: bool
    is_ragged: bool
    """Whether vectors of the left operand may reach past its last column."""
    fetches: int
    """The lines to prefetch in each iteration of the innermost loop."""


class _RegisterTile:
    """`tile = start + a @ panel`. It prefetches the `count` addresses listed at `prefetches` meanwhile."""

    def __init__(self, shape: TileShape, *numbers: str) -> None:
        pointers = ("a", "panel", "start", "tile", "prefetches")
        numbers = ("count", "columns", *numbers)
        self.shape = shape
        self.function = function = LLVMFunction(
            **dict.fromkeys(pointers, "ptr"), **dict.fromkeys(numbers, "i64")
        )
        self.a, self.panel, self._start, self._tile, self._prefetches = (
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

    def prefetcher(self, iterations: Index) -> Prefetcher:
        return Prefetcher(self._prefetches, self._count, iterations, self.shape.fetches)

    def add_term(self, rows: Sequence[Pointer], panel: Pointer) -> None:
        lanes, interleave = self.shape.lanes, self.shape.interleave
        vectors = [(panel + start).load(lanes) for start in self._starts]
        for row, sums in zip(rows, self._sums, strict=True):
            same = (
                None
                if self.shape.is_depthwise
                else row.load(interleave).shuffled([*range(interleave)] * (lanes // interleave))
            )
            for start, mask, vector, total in zip(self._starts, self._masks, vectors, sums, strict=True):
                total.set((same or (row + start).load(lanes, mask=mask)).fma(vector, total.get()))

    def sums(self) -> list[list[list[Vector]]]:
        """The sums of all columns, for each row of registers and each of the elements interleaved in it."""
        return [_deinterleaved([total.get() for total in row], self.shape.interleave) for row in self._sums]

    def finish(self, rows: Iterable[Iterable[Vector]], adds: bool) -> LLVMSource:
        for cell, total in enumerate(itertools.chain.from_iterable(rows)):
            place = cell * total.lanes
            (self._tile + place).store(total + (self._start + place).load(total.lanes) if adds else total)
        return self.function.finish()


def _deinterleaved(vectors: list[Vector], count: int) -> list[list[Vector]]:
    """Deinterleave: every `count`th lane of the vectors, starting from each of the first `count`."""
    if count == 1:
        return [vectors]
    lanes, pairs = vectors[0].lanes, list(itertools.zip_longest(vectors[::2], vectors[1::2]))
    evens, odds = (
        _deinterleaved(
            [a.shuffled(range(first, 2 * lanes if b else lanes, 2), b) for a, b in pairs], count // 2
        )
        for first in (0, 1)
    )
    return [part for both in zip(evens, odds, strict=True) for part in both]


def k_unroll(length: int, interleave: int) -> int:
    return next(count * interleave for count in (2, 3, 1) if length % (count * interleave) == 0)


@functools.cache
def multiply_gathered(shape: TileShape, length: int, stride: int, runs: int) -> LLVMSource:
    """The indirect micro-kernel: sums the runs from `first` to `stop`, each of `length` terms `stride` apart.

    `a` is a table with the addresses of all `runs` for each row. A run starts `shift` elements after its address.
    """
    tile = _RegisterTile(shape, "first", "stop", "shift")
    function, (first, stop, shift) = tile.function, tile.numbers
    width, together = shape.vectors * shape.lanes // shape.interleave, k_unroll(length, shape.interleave)
    prefetcher = tile.prefetcher((stop - first) * (length // together))
    with function.loop(stop, start=first) as run:
        entries = tile.a.to(INT64) + run
        rows = [(entries + row * runs).read_pointer(shape.dtype) + shift for row in range(shape.rows)]
        panel = tile.panel + run * (length * width)
        with function.loop(length, together) as iteration:
            prefetcher.advance()
            for k in (iteration + term for term in range(0, together, shape.interleave)):
                tile.add_term([row + k * stride for row in rows], panel + k * width)
    totals = (
        [functools.reduce(operator.add, parts) for parts in zip(*row, strict=True)] for row in tile.sums()
    )
    return tile.finish(totals, adds=False)


@functools.cache
def multiply_nested(shape: TileShape, row_stride: int, strides: tuple[tuple[int, int], ...]) -> LLVMSource:
    """The micro-kernel over a loop nest, whose sizes are arguments. Each loop has a stride in `a` and in the panel."""
    tile = _RegisterTile(shape, *(f"size{loop}" for loop in range(len(strides))))
    prefetcher = tile.prefetcher(functools.reduce(Index.__mul__, tile.numbers))
    with contextlib.ExitStack() as nest:
        a, panel = tile.a, tile.panel
        for size, (in_a, in_panel) in zip(tile.numbers, strides, strict=True):
            index = nest.enter_context(tile.function.loop(size))
            a, panel = a + index * in_a, panel + index * in_panel
        prefetcher.advance()
        tile.add_term([a + row * shape.interleave * row_stride for row in range(shape.rows)], panel)
    return tile.finish(itertools.chain.from_iterable(tile.sums()), adds=True)
