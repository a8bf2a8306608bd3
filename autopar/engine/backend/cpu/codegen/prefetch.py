"""Software prefetching: lists of the cache lines that a matmul will soon need, issued by its micro-kernel.

The hardware prefetcher doesn't follow a block of short rows, and a burst of prefetches stalls like a burst of loads.
Spread over a tile's arithmetic, they cost little.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....ir.types import INT64
from ..lowering.arena import CACHE_LINE
from .body import KernelFrame
from .emitter import Index, LLVMFunction
from .pointers import Pointer
from .vectors import Vector

_UINT32 = np.dtype(np.uint32)
_LANES = 8
_MAX_PREFETCHES = 4096
_MOST_SPELLED_OUT = 128
_AT_ONCE = (1, 3, 6)
"""The choices of prefetches per iteration. There are few, since each needs its own micro-kernel."""
_FRACTION = 1 << 12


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


class PrefetchList:
    def __init__(self, frame: KernelFrame) -> None:
        self._function = frame.function
        self._addresses = frame.scratch(_MAX_PREFETCHES + _LANES, INT64)
        self._first = frame.function.index(0)
        self.most = 0
        """The length of the list, if no condition shortens it."""

    def share(self, rectangle: Rectangle, iteration: Index | int = 0, iterations: int = 1) -> None:
        """Add this iteration's share of a rectangle."""
        function, total = self._function, rectangle.rows * rectangle.lines
        count = min(math.ceil(total / iterations), _MAX_PREFETCHES - self.most)
        if not count:
            return
        if iterations == 1 and total <= _MOST_SPELLED_OUT:
            rows, lines = range(rectangle.rows), range(rectangle.lines)
            offsets = [row * rectangle.stride + line * CACHE_LINE for row in rows for line in lines]
            self.around(rectangle.start, offsets)
            return
        with function.loop(count, _LANES) as done:
            first = Vector.of_index(done + iteration * count, _LANES)
            line = first.to(_UINT32) + Vector.counting(function, _LANES).to(_UINT32)
            line = line.replaced(line >= total, total - 1)
            row = line.let(f"udiv {line}, {line.like(rectangle.lines).name}")
            within = ((line - row * rectangle.lines) * CACHE_LINE).to(INT64)
            start = Vector.of_index(rectangle.start.address, _LANES)
            (self._addresses + self.most + done).store(start + row.to(INT64) * rectangle.stride + within)
        self.most += count

    def around(
        self, start: Pointer, offsets: Sequence[int], iteration: Index | int = 0, iterations: int = 1
    ) -> None:
        """Add the lines at these byte offsets from `start`, in each iteration of a loop."""
        offsets = offsets[: min(_MOST_SPELLED_OUT, (_MAX_PREFETCHES - self.most) // iterations)]
        place, base = (
            self._addresses + self.most + iteration * len(offsets),
            Vector.of_index(start.address, _LANES),
        )
        for done in range(0, len(offsets), _LANES):
            (place + done).store(base + numbers(self._function, offsets[done:], _LANES))
        self.most += iterations * len(offsets)

    def only_if(self, condition: str) -> None:
        """Make the entries so far depend on the condition."""
        self._first = self._function.index(self.most).replaced(condition, 0)

    def per_iteration(self, iterations: int) -> int:
        """How many lines to prefetch per iteration, to get through the list in `iterations`."""
        return next((count for count in _AT_ONCE if count * iterations >= self.most), _AT_ONCE[-1])

    def finish(self) -> tuple[Pointer, Index]:
        """The list, and its length."""
        return self._addresses + self._first, self.most - self._first


class Prefetcher:
    """Works through a prefetch list at an even pace, over `iterations` of a loop."""

    def __init__(self, prefetches: Pointer, count: Index, iterations: Index, at_once: int) -> None:
        self._function, self._at_once = prefetches.function, at_once
        self._pace = count * _FRACTION // iterations.replaced(iterations < 1, 1)
        # The address of the next entry, in fixed point, takes just one register.
        self._place = self._function.variable("i64")
        self._move_to(prefetches.address // INT64.itemsize * _FRACTION)

    def advance(self) -> None:
        function, place = self._function, Pointer(self._function, self._place, INT64).read_index()
        address = place // _FRACTION * INT64.itemsize
        prefetches = Pointer(function, function.let(f"inttoptr i64 {address} to ptr"), INT64)
        for entry in range(self._at_once):
            (prefetches + entry).read_pointer(INT64).prefetch()
        self._move_to(place + self._pace)

    def _move_to(self, place: Index) -> None:
        self._function.do(f"store i64 {place}, ptr {self._place}")


def numbers(function: LLVMFunction, values: Sequence[int], lanes: int) -> Vector:
    """A constant vector of the first `lanes` values. The last value fills any lanes that are left."""
    chosen = (values[min(lane, len(values) - 1)] for lane in range(lanes))
    return Vector(function, f"<{', '.join(f'i64 {value}' for value in chosen)}>", INT64, lanes)
