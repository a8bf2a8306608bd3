"""Lists of the cache lines that a product will soon need, to be fetched while it multiplies a tile.

The CPU's own prefetcher doesn't follow a block of short rows, and a burst of prefetches stalls like a burst
of loads. Spread over a tile's arithmetic, they cost little.
"""

import math
from typing import NamedTuple

import numpy as np

from ..ir.types import INT64
from .body import CACHE_LINE, Frame
from .emitter import Index
from .vectors import Pointer, Vector

_UINT32 = np.dtype(np.uint32)
_LANES = 8
_MOST_WISHES = 4096


class Rectangle(NamedTuple):
    """`rows` runs of `lines` cache lines, `stride` bytes apart."""

    start: Pointer
    rows: int
    lines: int
    stride: int

    @classmethod
    def of(cls, start: Pointer, sizes: tuple[int, int], strides: tuple[int, int]) -> "Rectangle":
        """The lines of a matrix; none, unless it is dense in one direction."""
        if 1 not in strides:
            return cls(start, 0, 0, 0)
        dense, itemsize = strides.index(1), start.dtype.itemsize
        lines = math.ceil(sizes[dense] * itemsize / CACHE_LINE)
        return cls(start, sizes[1 - dense], lines, strides[1 - dense] * itemsize)


class Wishes:
    def __init__(self, frame: Frame) -> None:
        self._function = frame.function
        self._addresses = frame.scratch(_MOST_WISHES + _LANES, INT64)
        self._first = frame.function.index(0)
        self._count = 0

    def share(self, rectangle: Rectangle, turn: Index | int = 0, turns: int = 1) -> None:
        """Add this turn's part of a rectangle."""
        function, total = self._function, rectangle.rows * rectangle.lines
        count = min(math.ceil(total / turns), _MOST_WISHES - self._count)
        if not count:
            return
        with function.loop(count, _LANES) as done:
            first = Vector.of_index(done + turn * count, _LANES)
            line = first.to(_UINT32) + Vector.counting(function, _LANES).to(_UINT32)
            line = line.replaced(line >= total, total - 1)
            row = line.let(f"udiv {line}, {line.like(rectangle.lines).name}")
            offsets = row.to(INT64) * rectangle.stride + ((line - row * rectangle.lines) * CACHE_LINE).to(
                INT64
            )
            (self._addresses + self._count + done).store(
                Vector.of_index(rectangle.start.address, _LANES) + offsets
            )
        self._count += count

    def only_if(self, condition: str) -> None:
        """Makes the wishes so far depend on the condition."""
        self._first = self._function.index(self._count).replaced(condition, 0)

    def finish(self) -> tuple[Pointer, Index]:
        """The list, and its length."""
        return self._addresses + self._first, self._count - self._first
